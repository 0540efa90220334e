"""What a WeightsProblem's kernel should write, by PyTorch's ops. These also stand in for it."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from hybridops._ops.weights.problem import WeightsProblem


def _turned(problem: WeightsProblem, sources: Sequence[Tensor]) -> Iterator[Tensor]:
    for x, filters, channels in zip(sources, problem.filters, problem.channels, strict=False):
        rows = channels if problem.direction == "forward" else problem.taps
        yield x.as_strided([x.numel()], [1]).view(filters, rows, -1).mT


def run(problem: WeightsProblem, tensors: Sequence[Tensor], _: Sequence[float]) -> None:
    for x, y in zip(_turned(problem, tensors), tensors[len(problem.filters) :], strict=True):
        y.as_strided([y.numel()], [1]).view(x.shape).copy_(x)


def expected(problem: WeightsProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"results_{i}": x for i, x in enumerate(_turned(problem, [*given.values()]))}
