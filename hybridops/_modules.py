"""Tells whether a block may read its submodules' tensors in place of calling them."""

from torch.nn import Module

from hybridops import _log
from hybridops._plan import BackendError


def is_plain(module: Module, kind: type[Module]) -> bool:
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    backward_hooks = module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and not (forward_hooks or backward_hooks)


def can_fuse(setting: str | None, **parts: tuple[Module, type[Module]]) -> bool:
    """Whether all are plain. If not, a forced backend raises."""
    for name, part in parts.items():
        if not is_plain(*part):
            cause = f"{name} has hooks, or was replaced by a module of another class"
            if setting == "auto":
                _log.once(f"a block calls its submodules in turn, as {cause}")
            elif setting is not None:
                raise BackendError(f"the {setting} backend cannot run this call: {cause}")
            return False
    return True
