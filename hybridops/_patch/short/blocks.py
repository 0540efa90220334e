"""Makes a short call of a patched forward."""

import ast
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from hybridops._patch import rules, source
from hybridops._patch.frame.calls import Frame
from hybridops._patch.short import alone
from hybridops._runtime.torch_private import is_observed, submodules

_CALL = "_hybridops_call"
_LAYERS = tuple(each for rule in rules.ALONE for each in rule.modules)
_KINDS = {rule.kind for rule in rules.ALONE}


@functools.cache
def body_of_stock(forward: FunctionType) -> Callable[..., Any]:
    """What takes a frame in the place of one of torch's forwards."""

    def stock(self: nn.Module, input: Any, *, _hybridops_frame: Frame) -> Any:
        kind, run = rules.kind_in(type(self), forward), functools.partial(forward, self)
        return _hybridops_frame.forward(kind, self, run, input)

    return stock


def is_stock_norm(callee: Any, x: Any) -> bool:
    """Torch's own norms have no subclass through which they could reach a kernel."""
    if not isinstance(callee, _LAYERS) or type(x) is not Tensor or is_observed(callee):
        return False
    cls: Any = type(callee)
    is_stock = cls.__call__ is nn.Module.__call__ and not hasattr(cls, "_hybridops_base")
    return bool(is_stock and rules.kind_of_class(cls))


def _call(callee: Any, x: Any) -> Any:
    if not is_stock_norm(callee, x):
        return callee(x)
    forward = type(callee).forward
    return alone.run(callee, forward, body_of_stock(forward), x)


def _route(variables: tuple[str, ...], definition: ast.FunctionDef) -> None:
    """`self.layer(x)` becomes `_call(self.layer, x)`, and so for an item or a variable."""
    for node in [each for statement in definition.body for each in ast.walk(statement)]:
        if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
            match node.func:
                case ast.Attribute(ast.Name(name)):
                    may_be_a_layer = name == variables[0]
                case ast.Name(name):
                    may_be_a_layer = name in variables
                case callee:
                    may_be_a_layer = isinstance(callee, ast.Subscript)
            if may_be_a_layer and not isinstance(node.args[0], ast.Starred):
                node.func, node.args = ast.Name(_CALL, ast.Load()), [node.func, *node.args]
    definition.args.kwonlyargs.append(ast.arg(_CALL))
    definition.args.kw_defaults.append(None)


def _routed(forward: FunctionType) -> Callable[..., Any]:
    def in_turn(self: Any, input: Any) -> Any:
        if rules.kind_in(type(self), forward) != "sequential":
            return forward(self, input)
        for layer in self:
            input = _call(layer, input)
        return input

    if rules.kind_of_forward(forward):
        return in_turn
    try:
        copy = source.changed(forward, functools.partial(_route, forward.__code__.co_varnames))
    except source.NotUnderstood:
        return forward
    copy.__kwdefaults__ = (copy.__kwdefaults__ or {}) | {_CALL: _call}
    return copy


@functools.cache
def _has_a_norm(cls: Any) -> bool:
    """In its own patched code."""
    names = {n for each in cls._hybridops_derived.values() for n in each.original.__code__.co_names}
    return issubclass(cls, _LAYERS) or not names.isdisjoint(_KINDS)


def runs_alone(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a patched module is itself a norm."""
    cls: Any = type(module)
    return not (submodules(module) or kwargs) and len(args) == 1 and _has_a_norm(cls)


def way_of(forward: FunctionType, body: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in the place of `forward`. `body` is the copy of that which takes a frame."""
    routed = functools.cache(functools.partial(_routed, forward))

    def call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if runs_alone(module, args, kwargs):
            return alone.run(module, forward, body, *args)
        return routed()(module, *args, **kwargs)

    return call
