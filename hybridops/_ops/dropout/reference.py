"""Dropout's mask by PyTorch's integer ops."""

import torch
from torch import Tensor

from hybridops._ops.common import masks
from hybridops._ops.dropout.problem import DropoutProblem, from_pieces

_WORD = (1 << 32) - 1
_CHUNK = 1 << 18


def philox(seed: int, steps: Tensor, streams: Tensor) -> Tensor:
    """The four numbers of each of these steps, along a new last dimension."""
    a, b, c, d = steps & _WORD, steps >> 32 & _WORD, streams, torch.zeros_like(streams)
    for turn in range(10):
        low, high = seed + turn * 0x9E3779B9, (seed >> 32) + turn * 0xBB67AE85
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32 ^ b ^ low & _WORD) & _WORD, (first >> 32 ^ d ^ high & _WORD) & _WORD
        b, d = second & _WORD, first & _WORD
    return torch.stack((a, b, c, d), -1)


def kept(problem: DropoutProblem, eights: Tensor, seed: int, offset: int, share: float) -> Tensor:
    """For each of the eights with these numbers, a row of booleans."""
    fours = 2 * eights[:, None] + torch.arange(2, device=eights.device)
    runs, steps = fours // (problem.run // 4), problem.run // 4
    own = runs // problem.streams * steps + fours % steps
    numbers = philox(seed, offset // 4 + own, runs % problem.streams).flatten(1)
    return numbers.float() * 2**-32 + 2**-33 < share


def expected(
    problem: DropoutProblem, given: dict[str, Tensor], indirect: float, share: float, **state: float
) -> dict[str, Tensor]:
    seed, *offsets = from_pieces([*state.values()])
    found = []
    for eights in torch.arange(problem.eights).split(_CHUNK):
        rows = kept(problem, eights, seed, sum(offsets), share)
        found.append(masks.packed(rows) if problem.packed else rows)
    return {"mask": torch.cat(found), "bits": masks.packed(torch.eye(8))}
