"""Finds the rule of a module or a function, among those that the families declare.

A module counts by its class's `forward`, so a subclass that keeps that is understood too.
"""

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridops._base.activations import ACTIVATIONS
from hybridops._base.rules import Rule
from hybridops._ops.common.modules import is_computed, is_torchs, stock_forward
from hybridops._ops.common.rules import autocast_dtype
from hybridops._ops.registry import FAMILIES
from hybridops._patch import purity
from hybridops._runtime.torch_private import constant, helpers_of, is_called_as_usual, parameter

_DECLARED = [rule for family in FAMILIES.values() for rule in family.rules]
RULES = {
    rule.kind: tuple(each for each in _DECLARED if each.kind == rule.kind) for rule in _DECLARED
}
# The frame itself passes a value through these.
_PASSING = (
    Rule("sequential", (nn.Sequential,)),
    Rule("identity", (nn.Identity,)),
    *(
        Rule("dropout", (getattr(nn, f"Dropout{n}"),), ("p", "training"), calls=f"dropout{n}")
        for n in ("", "1d", "2d", "3d")
    ),
)


class _Stock(NamedTuple):
    """One of torch's forwards: its rule, and what it calls in F and in its class, by name."""

    rule: Rule
    function: tuple[str, object]
    helpers: tuple[tuple[str, object], ...]


class StandIn(NamedTuple):
    """A method of a patched class, or a function that one calls.

    A frame may call its `body`. It `is_current` until the original is replaced or changed.
    """

    original: FunctionType
    body: FunctionType | None
    is_current: Callable[[], bool]


def _stock(rule: Rule, owner: type[nn.Module]) -> _Stock | None:
    function = getattr(F, name := rule.calls or rule.kind, None)
    helpers = tuple((each, getattr(owner, each)) for each in helpers_of(owner))
    parts = [each for _, each in helpers] + [function] * (function is not None)
    is_stock = stock_forward(owner) and all(map(is_torchs, parts))
    return _Stock(rule, (name, function), helpers) if is_stock else None


_FORWARDS: dict[object, _Stock] = {
    owner.forward: stock
    for rule in (*_DECLARED, *_PASSING)
    for owner in rule.modules
    if (stock := _stock(rule, owner))
}
_FORWARD_FUNCTIONS = tuple(_FORWARDS)
# By kind: the names in F that its modules call.
FUNCTIONS_OF = {
    kind: {each.function[0] for each in _FORWARDS.values() if each.rule.kind == kind}
    for kind in {each.rule.kind for each in _FORWARDS.values()}
}
STAND_INS: dict[object, StandIn] = {}
HELPERS: dict[object, StandIn] = {}
_CALLABLE = [rule for rule in _DECLARED if rule.parameters is not None]
# The norms in `torch` have other parameters than those in F.
_FUNCTIONS: dict[object, str] = {
    function: name
    for rule in _CALLABLE
    for space in ((F,) if rule.op else (F, torch))
    for name in (rule.kind, f"{rule.kind}_")
    if is_torchs(function := getattr(space, name, None))
}
_FUNCTION_PAIRS = tuple(_FUNCTIONS.items())
FUNCTION_NAMES = set(_FUNCTIONS.values())
METHODS = {n for rule in _CALLABLE for n in (rule.kind, f"{rule.kind}_") if hasattr(Tensor, n)}
# The functions for whose sake a module is patched.
STARTING = {rule.kind for rule in _CALLABLE if rule.of_call and rule.is_a_reason}
# Those of them that no module of torch's calls.
STARTING_ALONE = {
    rule.kind for rule in _CALLABLE if rule.is_a_reason and not rule.modules
} & STARTING
# And those for whose sake a helper function is entered: also the layers that are only absorbed.
TELLING = STARTING | {rule.kind for rule in _CALLABLE if rule.modules}
# The activations that may turn out to be a gate.
GATES = {
    rule.kind: rule.modules for rule in _DECLARED if rule.of_module and rule.kind in ACTIVATIONS
}
# The methods that start an op even where nothing waits.
STARTING_METHODS = {rule.kind for rule in _CALLABLE if rule.of_call} & METHODS
# Those that run alone in a short call, and those that keep any call of a module from being short.
ALONE = [rule for rule in _DECLARED if rule.of_rows and not rule.wish]
LONG = [rule for rule in _DECLARED if rule.of_module and rule.is_a_reason and not rule.of_rows]
TRACED = {rule.kind for rule in _DECLARED if rule.is_traced}
# A patched class has this member if no op in its module starts under a compiler.
UNTRACED_MARK = "_hybridops_untraced"
KEEPING_LAYOUT = [rule for rule in _DECLARED if rule.keeps_layout]


def kind_of_forward(function: object) -> str:
    stock = _FORWARDS.get(function) if type(function) is FunctionType else None
    return stock.rule.kind if stock else ""


@constant
def kind_in(cls: Any, forward: object) -> str:
    """The kind of one of torch's forwards, unless the class or another library has changed it."""
    if (stock := _FORWARDS.get(forward)) is None:
        return ""
    rule, (name, function), helpers = stock
    if function is not None and getattr(F, name) is not function:
        return ""
    for name, helper in helpers:
        if getattr(cls, name) is not helper:
            return ""
    if cls in rule.modules:
        return rule.kind
    if rule.kind == "sequential" and not purity.is_transparent(cls):
        return ""
    reads_once = rule.is_a_reason and (rule.of_module or rule.wish)
    read = () if reads_once else (*(rule.parameters or ()), "inplace")
    return "" if any(is_computed(cls, each) for each in read) else rule.kind


@constant
def kind_of_class(cls: type[nn.Module]) -> str:
    """A patched class whose forward a frame may enter is "derived"."""
    forward: object = cls.forward
    if not is_called_as_usual(cls) or type(forward) is not FunctionType:
        return ""
    if (stand_in := STAND_INS.get(forward)) is None:
        return kind_in(cls, forward)
    if not stand_in.is_current():
        return ""
    return "derived" if stand_in.body else kind_in(cls, stand_in.original)


def kind_of_method(method: Any) -> str:
    """Dynamo cannot make a constant of every callable, nor tell every name, but knows identity."""
    function = method.__func__
    if torch.compiler.is_compiling():
        function = next((each for each in _FORWARD_FUNCTIONS if function is each), None)
    return kind_in(type(method.__self__), function) if type(function) is FunctionType else ""


def kind_of_function(callee: object) -> str:
    """With an underscore, if it works in place."""
    if not torch.compiler.is_compiling():
        hashable = type(callee) in (FunctionType, BuiltinFunctionType)
        return _FUNCTIONS.get(callee, "") if hashable else ""
    return next((kind for function, kind in _FUNCTION_PAIRS if callee is function), "")


def body_of(callee: Any) -> Callable[..., Any] | None:
    """What a frame may call in the place of a patched method, or of a helper."""
    if torch.compiler.is_compiling():
        return None
    is_bound = type(callee) is MethodType and hasattr(type(callee.__self__), "_hybridops_base")
    function = callee.__func__ if is_bound else callee
    found = type(function) is FunctionType and (STAND_INS if is_bound else HELPERS).get(function)
    if not (found and found.body and found.is_current()):
        return None
    return MethodType(found.body, callee.__self__) if is_bound else found.body


def rule_of(kind: str, module: nn.Module) -> tuple[Rule, bool]:
    """With whether it suits the module."""
    for rule in RULES[kind]:
        if rule.suits is None or rule.suits(module):
            return rule, True
    return rule, False


def rule_of_call(kind: str, options: dict[str, Any]) -> Rule:
    for rule in RULES[kind]:
        if rule.suits_call is not None and rule.suits_call(options):
            break
    return rule


def suited_rule(module: nn.Module) -> Rule | None:
    """The rule that starts an op from a module of this class, or of its nearest base."""
    for cls in type(module).__mro__:
        for rule in _STARTS.get(cls, ()):
            if rule.suits is None or rule.suits(module):
                return rule
    return None


_STARTS = {
    cls: [each for each in _DECLARED if each.of_module and each.is_a_reason and cls in each.modules]
    for rule in _DECLARED
    for cls in rule.modules
}


def weights_of(module: nn.Module) -> tuple[Any, Any]:
    return parameter(module, "weight", None), parameter(module, "bias", None)


def may_cast(x: Tensor, module: nn.Module) -> bool:
    """Whether autocast is on, and no code of the weight's could see that x is cast already."""
    is_stored = autocast_dtype(x) is not None and purity.is_plain_attribute(module, "weight")
    return is_stored and purity.is_plain(parameter(module, "weight"))


def bind(rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments by name, or None if they do not fit the rule's."""
    names = rule.parameters or ()
    is_activation = rule.kind in GATES if rule.of_call else not rule.wish
    names = (*names, "inplace") if is_activation else names
    options = {names[i]: args[i] for i in range(min(len(args), len(names)))}
    options.update(kwargs)
    fits = len(options) == len(args) + len(kwargs) and all(name in names for name in kwargs)
    return options if fits else None
