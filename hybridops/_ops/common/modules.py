"""Tells whether a module's work may be done from its tensors, without calling it."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.nn import Module

from hybridops._base import log
from hybridops._base.plan import BackendError
from hybridops._runtime.torch_private import convolution_of, has_global_hooks, is_observed

# Reading a member of one of these kinds runs no code of the user's.


def is_torchs(function: Any) -> bool:
    """Whether it is torch's own code, and nothing that another library has put in its place."""
    if type(function) is not FunctionType:
        return type(function) is BuiltinFunctionType
    home = function.__globals__.get("__name__", "")
    return bool(home.startswith("torch.")) and "__wrapped__" not in function.__dict__


def stock_forward(kind: Any) -> object:
    """The class's forward, if that is torch's own. It may be replaced later."""
    is_stock = is_torchs(kind.forward) and is_torchs(convolution_of(kind) or kind.forward)
    return kind.forward if is_stock else None


_LAYERS = "Conv1d ConvTranspose2d BatchNorm2d GroupNorm Linear ReLU Sigmoid Sequential"
_FORWARDS = {kind: stock_forward(kind) for kind in (getattr(nn, each) for each in _LAYERS.split())}


def is_plain(module: Module, kind: type[Module]) -> bool:
    """For the layers that the blocks are built from."""
    return type(module) is kind and kind.forward is _FORWARDS[kind] and not is_observed(module)


def decline(setting: str | None, cause: str) -> None:
    """A block is about to call its submodules in turn. A forced backend raises instead."""
    if setting == "auto":
        log.once(f"a block calls its submodules in turn, as {cause}")
    # A profiler sets global hooks for a while, and must work under every setting.
    elif setting is not None and not has_global_hooks():
        raise BackendError(f"the {setting} backend cannot run this call: {cause}")


def can_fuse(setting: str | None, **parts: tuple[Module, type[Module]]) -> bool:
    """Whether all are plain. If not, a forced backend raises."""
    for name, part in parts.items():
        if not is_plain(*part):
            decline(setting, f"{name} has hooks, or was replaced, or its forward was")
            return False
    return True
