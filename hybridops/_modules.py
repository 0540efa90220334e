"""Tells whether a module's work may be done from its tensors, without calling it."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.nn import Module
from torch.nn.modules import module as hooks

from hybridops import _log
from hybridops._plan import BackendError
from hybridops._torch_private import constant

# These have no property that could hide a parameter.
_LAYERS = {nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.Conv1d}


def _has_global_hooks() -> bool:
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def is_observed(module: Module) -> bool:
    """Whether calling it does more than to call its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or _has_global_hooks()
    )


def parameter(module: Module, name: str) -> Any:
    """The attribute, found sooner than by `Module.__getattr__` if it is a parameter or a buffer."""
    if type(module) in _LAYERS:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._buffers:
            return module._buffers[name]
    return getattr(module, name)


def is_torchs(function: Any) -> bool:
    """Whether it is torch's own code, and nothing that another library has put in its place."""
    if type(function) is not FunctionType:
        return type(function) is BuiltinFunctionType
    home = function.__globals__.get("__name__", "")
    return bool(home.startswith("torch.")) and "__wrapped__" not in function.__dict__


@constant
def has_torchs_forward(kind: Any) -> bool:
    return is_torchs(kind.forward) and is_torchs(getattr(kind, "_conv_forward", kind.forward))


def is_plain(module: Module, kind: type[Module]) -> bool:
    return type(module) is kind and not is_observed(module) and has_torchs_forward(kind)


def decline(setting: str | None, cause: str) -> None:
    """A block is about to call its submodules in turn. A forced backend raises instead."""
    if setting == "auto":
        _log.once(f"a block calls its submodules in turn, as {cause}")
    # A profiler sets global hooks for a while, and must work under every setting.
    elif setting is not None and not _has_global_hooks():
        raise BackendError(f"the {setting} backend cannot run this call: {cause}")


def can_fuse(setting: str | None, **parts: tuple[Module, type[Module]]) -> bool:
    """Whether all are plain. If not, a forced backend raises."""
    for name, part in parts.items():
        if not is_plain(*part):
            decline(setting, f"{name} has hooks, or was replaced, or its forward was")
            return False
    return True
