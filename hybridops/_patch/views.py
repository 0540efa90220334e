"""Lets `view` work on a tensor that is channels-last only because one of our norms has kept it so.

The view is then of a contiguous copy. A true view shares its memory, so a change in place to either
tensor is carried over to the other.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from hybridops._base.tensors import leans_channels_last
from hybridops._patch import purity
from hybridops._runtime.torch_private import base_of, has_other_owners, version_of

METHODS = frozenset({"view", "view_as"})
# A patched class has this member if its model has both such a norm and a method that takes a view.
MARK = "_hybridops_views"


def may_be_our_layout(x: Any) -> bool:
    if not purity.is_plain(x):
        return False
    # Inference mode does not note what a tensor is a view of.
    return leans_channels_last(base_of(x)) or x.is_inference()


class Copy:
    """A contiguous copy of x, which does not keep x alive."""

    def __init__(self, x: Tensor) -> None:
        self._source = weakref.ref(x.untyped_storage() if x.is_inference() else base_of(x))
        self._place = x.shape, x.stride(), x.storage_offset()
        with torch.inference_mode(False):  # so that its changes are counted
            self.tensor = x.new_empty(x.shape)
        self.tensor.copy_(x)
        self._versions = self._versions_of(x)

    def _versions_of(self, x: Tensor) -> tuple[int, int | None]:
        return version_of(self.tensor), None if x.is_inference() else version_of(x)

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
