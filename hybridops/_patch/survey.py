"""What a module's class and code show, before any call: whether an op may start or go on in it."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from hybridops._patch import patterns, rules, views
from hybridops._patch.classes import original_class
from hybridops._patch.subclass import functions, is_from
from hybridops._runtime.torch_private import submodules


def names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names if code else ())


def op_of(module: nn.Module) -> str | None:
    """The op that does all the work of the module, as for a norm."""
    rule = rules.suited_rule(module)
    return (rule and rule.op) or None


def is_ours(module: nn.Module) -> bool:
    return is_from("hybridops", inspect.getattr_static(original_class(module), "forward", None))


def is_closed(module: nn.Module) -> bool:
    """Our own modules are fused already, and TorchScript has no Python to change."""
    return is_ours(module) or isinstance(module, torch.jit.ScriptModule)


def children_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in submodules(module).items():
        if child is not None and not is_closed(child):
            yield name, child


def _own_methods(module: nn.Module) -> dict[str, FunctionType]:
    found = functions(original_class(module)).items()
    return {n: each for n, each in found if not (n.startswith("__") or is_from("torch", each))}


def has_views(model: nn.Module) -> bool:
    """Whether a method may take a view of what one of our norms has left channels-last."""
    examples = {original_class(each): each for each in model.modules() if not is_closed(each)}
    names = {n for m in examples.values() for f in _own_methods(m).values() for n in names_in(f)}
    keeps_layout = any(
        rule.kind in names or any(issubclass(each, rule.modules) for each in examples)
        for rule in rules.KEEPING_LAYOUT
    )
    return keeps_layout and not views.METHODS.isdisjoint(names)


def _forward_of_leaf(module: nn.Module) -> FunctionType | None:
    """Its forward, if that is its library's own, and no layer with parameters lies below it."""
    inner = [each for each in submodules(module).values() if each is not None]
    if any(submodules(each) or next(each.parameters(), None) is not None for each in inner):
        return None
    forward = inspect.getattr_static(original_class(module), "forward", None)
    return forward if type(forward) is FunctionType and not is_from("torch", forward) else None


def _called_by(forward: FunctionType, module: nn.Module) -> dict[str, FunctionType]:
    """The module's own methods that its forward names."""
    names = names_in(forward)
    return {n: each for n, each in _own_methods(module).items() if n in names and n != "forward"}


def _names_of_forward(module: nn.Module) -> set[str]:
    """Those in its own forward, and in the methods that this names."""
    if (forward := _own_methods(module).get("forward")) is None:
        return set()
    return {n for each in (forward, *_called_by(forward, module).values()) for n in names_in(each)}


def is_long(module: nn.Module, with_views: bool) -> bool:
    """Whether its own work keeps its calls from being short.

    Only a frame can take a view of a tensor whose layout we have chosen.
    """
    names = _names_of_forward(module)
    has_op = any(isinstance(module, rule.modules) or rule.kind in names for rule in rules.LONG)
    return has_op or (with_views and not names.isdisjoint(views.METHODS))


def is_traced(module: nn.Module) -> bool:
    """Whether its own work may start an op under a compiler."""
    methods, rule = _own_methods(module), rules.suited_rule(module)
    helpers = patterns.helpers(methods["forward"]) if "forward" in methods else ()
    names = {name for each in (*methods.values(), *helpers) for name in names_in(each)}
    return bool((rule and rule.is_traced) or names & rules.TRACED)


def has_gate(module: nn.Module) -> bool:
    """Whether its forward has a product, and it has an activation that could be a factor."""
    if (forward := _own_methods(module).get("forward")) is None:
        return False
    children, names = [child for _, child in children_of(module)], _names_of_forward(module)
    classes = tuple(each for modules in rules.GATES.values() for each in modules)
    activates = names & rules.GATES.keys() or any(
        isinstance(each, classes) or wraps_a_call(each) for each in children
    )
    return bool(activates) and patterns.multiplies(forward)


def wraps_a_call(module: nn.Module) -> bool:
    forward = _forward_of_leaf(module)
    return forward is not None and patterns.passes_input_on(forward)


def starts_an_op(module: nn.Module) -> bool:
    forward = _forward_of_leaf(module)
    if rules.suited_rule(module) or (forward and patterns.starts_an_op(forward)):
        return True
    if forward is None:
        return False
    # As a norm that is written by hand has them.
    code = forward, *_called_by(forward, module).values(), *patterns.helpers(forward)
    return any(names_in(each) & rules.STARTING_ALONE for each in code)


def methods_worth_patching(
    module: nn.Module, near: set[str], starts: bool, with_views: bool
) -> tuple[str, ...]:
    """The methods that may call an op, and perhaps those that take a view.

    `near` are the children that are an op, or may end in one.
    """

    def is_worth(name: str, function: FunctionType) -> bool:
        if name == "forward" and rules.kind_of_forward(function) == "sequential":
            return bool(near)
        if name.startswith("__") or is_from("torch", function):
            return False
        if name == "forward" and (near or starts):
            return True
        names = names_in(function)
        own = {name for name, each in vars(module).items() if callable(each)}
        functional = (names & rules.STARTING) - own - submodules(module).keys()
        if with_views and names & views.METHODS:
            return True
        return bool(names & near or (functional and name == "forward"))

    if is_from("torch", original_class(module)) and not isinstance(module, nn.Sequential):
        return ()
    every = functions(original_class(module))
    found = [name for name, each in every.items() if is_worth(name, each)]
    if "forward" in found:
        # A small method of its own may have the activation, or all of a norm.
        for name, each in _called_by(every["forward"], module).items():
            goes_on = patterns.passes_input_on(each) or names_in(each) & rules.STARTING_ALONE
            found += [name] * bool(goes_on and name not in found)
    return tuple(found)
