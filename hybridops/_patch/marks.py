"""The mark on a patched module, and how the calls of such a module come to us.

Torch asks each module for its `_compiled_call_impl`. A descriptor on `nn.Module` answers, and gives
None unless the module has a mark. So no class changes, and a replica runs its own weights.
"""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule

from hybridops._ops.common.modules import is_torchs
from hybridops._ops.sync_norm import ranks
from hybridops._ops.sync_norm.op import step_together
from hybridops._patch import checkpoints, sites
from hybridops._patch.arguments import unwrapped
from hybridops._patch.sites import Site, thread
from hybridops._runtime import override, torch_private
from hybridops._runtime.torch_private import dynamo_callback

NAME, _FORWARD = "_hybridops", "_hybridops_forward"


class Mark:
    """The user has passed a root to `patch`. Pickles hold this class's name and its argument."""

    site: Site | None = None

    def __init__(self, is_root: bool) -> None:
        self.is_root = is_root
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.is_root,)


# By the identities of modules that have no mark, but that patched code has called.
_guests: dict[int, Mark] = {}


def _guest(module: nn.Module) -> Mark:
    if id(module) not in _guests:
        _guests[id(module)] = Mark(False)
        weakref.finalize(module, _guests.pop, id(module), None)
    return _guests[id(module)]


@functools.lru_cache(maxsize=256)
def _is_single_call(kind: Any, forward: Any) -> bool:
    is_ours = kind.__module__.startswith("hybridops.")
    return is_ours or (
        is_torchs(forward) and not any(w in kind.__name__ for w in ("Norm", "Upsam"))
    )


def _could_gain(module: nn.Module) -> bool:
    """Most of torch's layers are one call of a library's kernel."""
    is_leaf = not torch_private.submodules(module) and getattr(module, "groups", 1) == 1
    kind: Any = type(module)
    return not (is_leaf and _is_single_call(kind, kind.forward))


def add(module: nn.Module, is_root: bool) -> None:
    """A mark that will do stays, and so do its captures."""
    mark = vars(module).get(NAME)
    is_lacking = not (mark and mark.is_root) if is_root else mark is None and _could_gain(module)
    if is_lacking:
        vars(module)[NAME] = Mark(is_root)


def remove(module: nn.Module) -> None:
    """A checkpoint may yet have to repeat its last call."""
    for each in (vars(module).pop(NAME, None), _guests.get(id(module))):
        if each:
            _guest(module).site = None


def is_marked(module: nn.Module) -> bool:
    return NAME in vars(module)


def enter(mark: Mark, module: nn.Module | None, forward: Any, args: Any, kwargs: Any) -> Any:
    """`forward` is a function, or that of the module."""
    if sites.is_left_alone():
        return forward(*args, **kwargs)
    function, given, named = unwrapped(forward, args, kwargs)
    if function is None:
        return sites.run_in(sites.PARTS, forward, args, kwargs)
    if (site := mark.site) is None or not site.serves(function):
        site = mark.site = sites.site_for(function, module, mark.is_root)
    return site.call_for(module, function, given, named)


def _step_together(norm: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    torch_private.check_rank(norm, input)
    return step_together(norm, input if input.dim() in (4, 5) else input.contiguous())


def _is_shared_norm(module: nn.Module) -> bool:
    """Every rank must send our messages, whether or not it has captured the code around it."""
    if not (isinstance(module, nn.SyncBatchNorm) and ranks.has_company(module)):
        return False
    is_stock = getattr(module.forward, "__func__", None) is nn.SyncBatchNorm.forward
    return is_stock and override.backend() != "torch"


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    mark = module.__dict__.get(NAME)
    if mark and _is_shared_norm(module):
        sites.note_shared_norm(module)
        return _step_together(module, *args, **kwargs)  # type: ignore[arg-type]
    return enter(mark or _guest(module), module, module.forward, args, kwargs)


class _Forward:
    def __get__(self, module: nn.Module | None, _: type) -> Any:
        return None if module is None else MethodType(_forward, module)


class _Calling:
    """`call` is torch's own, hooks and all, but it looks for `forward` under our name."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __get__(self, module: nn.Module | None, _: type) -> Any:
        if module is None or is_dynamo_compiling() or dynamo_callback():
            return None
        if NAME not in module.__dict__:
            if thread.mode is sites.PARTS:  # Dynamo's graphs are modules too
                if isinstance(module, GraphModule) or not _could_gain(module):
                    return None
            elif id(module) not in _guests or not checkpoints.is_recomputing():
                return None
        return MethodType(self._call, module) if torch_private.is_called_as_usual(module) else None


@functools.cache
def _install() -> None:
    setattr(nn.Module, _FORWARD, _Forward())
    torch_private.set_module_call(_Calling(torch_private.module_call_with(_FORWARD)))
    torch_private.hide_from_dynamo(_Calling.__get__, with_callees=False)
