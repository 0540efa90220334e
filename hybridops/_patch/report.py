"""`patch_report`: what a patched model fuses, what it does not, and why."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._dispatch import dispatcher
from hybridops._patch import frame, rules, subclass
from hybridops._patch import model as patching
from hybridops._patch.frame import Note
from hybridops._runtime import override


@dataclass(frozen=True)
class PatchSite:
    """One call of a norm or a depthwise convolution.

    `kernel` tells whether hybridops ran it, `fused` what it absorbed, and `reason` why not more.
    """

    name: str
    op: str
    kernel: bool
    fused: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class PatchReport:
    """The sites, in the order of the model's modules. It prints as a table."""

    sites: tuple[PatchSite, ...]

    def __str__(self) -> str:
        def row(site: PatchSite) -> tuple[str, str, str]:
            runs = " + ".join((site.op, *site.fused)) if site.kernel else f"{site.op}, not ours"
            return site.name or "(the model)", runs, site.reason

        rows = [("module", "runs as", "no more, because"), *map(row, self.sites)]
        widths = [max(len(each[column]) for each in rows) for column in (0, 1)]
        fused = sum(bool(site.fused) for site in self.sites)
        ours = sum(site.kernel for site in self.sites)
        total = (
            f"{fused} fused, {ours - fused} alone on a kernel, {len(self.sites) - ours} not ours"
        )
        return "\n".join([*(f"{a:{widths[0]}}  {b:{widths[1]}}  {c}" for a, b, c in rows), total])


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
    if not any(type(each) is not subclass.original_class(each) for each in root.modules()):
        return "the model is not patched"
    for each in (module, owner):
        if obstacle := subclass.obstacle(each):
            return f"{type(each).__name__}.forward is not patched: {obstacle}"
    return "no patched code called it in this run"


def _walk(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each module that `patch` looks at, with the nearest above it that has code."""
    if not patching.is_closed(module):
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
        name, op, own = names[id(module)], patching.op_of(module), by_module.get(id(module), [])
        if ran := [note for note in own if note.fused is not None]:
            for note in ran:
                reason = _reason(note, names)
                if obstacle := op and subclass.obstacle(owner):
                    reason = f"{type(owner).__name__}.forward is not patched: {obstacle}"
                yield PatchSite(name, op or note.op, True, note.fused or (), reason)
        elif own and (op or own[-1].op in rules.OPS):
            yield PatchSite(name, op or own[-1].op, False, (), _reason(own[-1], names))
        elif op:
            yield PatchSite(name, op, False, (), _unseen(module, owner, model))
        elif isinstance(module, nn.Conv2d | nn.Conv3d) and rules.is_depthwise(module):
            op = f"depthwise_conv{len(module.kernel_size)}d"
            yield PatchSite(name, op, False, (), "only one-dimensional ones have a kernel")


def patch_report(model: nn.Module, /, *args: Any, **kwargs: Any) -> PatchReport:
    """Calls `model(*args, **kwargs)` once, and tells what was fused, what was not, and why.

    The model's buffers and the random state are put back afterwards.
    """
    patching.check_model(model)
    notes: list[Note] = []
    outer, frame.listener.notes = frame.listener.notes, notes
    try:
        with _without_trace(model), torch.compiler.set_stance("force_eager"):
            model(*args, **kwargs)
    finally:
        frame.listener.notes = outer
    return PatchReport(tuple(_sites(model, notes)))
