"""`patch` and `unpatch`: which modules get a subclass, and which of their methods it changes."""

import logging
from typing import TypeVar

from torch import nn

from hybridops._base import log
from hybridops._patch import forecast, holders, rules, survey, views
from hybridops._patch.classes import is_patched, original_class, own_class, set_class
from hybridops._patch.derive import Derived
from hybridops._patch.frame import calls
from hybridops._patch.short import limit
from hybridops._patch.subclass import assign
from hybridops._runtime.torch_private import has_global_hooks, is_observed

_Model = TypeVar("_Model")

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
# An op's owner is patched, and so is the owner's, which may have the add and the activation.
_REACH = 2


class _Patcher:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._marks = model, (views.MARK,) if survey.has_views(model) else ()
        # By the identities of modules: how many owners lie between one and the nearest op.
        self._distances: dict[int, float] = {}
        # Ops that some code calls past any frame.
        self._unreached: dict[int, nn.Module] = {}
        # The modules of which no call is short.
        self._long: set[int] = set()
        # Those in which an op may start under a compiler.
        self._traced: set[int] = set()

    def run(self) -> None:
        self._visit(self._model)
        self._pass_by(self._model)
        for module in self._unreached.values():
            self._assign(module, ("forward",))

    def _assign(self, module: nn.Module, methods: tuple[str, ...]) -> dict[str, Derived]:
        short = () if id(module) in self._long else (limit.MARK,)
        untraced = () if id(module) in self._traced else (rules.UNTRACED_MARK,)
        return assign(module, (*methods, *self._marks, *short, *untraced))

    def _pass_by(self, module: nn.Module) -> None:
        """Nothing routes the calls of this module, so an op needs a subclass to get its kernel."""
        if survey.op_of(module) and rules.kind_of_forward(original_class(module).forward):
            self._unreached[id(module)] = module
        elif isinstance(module, nn.ModuleList | nn.ModuleDict):
            for _, child in survey.children_of(module):
                self._pass_by(child)

    def _visit(self, module: nn.Module) -> float:
        if id(module) in self._distances:
            return self._distances[id(module)]
        self._distances[id(module)] = float("inf")
        children = dict(survey.children_of(module))
        distances = {name: self._visit(child) for name, child in children.items()}
        near = {name for name, distance in distances.items() if distance < _REACH}
        distance = min(distances.values(), default=float("inf"))
        distance += not isinstance(module, _CONTAINERS)

        is_above_one = not self._long.isdisjoint(map(id, children.values()))
        if is_above_one or survey.is_long(module, with_views=bool(self._marks)):
            self._long.add(id(module))
        if not self._traced.isdisjoint(map(id, children.values())) or survey.is_traced(module):
            self._traced.add(id(module))
        starts = survey.starts_an_op(module)
        gates = not starts and survey.has_gate(module)
        methods = survey.methods_worth_patching(
            module, near, starts or gates, with_views=bool(self._marks)
        )
        derived = self._assign(module, methods) if methods else {}
        named = {name for each in derived.values() for name in survey.names_in(each.original)}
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
        for _, child in survey.children_of(module):
            if isinstance(child, _CONTAINERS):
                self._open_wrappers(child)
            elif not is_patched(child) and survey.wraps_a_call(child):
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
        for name, child in survey.children_of(module):
            if name not in (named if isinstance(child, _CONTAINERS) else called):
                self._pass_by(child)


def _patch_hooked(module: nn.Module) -> None:
    """For an op that has got a hook since `patch`, and so is called past any frame.

    A global hook, such as a profiler's, comes and goes, and should change no class.
    """
    if survey.op_of(module) and not is_patched(module) and not has_global_hooks():
        assign(module, ("forward",))


calls.ON_HOOKED.append(_patch_hooked)


def _say_if_idle(model: object, modules: list[nn.Module]) -> None:
    if not any(is_patched(each) or survey.is_ours(each) for each in modules):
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
    before = list(map(own_class, modules))
    try:
        for root in roots:
            if not survey.is_closed(root):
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
            set_class(module, original_class(module))
    return model
