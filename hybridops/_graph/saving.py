"""Keeps a program's values for backward, and frees them when stock would free its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base import graphs
from hybridops._runtime import torch_private


def _bundled(values: Sequence[Any]) -> Tensor:
    """One tensor whose memory holds on to them all, since a checkpoint spends long on each."""
    bundle = torch.empty(1, device="cpu")
    detached = [each.detach() if isinstance(each, Tensor) else each for each in values]
    vars(bundle.untyped_storage())["values"] = detached
    return bundle


def _opened(bundle: Tensor) -> Any:
    return vars(bundle.untyped_storage())["values"]


def save(ctx: Any, own: Sequence[Any], handed: Sequence[Any], has_several_results: bool) -> None:
    """The program's `own` values need no history, unlike those that are `handed` over."""
    ctx.count, ctx.left = len(own), None
    if ctx.is_bundled:
        ctx.others, ctx.strides, ctx.versions = {}, {}, None
        ctx.save_for_backward(_bundled(own), *handed)
        return
    values = [*own, *handed]
    tensors = [each if isinstance(each, Tensor) else None for each in values]
    ctx.others = {place: each for place, each in enumerate(values) if tensors[place] is None}
    # A hook may give a tensor back in another layout, and a mask follows the one that it had.
    has_hooks = torch_private.saved_tensor_hooks()
    ctx.strides = (
        {i: e.stride() for i, e in enumerate(tensors) if e is not None} if has_hooks else {}
    )
    ctx.versions = [*map(version, tensors)] if has_several_results and not has_hooks else None
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> dict[int, Any]:
    """By their places. After a backward that has freed its share, only the others are left."""
    if ctx.is_bundled and ctx.left is None:
        bundle, *handed = ctx.saved_tensors
        return dict(enumerate([*_opened(bundle), *handed]))
    if ctx.is_bundled:
        values = _opened(ctx.unpack()) if ctx.left else ()
        return {place: values[place] for place in ctx.left}
    if ctx.left is not None:
        return {place: x for place, (x, due) in ctx.left.items() if version(x) == due}
    try:
        found: dict[int, Any] = dict(enumerate(ctx.saved_tensors)) | ctx.others
    except RuntimeError:
        if ctx.versions is None:
            raise
        # One has changed in place. That does no harm if only an unused result's gradient reads it.
        pairs = enumerate(zip(torch_private.saved_unchecked(ctx), ctx.versions, strict=True))
        found = {place: x for place, (x, due) in pairs if version(x) == due} | ctx.others
    for place, strides in ctx.strides.items():
        if found[place].stride() != strides and 0 not in strides:
            found[place] = graphs.pin(found[place], strides)
    return found


def free(ctx: Any, saved: dict[int, Any], reads: frozenset[int], is_partial: bool) -> None:
    """Stock frees only what this backward reads. If it `is_partial`, another may yet come.

    For that one, a checkpoint runs its function again.
    """
    if not ctx.is_bundled:
        unread = ((i, saved[i]) for i in saved.keys() - reads if i < ctx.count)
        ctx.left = {i: (e.detach() if isinstance(e, Tensor) else e, version(e)) for i, e in unread}
    elif is_partial and (left := {*(range(ctx.count) if ctx.left is None else ctx.left)} - reads):
        ctx.unpack = torch_private.first_saved_later(ctx) if ctx.left is None else ctx.unpack
        ctx.left = left
    else:
        ctx.left, ctx.unpack = (), None
    ctx.again = ctx.others = None
    ctx.maybe_clear_saved_tensors()


def version(saved: Any) -> int:
    return torch_private.version_of(saved) if isinstance(saved, Tensor) else 0
