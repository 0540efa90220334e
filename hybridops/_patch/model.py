"""`patch` and `unpatch`: which modules get a subclass, and which of their methods it changes."""

import inspect
import logging
from collections.abc import Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from hybridops._base import log
from hybridops._patch import forecast, holders, patterns, rules, views
from hybridops._patch.derive import Derived
from hybridops._patch.frame import calls
from hybridops._patch.short import limit
from hybridops._patch.subclass import assign, functions, is_from, original_class, set_class
from hybridops._runtime.torch_private import has_global_hooks, is_observed, submodules

_Model = TypeVar("_Model")

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
# An op's owner is patched, and so is the owner's, which may have the add and the activation.
_REACH = 2


def _names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names if code else ())


def op_of(module: nn.Module) -> str | None:
    """The op that does all the work of the module, as for a norm."""
    rule = rules.suited_rule(module)
    return (rule and rule.op) or None


def _is_ours(module: nn.Module) -> bool:
    return is_from("hybridops", inspect.getattr_static(original_class(module), "forward", None))


def is_closed(module: nn.Module) -> bool:
    """Our own modules are fused already, and TorchScript has no Python to change."""
    return _is_ours(module) or isinstance(module, torch.jit.ScriptModule)


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in submodules(module).items():
        if child is not None and not is_closed(child):
            yield name, child


def _own_methods(module: nn.Module) -> dict[str, FunctionType]:
    found = functions(original_class(module)).items()
    return {n: each for n, each in found if not (n.startswith("__") or is_from("torch", each))}


def _names_of_class(cls: type) -> set[str]:
    """Those in its forward, and in the methods that this names."""
    every = {n: each for n, each in functions(cls).items() if not is_from("torch", each)}
    names = _names_in(every.get("forward"))
    return names.union(*(_names_in(every[name]) for name in names & every.keys()))


def _has_views(model: nn.Module) -> bool:
    """Whether a method may take a view of what one of our norms has left channels-last."""
    examples = {original_class(each): each for each in model.modules() if not is_closed(each)}
    names = {n for m in examples.values() for f in _own_methods(m).values() for n in _names_in(f)}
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
    names = _names_in(forward)
    return {n: each for n, each in _own_methods(module).items() if n in names and n != "forward"}


def _has_gate(module: nn.Module) -> bool:
    """Whether its forward has a product, and it has an activation that could be a factor."""
    forward = inspect.getattr_static(original_class(module), "forward", None)
    if type(forward) is not FunctionType or is_from("torch", forward):
        return False
    children = [child for _, child in _children(module)]
    names = {
        n for each in (forward, *_called_by(forward, module).values()) for n in _names_in(each)
    }
    classes = tuple(each for modules in rules.GATES.values() for each in modules)
    activates = names & rules.GATES.keys() or any(
        isinstance(each, classes) or _wraps_a_call(each) for each in children
    )
    return bool(activates) and patterns.multiplies(forward)


def _wraps_a_call(module: nn.Module) -> bool:
    forward = _forward_of_leaf(module)
    return forward is not None and patterns.passes_input_on(forward)


def _starts_an_op(module: nn.Module) -> bool:
    forward = _forward_of_leaf(module)
    if rules.suited_rule(module) or (forward and patterns.starts_an_op(forward)):
        return True
    if forward is None:
        return False
    # As a norm that is written by hand has them.
    code = forward, *_called_by(forward, module).values(), *patterns.helpers(forward)
    return any(_names_in(each) & rules.STARTING_ALONE for each in code)


class _Patcher:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._marks = model, (views.MARK,) if _has_views(model) else ()
        # By the identities of modules: how many owners lie between one and the nearest op.
        self._distances: dict[int, float] = {}
        # Ops that some code calls past any frame.
        self._unreached: dict[int, nn.Module] = {}
        # The modules of which no call is short.
        self._long: set[int] = set()

    def run(self) -> None:
        self._visit(self._model)
        self._pass_by(self._model)
        for module in self._unreached.values():
            self._assign(module, ("forward",))

    def _assign(self, module: nn.Module, methods: tuple[str, ...]) -> dict[str, Derived]:
        short = () if id(module) in self._long else (limit.MARK,)
        return assign(module, (*methods, *self._marks, *short))

    def _note_length(self, module: nn.Module) -> None:
        """Only a frame can take a view of a tensor whose layout we have chosen."""
        names = _names_of_class(original_class(module))
        own = (isinstance(module, rule.modules) or rule.kind in names for rule in rules.LONG)
        inner = (id(child) in self._long for _, child in _children(module))
        if any(own) or any(inner) or (self._marks and names & views.METHODS):
            self._long.add(id(module))

    def _pass_by(self, module: nn.Module) -> None:
        """Nothing routes the calls of this module, so an op needs a subclass to get its kernel."""
        if op_of(module) and rules.kind_of_forward(original_class(module).forward):
            self._unreached[id(module)] = module
        elif isinstance(module, nn.ModuleList | nn.ModuleDict):
            for _, child in _children(module):
                self._pass_by(child)

    def _visit(self, module: nn.Module) -> float:
        if id(module) in self._distances:
            return self._distances[id(module)]
        self._distances[id(module)] = float("inf")
        children = dict(_children(module))
        distances = {name: self._visit(child) for name, child in children.items()}
        near = {name for name, distance in distances.items() if distance < _REACH}
        distance = min(distances.values(), default=float("inf"))
        distance += not isinstance(module, _CONTAINERS)

        self._note_length(module)
        starts = _starts_an_op(module)
        gates = not starts and _has_gate(module)
        methods = _worth(module, near, starts or gates, with_views=bool(self._marks))
        derived = self._assign(module, methods) if methods else {}
        named = {name for each in derived.values() for name in _names_in(each.original)}
        self._find_unreached(module, derived, named)
        if derived:
            self._open_wrappers(module)
        if starts:
            distance = 0
        elif gates or named & rules.STARTING:
            distance = min(distance, 1)
        self._distances[id(module)] = distance
        return distance

    def _open_wrappers(self, module: nn.Module) -> None:
        """So that an op can absorb the activation inside a module of the library's own."""
        for _, child in _children(module):
            if isinstance(child, _CONTAINERS):
                self._open_wrappers(child)
            elif type(child) is original_class(child) and _wraps_a_call(child):
                self._assign(child, ("forward",))

    def _find_unreached(
        self, module: nn.Module, derived: dict[str, Derived], named: set[str]
    ) -> None:
        # One rank's hook must not change what the ranks send each other.
        if isinstance(module, nn.SyncBatchNorm) or is_observed(module):
            self._pass_by(module)
        in_turn = derived and rules.kind_of_class(type(module)) == "sequential"
        if in_turn or isinstance(module, nn.ModuleList | nn.ModuleDict):
            return
        called = {name for each in derived.values() for name in each.called}
        for name, child in _children(module):
            if name not in (named if isinstance(child, _CONTAINERS) else called):
                self._pass_by(child)


def _worth(module: nn.Module, near: set[str], starts: bool, with_views: bool) -> tuple[str, ...]:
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
        names = _names_in(function)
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
            goes_on = patterns.passes_input_on(each) or _names_in(each) & rules.STARTING_ALONE
            found += [name] * bool(goes_on and name not in found)
    return tuple(found)


def _patch_hooked(module: nn.Module) -> None:
    """For an op that has got a hook since `patch`, and so is called past any frame.

    A global hook, such as a profiler's, comes and goes, and should change no class.
    """
    if op_of(module) and type(module) is original_class(module) and not has_global_hooks():
        assign(module, ("forward",))


calls.ON_HOOKED.append(_patch_hooked)


def _say_if_idle(model: object, modules: list[nn.Module]) -> None:
    if all(type(each) is original_class(each) and not _is_ours(each) for each in modules):
        log.once(
            f"hybridops.patch finds nothing to fuse in {type(model).__name__}. "
            "hybridops.patch_report names the layers that stay on PyTorch.",
            logging.WARNING,
        )


def patch(model: _Model) -> _Model:
    """Runs the model's norms, biases, scales, adds, gates and activations on the kernels, fused.

    The model is a module, or an object that holds modules. This changes it in place, and returns
    it. Parameters, buffers and hooks stay as they are. If it raises, it has changed nothing.
    """
    roots = holders.modules_of(model).values()
    modules = [module for root in roots for module in root.modules()]
    before = list(map(type, modules))
    try:
        for root in roots:
            if not is_closed(root):
                _Patcher(root).run()
    except BaseException:
        for module, kind in zip(modules, before, strict=True):
            set_class(module, kind)
        raise
    for root in roots:
        forecast.follow(root)
    _say_if_idle(model, modules)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, in place, and returns the model."""
    for root in holders.modules_of(model).values():
        for module in root.modules():
            if type(module) is not original_class(module):
                set_class(module, original_class(module))
    return model
