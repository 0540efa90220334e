"""Draws dropout's mask from torch's generator, which then is where stock would leave it."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hybridops._base import sizes
from hybridops._base.plan import divide_up, round_up, torch_device
from hybridops._dispatch import dispatcher
from hybridops._ops.dropout import reference
from hybridops._ops.dropout.problem import DropoutProblem, in_pieces
from hybridops._runtime import generators, torch_private


@functools.cache
def _most_threads(index: int) -> int:
    gpu = torch.cuda.get_device_properties(index)
    return int(gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 256 * 256))


def _problem(index: int, count: int, itemsize: int, packed: bool) -> DropoutProblem:
    streams = min(round_up(count, 256), _most_threads(index))
    return DropoutProblem(count // 8, 16 // itemsize, streams, packed)


def _advance(problem: DropoutProblem) -> int:
    return 4 * divide_up(2 * problem.eights, problem.streams)


@functools.cache
def is_stocks(index: int, dtype: torch.dtype) -> bool:
    """Whether this torch draws as our kernels do. It does not promise to."""
    generator = torch.Generator(device := torch_device(index)).manual_seed(seed := 3**40)
    problem = _problem(index, count := 9 * _most_threads(index) + 8, dtype.itemsize, False)
    with torch_private.on_real_tensors():
        x = torch.empty(count, dtype=dtype, device=device)
        eights = torch.arange(problem.eights - 1, -1, -997, device="cpu")
        found = torch_private.dropout_with(x, 0.5, generator)[1].view(-1, 8)[eights].cpu()
        is_same = torch.equal(found.bool(), reference.kept(problem, eights, seed, 0, 0.5))
    return is_same and generator.get_offset() == _advance(problem)


def draw(
    index: int, shape: Sequence[int], itemsize: int, share: float, packed: bool, *, setting: str
) -> tuple[Tensor, Tensor | None]:
    """For a tensor with this `shape` in the order of memory: its flat mask, and any `bits`."""
    count, device = math.prod(shape), torch_device(index)
    mask = torch.empty(count // 8 if packed else count, dtype=torch.uint8, device=device)
    bits = mask.new_empty(8) if packed else None
    if sizes.are_fixed(count) and count:
        problem = _problem(index, count, itemsize, packed)
        is_real = not torch_private.is_fake(mask)
        *words, is_indirect = generators.reserve(index, _advance(problem)) if is_real else [0]
        scalars = *in_pieces(words), float(is_indirect), share
        dispatcher.run(problem, setting, (mask, bits), scalars)
    return mask, bits
