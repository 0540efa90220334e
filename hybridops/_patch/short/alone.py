"""Runs a norm alone, and has the host runtime replay all of its forward.

That needs a forward whose work follows from its input and from its module's attributes. Its source
tells which of those it reads. While it is recorded, its frame tells of any code that is not pure.
"""

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from hybridops._patch import purity, rules, source
from hybridops._patch.frame.calls import Frame
from hybridops._patch.frame.guards import listener
from hybridops._runtime import override, recording, replay
from hybridops._runtime.torch_private import stored

_REASON = "its input is small, and needs no gradient"
_ABSENT = object()


def _doubt() -> None:
    if recorder := recording.current():
        recorder.spoil()


class _Watched(Frame):
    """Leaves no tape of a call that may depend on more than its signature, or may change more."""

    _is_over = False

    def result_of(self, body: Callable[..., Any], x: Tensor) -> Any:
        result = self.value(body(self._owner, x, _hybridops_frame=self), _REASON)
        self._is_over = type(result) is Tensor
        return self.close(result)

    def flush(self, reason: str, subject: object = None, spared: object = None) -> None:
        if not self._is_over:
            _doubt()
        super().flush(reason, subject, spared)

    def calling(self, function: Any, line: str) -> Any:
        if not purity.is_pure(function):
            _doubt()
        return super().calling(function, line)

    def looking_up(self, line: str, x: Any, name: str, *default: Any) -> tuple[Any, ...]:
        _doubt()
        return super().looking_up(line, x, name, *default)

    def storing(self, x: Any, counts: bool, line: str) -> Any:
        _doubt()
        return super().storing(x, counts, line)

    def _for_unknown_code(self, x: Any, callee: object) -> Any:
        _doubt()
        return super()._for_unknown_code(x, callee)

    def _enter(self, owner: Any, body: Any, *others: Any) -> Any:
        if getattr(body, "__self__", None) is not self._owner:
            _doubt()
        return super()._enter(owner, body, *others)


def _is_fixed(name: str, function: FunctionType) -> bool:
    """Whether a variable that is not local is one of Python's own, or a module of torch's."""
    if name in function.__code__.co_freevars:
        return False
    if (value := function.__globals__.get(name, _ABSENT)) is _ABSENT:
        return hasattr(builtins, name)
    return type(value) is ModuleType and value.__name__.partition(".")[0] in ("torch", "math")


def _reads(method: FunctionType) -> set[str] | None:
    """The attributes that it reads; or None, if it may read other state than those."""
    code, definition = method.__code__, source.definition_of(method)
    if definition is None:
        return None
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    called = {id(each.func) for each in nodes if isinstance(each, ast.Call)}
    owners = {id(each.value): each.attr for each in nodes if isinstance(each, ast.Attribute)}
    own, *local = *code.co_varnames, *code.co_cellvars
    found = set()
    for each in (node for node in nodes if isinstance(node, ast.Name)):
        if each.id == own and id(each) in owners:
            found.add(owners[id(each)])
        elif each.id == own or not (
            each.id in local or id(each) in called or _is_fixed(each.id, method)
        ):
            return None
    return found


@functools.lru_cache(maxsize=256)
def _attributes(cls: Any, forward: FunctionType) -> Sequence[str] | None:
    """Those that the forward reads, with the methods that it calls."""
    found = {
        n for rule in rules.ALONE if issubclass(cls, rule.modules) for n in rule.parameters or ()
    }
    methods = [] if rules.kind_of_forward(forward) else [forward]
    for method in methods:
        if (names := _reads(method)) is None:
            return None
        members = (inspect.getattr_static(cls, name, None) for name in names - found)
        methods += [each for each in members if type(each) is FunctionType]
        found |= names
    return sorted(found)


def _state(module: Module, cls: Any, name: str) -> Any:
    """What stands for an attribute in a signature. One that is computed stays a plain object."""
    if (value := stored(module, name, _ABSENT)) is not _ABSENT:
        return value
    value = getattr(type(module), name, None)
    if type(value) is FunctionType:
        return hash(getattr(getattr(cls, name), "__code__", None))
    return value if value is not None or cls.__getattr__ is Module.__getattr__ else _ABSENT


def run(module: Any, forward: FunctionType, body: Callable[..., Any], x: Tensor) -> Any:
    """`body` is the copy of the original `forward` that takes a frame."""

    def fuse() -> Any:
        if override.backend() == "torch":
            return forward(module, x)
        return _Watched(module, forward.__name__).result_of(body, x)

    cls: Any = getattr(type(module), "_hybridops_base", type(module))
    if (names := _attributes(cls, forward)) is None or listener.notes is not None:
        return fuse()
    return replay.by_signature(fuse, id(body), x, *[_state(module, cls, each) for each in names])
