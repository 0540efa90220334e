"""An expression by PyTorch's ops, in float32. It checks the kernels, and stands in for them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hybridops._ops.pointwise.expression import REDUCTIONS, Expression, computed_in
from hybridops._ops.pointwise.functions import REFERENCES
from hybridops._ops.pointwise.problem import PointwiseProblem


def _results(
    problem: PointwiseProblem, inputs: Sequence[Tensor], scalars: Sequence[float]
) -> Iterator[Tensor]:
    """All tensors have the problem's axes and then the pairs', with a size of 1 where they are
    broadcast.
    """
    expression, shape, device = problem.expression, (*problem.shape, -1), inputs[-1].device
    along = list(range(len(problem.along)))
    summed = list(range(len(along), len(problem.shape) - problem.kept))
    last_uses = _last_uses(expression)
    values: dict[int, Tensor] = {}
    for place, (function, dtype, arguments, detail) in enumerate(expression.instructions):
        given = [values[each] for each in arguments]
        if function == "input":
            value = inputs[int(detail)]
        elif function in ("scalar", "literal"):
            read = float if dtype.is_floating_point else int
            number = scalars[int(detail)] if function == "scalar" else read(detail)
            wide = torch.float64 if dtype.is_floating_point else dtype  # which cannot overflow
            value = torch.full((1,) * len(shape), number, dtype=wide, device=device)
        elif function == "cast":
            value = given[0].to(dtype)
        elif function == "side":
            value = given[0].chunk(2, -1)[-int(detail)]
        elif function == "pair":
            value = torch.cat(torch.broadcast_tensors(*given), -1)
        elif function in REDUCTIONS:
            value = getattr(torch, function)(given[0].expand(shape), along, keepdim=True)
        else:
            value = (REFERENCES.get(function) or getattr(torch.ops.aten, function))(*given)
        values[place] = value.to(computed_in(dtype))
        for each in set(arguments):
            if last_uses[each] == place:
                del values[each]
    for result in expression.results:
        value = values[result.value]
        if result.total:
            value = getattr(torch, result.total)(value.expand(shape), summed, keepdim=True)
        yield value


def _last_uses(expression: Expression) -> dict[int, int]:
    found = {i: place for place, each in enumerate(expression.instructions) for i in each.arguments}
    return found | {each.value: -1 for each in expression.results}


def run(problem: PointwiseProblem, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
    """Does what a kernel would do with these operands."""
    gaps, views = problem.gaps or [0] * len(tensors), []
    for tensor, strides, gap in zip(tensors, problem.strides, gaps, strict=True):
        axes = zip((*problem.shape, 2), steps := (*strides, gap), strict=True)
        views.append(tensor.as_strided([n if step else 1 for n, step in axes], steps))
    results = views[problem.expression.inputs :]
    for view, value in zip(results, _results(problem, views, scalars), strict=True):
        view.copy_(value)


def expected(
    problem: PointwiseProblem, given: dict[str, Tensor], **scalars: float
) -> dict[str, Tensor]:
    """Floats between 0 and 1 suit most functions, and small integers can divide."""
    for tensor in given.values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.float().mul(8).frac().abs().mul(0.75).add(0.125))
        elif tensor.dtype != torch.bool:
            tensor.remainder_(50).add_(1)
    # A result may have gaps, which must keep the trial's poison.
    results = {
        name: torch.full((each.elements * each.dtype.itemsize,), 0xFF, dtype=torch.uint8).view(
            each.dtype
        )
        for name, each in problem.operands().items()
        if each and name not in given
    }
    run(problem, [*given.values(), *results.values()], list(scalars.values()))
    return results
