"""Lets `view` work on a tensor that is channels-last only because our GroupNorm has kept it so.

The view is then of a contiguous copy. A true view shares its memory, so a change in place to either
tensor is carried over to the other.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from hybridops import _strides
from hybridops._patch import purity
from hybridops._tensors import leans_channels_last
from hybridops._torch_private import has_other_owners

METHODS = frozenset({"view", "view_as"})
# A patched class has this member if its model has both a GroupNorm and a method that takes a view.
MARK = "_hybridops_views"


def _root(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def may_be_our_layout(x: Any) -> bool:
    if not purity.is_plain(x) or _strides.group_norm_keeps_layout(x):
        return False
    # Inference mode does not note what a tensor is a view of.
    return leans_channels_last(_root(x)) or x.is_inference()


class Copy:
    """A contiguous copy of x, which does not keep x alive."""

    def __init__(self, x: Tensor) -> None:
        self._source = weakref.ref(x.untyped_storage() if x.is_inference() else _root(x))
        self._place = x.shape, x.stride(), x.storage_offset()
        with torch.inference_mode(False):  # so that its changes are counted
            self.tensor = x.new_empty(x.shape)
        self.tensor.copy_(x)
        self._versions = self._versions_of(x)

    def _versions_of(self, x: Tensor) -> tuple[int, int | None]:
        return self.tensor._version, None if x.is_inference() else x._version

    def _original(self) -> Tensor | None:
        if (source := self._source()) is None:
            return None
        if not isinstance(source, Tensor):
            source = self.tensor.new_empty(0).set_(source)
        return source.as_strided(*self._place)

    def reconcile(self) -> bool:
        """Carries a change over. Tells whether both tensors are still in use."""
        if (x := self._original()) is None:
            return False
        ours, theirs = self._versions_of(x)
        if ours != self._versions[0]:
            x.copy_(self.tensor)
        elif theirs is None or theirs != self._versions[1]:
            self.tensor.copy_(x)
        self._versions = self._versions_of(x)
        return has_other_owners(self.tensor)
