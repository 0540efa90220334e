"""Both directions of a pool, a resize or a pad, as a graph calls them."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hybridops._base.tensors import dense, empty_in_layout, leans_channels_last
from hybridops._dispatch import dispatcher
from hybridops._dispatch.operators import Results
from hybridops._ops.resample.problem import ResampleProblem, Rule
from hybridops._runtime.torch_private import is_fake


def _allocate(x: Tensor, plane: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    return empty_in_layout(x, (*x.shape[:2], *plane), channels_last, dtype)


def _run(
    direction: Literal["forward", "backward"],
    rule: Rule,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    setting: str,
) -> None:
    source, result, winners = tensors
    if is_fake(source) or not result.numel():
        return
    planes = tuple(source.shape[2:]), tuple(result.shape[2:])
    if rule.kind == "linear" and planes[0] == planes[1]:  # torch copies, and so keeps infinities
        rule = rule._replace(kind="nearest", variant=False)
    problem = ResampleProblem(
        direction,
        rule,
        source.shape[0],
        source.shape[1],
        *(planes if direction == "forward" else (planes[1], planes[0])),
        source.stride(),
        source.data_ptr() % 16 == 0,
        source.dtype,
        result.dtype,
        not result.is_contiguous(),
        None if winners is None else not winners.is_contiguous(),
    )
    dispatcher.run(problem, setting, tensors)


def forward(
    x: Tensor,
    rule: Sequence[Any],
    plane: Sequence[int],
    setting: str,
    saves: bool = False,
    dtype: torch.dtype | None = None,
    channels_last: bool | None = None,
) -> Results:
    """y, whose axes have the sizes of the `plane`; and if it `saves` them, a maximum's winners.

    By default, y has the dtype and the layout of x.
    """
    is_last = leans_channels_last(x) if channels_last is None else channels_last
    y = _allocate(x, plane, dtype or x.dtype, is_last)
    winners = _allocate(x, plane, torch.int32, is_last) if saves else None
    _run("forward", Rule(*rule), (x, y, winners), setting)
    return y, winners


def backward(
    x: Tensor,
    rule: Sequence[Any],
    plane: Sequence[int],
    setting: str,
    winners: Tensor | None = None,
    dtype: torch.dtype | None = None,
    channels_last: bool | None = None,
) -> Results:
    """Here x is the gradient of y, and the `plane` is that of forward's input."""
    is_last = leans_channels_last(x if winners is None else winners)
    result = _allocate(
        x, plane, dtype or x.dtype, is_last if channels_last is None else channels_last
    )
    _run("backward", Rule(*rule), (x, result, None if winners is None else dense(winners)), setting)
    return (result,)
