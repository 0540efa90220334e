"""`patch_report`: what a patched model fuses, what it does not, and why."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._dispatch import dispatcher
from hybridops._ops.depthwise.rules import is_depthwise
from hybridops._ops.depthwise2d.rules import NO_FAST_KERNEL
from hybridops._patch import classes, holders, rules, subclass, survey
from hybridops._patch.frame import guards
from hybridops._patch.frame.guards import Note, Notes
from hybridops._patch.report_text import PatchReport, PatchSite
from hybridops._runtime import override
from hybridops._runtime.torch_private import submodules


@contextlib.contextmanager
def _without_trace(model: nn.Module) -> Iterator[None]:
    """Afterwards, the buffers and the random state are as they were."""
    saved = [(b, b.detach().clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
    tensors = itertools.chain(model.parameters(), model.buffers())
    with torch.random.fork_rng({each.device.index for each in tensors if each.is_cuda}):
        try:
            yield
        finally:
            for buffer, values in saved:
                buffer.data.copy_(values)


def _reason(note: Note, names: dict[int, str]) -> str:
    subject = note.subject
    if note.reason == dispatcher.NO_KERNEL and isinstance(subject, Tensor):
        return dispatcher.uncovered(subject, "its input", override.backend()) or note.reason
    if isinstance(subject, nn.Module):
        subject = f"{names.get(id(subject), '')} ({type(subject).__name__})".lstrip()
    return note.reason.replace("{}", getattr(subject, "__name__", None) or str(subject), 1)


def _unseen(module: nn.Module, owner: nn.Module, root: nn.Module) -> str:
    if override.backend() == "torch":
        return "the backend is torch"
    if not any(map(classes.is_patched, root.modules())):
        return "the model is not patched"
    for each in (module, owner):
        if obstacle := subclass.obstacle(each):
            return f"{type(each).__name__}.forward is not patched: {obstacle}"
    return "no patched code called it in this run"


def _walk(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each module that `patch` looks at, with the nearest above it that has code."""
    if not survey.is_closed(module):
        yield module, owner
        for child in module.children():
            listed = isinstance(module, nn.ModuleList | nn.ModuleDict)
            yield from _walk(child, owner if listed else module)


def _sites(model: nn.Module, notes: list[Note]) -> Iterator[PatchSite]:
    names = {id(module): name for name, module in model.named_modules()}
    by_module: dict[int, list[Note]] = {}
    for note in notes:
        by_module.setdefault(id(note.module), []).append(note)
    for module, owner in {id(each[0]): each for each in _walk(model, model)}.values():
        name, op, own = names[id(module)], survey.op_of(module), by_module.get(id(module), [])
        if ran := [note for note in own if note.fused is not None]:
            for note in ran:
                reason = _reason(note, names)
                if obstacle := op and subclass.obstacle(owner):
                    reason = f"{type(owner).__name__}.forward is not patched: {obstacle}"
                yield PatchSite(name, note.op, True, note.fused or (), reason, note.before)
        elif own:
            yield PatchSite(name, own[-1].op, False, (), _reason(own[-1], names))
        elif op:
            yield PatchSite(name, op, False, (), _unseen(module, owner, model))
        if isinstance(module, nn.Conv2d | nn.Conv3d) and is_depthwise(module) and not op:
            op = f"depthwise_conv{len(module.kernel_size)}d"
            yield PatchSite(name, op, False, (), NO_FAST_KERNEL)


def _lends_bias(module: nn.Module) -> bool:
    return (rule := rules.suited_rule(module)) is not None and not rule.op


def _others(
    model: nn.Module, sites: tuple[PatchSite, ...], absorbed: list[nn.Module]
) -> tuple[tuple[str, int], ...]:
    """A convolution is among them, even if its bias is ours."""
    biases = {name for name, each in model.named_modules() if _lends_bias(each)}
    names = {site.name for site in sites if not (site.kernel and site.name in biases)}
    listed = {id(each) for name, each in model.named_modules() if name in names}
    listed |= {id(each) for each in absorbed if not _lends_bias(each)}
    layers = {id(each): each for each, _ in _walk(model, model) if id(each) not in listed}
    counts = collections.Counter(
        type(each).__name__
        for each in layers.values()
        if not submodules(each) and [*each.parameters(), *each.buffers()]
    )
    return tuple(counts.most_common())


def _root_of(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    root = nn.ModuleDict()
    submodules(root).update(holders.modules_of(model))
    return root


def patch_report(model: Any, /, *args: Any, **kwargs: Any) -> PatchReport:
    """Calls `model(*args, **kwargs)` once, and tells what was fused, what was not, and why.

    The model's buffers and the random state are put back afterwards.
    """
    root = _root_of(model)
    notes = Notes([], [])
    outer, guards.listener.notes = guards.listener.notes, notes
    try:
        with _without_trace(root), torch.compiler.set_stance("force_eager"):
            model(*args, **kwargs)
    finally:
        guards.listener.notes = outer
    sites = tuple(_sites(root, notes.calls))
    return PatchReport(sites, _others(root, sites, notes.absorbed))
