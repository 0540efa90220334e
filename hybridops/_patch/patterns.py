"""What a small layer's source shows that it does to its input, whatever its class is called."""

import ast
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from hybridops._patch import purity, rules, source

_QUICK_GELU = 1.702


def input_of(definition: ast.FunctionDef, is_method: bool) -> str | None:
    names = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
    return names[is_method] if len(names) > is_method else None


def _is_named(node: ast.expr, name: str | None) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def only_peeks(node: ast.expr, name: str | None) -> bool:
    """Whether it reads no more of the variable than its shape, its dtype and its device."""
    nodes = list(ast.walk(node))
    peeked = [e.value for e in nodes if isinstance(e, ast.Attribute) and e.attr in purity.PEEKS]
    return all(e in peeked for e in nodes if isinstance(e, ast.Name) and e.id == name)


def _factors(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Those of a product, in both orders."""
    match node:
        case ast.BinOp(a, ast.Mult(), b) | ast.Call(ast.Attribute(a, "mul"), [b], []):
            yield from ((a, b), (b, a))


def self_gating(node: ast.AST) -> tuple[ast.Name, str, ast.expr | None] | None:
    """For `x * sigmoid(x)`: x, the activation, and the function unless it is a method."""
    for x, gate in _factors(node):
        match x, gate:
            case ast.Name(), ast.Call(ast.Attribute(_, "sigmoid") as function, [inner], []):
                sigmoid: ast.expr | None = function
            case ast.Name(), ast.Call(ast.Attribute(inner, "sigmoid"), [], []):
                sigmoid = None
            case _:
                continue
        if _is_named(inner, x.id):
            return x, "silu", sigmoid
        for a, b in _factors(inner):
            if _is_named(a, x.id) and isinstance(b, ast.Constant) and b.value == _QUICK_GELU:
                return x, "quick_gelu", sigmoid
    return None


def _given_the_input(
    function: FunctionType, definition: ast.FunctionDef, name: str | None
) -> Iterator[tuple[str, FunctionType]]:
    """The global functions, outside of torch, that are called with it."""
    for node in ast.walk(definition):
        match node:
            case ast.Call(ast.Name(callee), [first, *_]) if _is_named(first, name):
                found: Any = function.__globals__.get(callee)
                is_own = type(found) is FunctionType and not rules.kind_of_function(found)
                if is_own and found is not function and not hasattr(found, "__wrapped__"):
                    yield callee, found


def _scales(definition: ast.FunctionDef, name: str | None) -> bool:
    """Whether it multiplies its input by something other than a number, or than itself."""
    names = [each for each in ast.walk(definition) if isinstance(each, ast.Name)]
    stores = [e.lineno for e in names if e.id == name and isinstance(e.ctx, ast.Store)]
    for node in ast.walk(definition):
        for x, factor in _factors(node):
            match x:
                case ast.Call(ast.Attribute(inner, "div")) | ast.BinOp(inner, ast.Div()):
                    x = inner
            is_input = _is_named(x, name) and x.lineno <= min(stores, default=x.lineno)
            if is_input and only_peeks(factor, name) and not isinstance(factor, ast.Constant):
                return True
    return False


@functools.lru_cache(maxsize=1024)
def _is_helper(function: FunctionType) -> bool:
    if (definition := source.definition_of(function)) is None:
        return False
    named = rules.TELLING.intersection(function.__code__.co_names)
    return bool(named) or _scales(definition, input_of(definition, is_method=False))


def helpers_of(
    function: FunctionType, definition: ast.FunctionDef, is_method: bool = True
) -> dict[str, FunctionType]:
    """The functions that this one hands its input to, and in which an op may start or go on."""
    called = _given_the_input(function, definition, input_of(definition, is_method))
    return {name: each for name, each in called if _is_helper(each)}


@functools.lru_cache(maxsize=1024)
def helpers(method: FunctionType) -> tuple[FunctionType, ...]:
    definition = source.definition_of(method)
    return tuple(helpers_of(method, definition).values()) if definition else ()


@functools.lru_cache(maxsize=1024)
def starts_an_op(method: FunctionType) -> bool:
    """As frozen norms, layer scale and stochastic depth do."""
    if (definition := source.definition_of(method)) is None:
        return False
    for helper in helpers(method):
        inner = source.definition_of(helper)
        if inner and _scales(inner, input_of(inner, is_method=False)):
            return True
    return _scales(definition, input_of(definition, is_method=True))


@functools.lru_cache(maxsize=1024)
def multiplies(method: FunctionType) -> bool:
    """Whether it multiplies two values that it has computed, as around a gate."""
    nodes = ast.walk(definition) if (definition := source.definition_of(method)) else ()
    pairs = (pair for node in nodes for pair in _factors(node))
    return any(all(isinstance(each, ast.Name | ast.Call) for each in pair) for pair in pairs)


def _passes_on(result: ast.expr, name: str | None) -> bool:
    match result:
        case _ if self_gating(result):
            return True
        case ast.IfExp(_, body, orelse):
            return _passes_on(body, name) and _passes_on(orelse, name)
        case ast.Call(ast.Attribute(x, called), [], []):
            return _is_named(x, name) and called in rules.METHODS
        case ast.Call(_, [x, *_]) | (ast.Name() as x):
            return _is_named(x, name)
    return False


@functools.lru_cache(maxsize=1024)
def passes_input_on(method: FunctionType) -> bool:
    """As a library's own module around an activation does."""
    if (definition := source.definition_of(method)) is None:
        return False
    match [each for each in definition.body if not isinstance(each, ast.Expr)]:
        case [ast.Return(ast.expr() as result)]:
            return _passes_on(result, input_of(definition, is_method=True))
    return False


def cut_of(index: ast.expr) -> tuple[int, ast.expr] | None:
    """The axis and the end, of an index such as `..., :end` or `:, :, :end`."""
    match index:
        case ast.Tuple([*before, ast.Slice(None, ast.expr() as end, None)]) if before:
            written = [ast.unparse(each) for each in before]
            if written == ["..."]:
                return -1, end
            if set(written) == {":"}:
                return len(before), end
    return None
