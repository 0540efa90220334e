"""Unfolds a tensor that no gradient or tracer follows."""

from torch import Tensor

from hybridops._base.tensors import empty_in_layout
from hybridops._dispatch import dispatcher
from hybridops._ops.unfold.problem import UnfoldProblem, Window


def unfold(
    x: Tensor, windows: tuple[Window, ...], width: int, channels_last: bool, setting: str
) -> Tensor:
    """UnfoldProblem tells what these mean. The `width` is a multiple of 8."""
    options = windows, width, channels_last, x.dtype
    problem = UnfoldProblem("forward", tuple(x.shape), x.stride(), *options)
    result = empty_in_layout(x, (x.shape[0], width, *problem.places), True)
    dispatcher.run(problem, setting, (x, result))
    return result
