"""How both backends cut a pool, a resize or a pad. To the kernels, every plane has three axes."""

import math
from typing import Any, NamedTuple

import numpy as np

from hybridops._base.plan import (
    Device,
    Plan,
    Step,
    assemble,
    by_name,
    divide_up,
    power_of_two_above,
    widest_in,
)
from hybridops._ops.resample.problem import ResampleProblem, Sizes

_KINDS = "window", "adaptive", "nearest", "linear", "pad"
# With fewer threads than this, each should take fewer channels.
_FEW = 1 << 15


class ResampleConfig(NamedTuple):
    """A thread takes one position of the result, in `vector` neighbouring channels."""

    threads: int
    vector: int

    def __str__(self) -> str:
        return f"{self.threads} threads of {self.vector} channels"


def configs(problem: ResampleProblem, device: Device) -> list[ResampleConfig]:
    channels, positions = problem.channels, problem.batch * math.prod(problem.planes[1])
    has_runs = problem.leads_last and channels % 2 == 0
    widest = widest_in(channels, 8) if has_runs else min(power_of_two_above(channels), 8)
    vectors = [min(widest, each) for each in (8, 4, 2)]
    vectors = vectors if positions * channels >= _FEW * widest else vectors[::-1]
    return [ResampleConfig(128, each) for each in dict.fromkeys(vectors)]


def _scale(problem: ResampleProblem, axis: int) -> int:
    """The bits of the float32 by which torch finds a place on the other side."""
    rule, inputs, outputs = problem.rule, int(problem.inputs[axis]), int(problem.outputs[axis])
    factor = rule.factors[axis]
    if rule.kind == "linear" and rule.variant:
        scale: Any = np.float32(inputs - 1) / np.float32(outputs - 1) if outputs > 1 else 0
    elif rule.kind == "nearest" and problem.direction == "backward":
        scale = factor or np.float32(outputs) / np.float32(inputs)
    else:
        scale = 1 / factor if factor else np.float32(inputs) / np.float32(outputs)
    return int(np.float32(scale).view(np.int32))


def _taps(problem: ResampleProblem, axis: int) -> int:
    """The most that one position takes along this axis, or 0 if that depends on the sizes."""
    rule, is_forward = problem.rule, problem.direction == "forward"
    if rule.kind == "window":
        size, stride, _, dilation = rule.window[axis]
        return size if is_forward else divide_up((size - 1) * dilation + 1, stride)
    return {"nearest": 1, "linear": 2, "pad": 1}.get(rule.kind, 0) * is_forward


def _run(problem: ResampleProblem, strides: Sizes, itemsize: int, vector: int) -> int:
    """How many of a thread's channels travel as one access."""
    run = min(vector, 16 // itemsize)
    is_aligned = not any(each % run for each in (strides[0], *strides[2:]))
    return run if strides[1] == 1 and is_aligned and problem.channels % vector == 0 else 1


def plan(backend: str, problem: ResampleProblem, config: ResampleConfig, **own: Any) -> Plan:
    rule, rank, vector = problem.rule, len(problem.inputs), config.vector
    unused, groups = 3 - rank, divide_up(problem.channels, vector)
    tensors = {
        "source": (problem.strides, problem.dtype.itemsize if problem.aligned else 16),
        "result": (
            problem.dense_strides(problem.planes[1], problem.channels_last),
            problem.result.itemsize,
        ),
        "winners": (problem.dense_strides(problem.outputs, bool(problem.saves_last)), 4),
    }
    constants = own | {
        "rank": rank,
        "kind": _KINDS.index(rule.kind),
        "is_max": rule.is_max,
        "variant": rule.variant,
        "divisor": rule.divisor or 0,
        "window": tuple(n for each in ((1, 1, 0, 1),) * 3 + rule.window for n in each)[-12:],
        "taps": (1,) * unused + tuple(_taps(problem, axis) for axis in range(rank)),
        "is_forward": problem.direction == "forward",
        "vector": vector,
        "is_ragged": problem.channels % vector > 0,
        "leads_last": problem.leads_last,
    }
    count = problem.batch * groups * math.prod(problem.planes[1])
    arguments = by_name(*problem.operands())
    arguments |= {"count": count, "channels": problem.channels, "groups": groups}
    for name, sizes in (("inputs", problem.inputs), ("outputs", problem.outputs)):
        arguments |= {f"{name}_{i}": n for i, n in enumerate((1,) * unused + sizes)}
    scales = [_scale(problem, axis) if rule.factors else 0 for axis in range(rank)]
    arguments |= {f"scales_{i}": bits for i, bits in enumerate([0] * unused + scales)}
    for name, (strides, itemsize) in tensors.items():
        run = constants[f"{name}_run"] = _run(problem, strides, itemsize, vector)
        # In runs, so that a compiler can see the alignment.
        steps = strides[0] // run, strides[1], *[0] * unused, *(n // run for n in strides[2:])
        arguments |= {f"{name}_steps_{i}": each for i, each in enumerate(steps)}
    blocks = divide_up(count, config.threads)
    step = Step("resample", "resample_gather", blocks, config.threads, constants, arguments)
    products = ((a + 1) * (b + 1) for a, b in zip(problem.inputs, problem.outputs, strict=True))
    return assemble(backend, problem, [step], {}, max(products) * (rule.kind == "adaptive"))
