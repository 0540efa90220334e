"""`patch_report`: what a patched model fuses, what it does not, and why."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import nn

from hybridops._patch import marks, sites
from hybridops._patch.keeping import Held
from hybridops._patch.report_text import PatchGraph, PatchReport, PatchSite
from hybridops._runtime import override
from hybridops._runtime.torch_private import AnyBatchNorm, AnyInstanceNorm, submodules

_NORMS = {
    AnyBatchNorm: "batch_norm",
    AnyInstanceNorm: "instance_norm",
    nn.GroupNorm: "group_norm",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
}


class _Findings:
    def __init__(self, held: Held) -> None:
        self.modules: dict[int, tuple[str, nn.Module]] = {}
        for path, root in held.modules:
            for name, module in root.named_modules(prefix=path):
                self.modules.setdefault(id(module), (name, module))
        self.sites: list[PatchSite] = []
        self.graphs: list[PatchGraph] = []
        self.left, self.norms = collections.Counter[str](), set[str]()
        # By name, the modules that ran their stock code, and why.
        self.stock: dict[str, str] = {}

    def add(self, module: nn.Module | None, choice: sites.Choice) -> None:
        unknown = "" if module is None else type(module).__name__
        name, _ = self.modules.get(id(module), (unknown, None))
        if choice is sites.SHARED_NORM:
            self.sites.append(PatchSite(name, "sync_batch_norm", True, (), choice.reason))
        elif not choice.graphs and not (choice.trace and choice.trace.ends_early):
            self.stock |= {name: choice.reason} if choice.reason else {}  # or it computes nothing
        elif not choice.graphs:
            self.graphs.append(PatchGraph(name, 0, choice.reason, choice.because, False))
        for graph in choice.graphs:
            self._add_graph(name, graph, choice)

    def _add_graph(self, name: str, graph: Any, choice: sites.Choice) -> None:
        from hybridops._graph.function import Compiled  # these import Dynamo
        from hybridops._patch import calls

        parts = getattr(graph, "parts", [graph])
        self.sites += (site for each in parts for site in calls.eager_sites_of(each, name))
        pieces = [each for each in parts if isinstance(each, Compiled)]
        for piece in pieces:
            own = [*calls.sites_of(piece, name)]
            self.sites += own
            self.norms.update(calls.norms_in(piece, name))
            self.left.update(calls.left_in(piece))
            cut = "a gradient must be whole there, or ready early for DDP"
            end = (choice.reason or "the call returns") if piece is pieces[-1] else cut
            replays = piece.launcher.has_recordings()
            self.graphs.append(PatchGraph(name, len(own), end, choice.because, replays))

    def _why_not(self, name: str) -> str:
        """By the nearest module around it that has run its stock code."""
        around = [each for each in self.stock if f"{name}.".startswith(f"{each}.") or not each]
        if around:
            return self.stock[max(around, key=len)]
        return "it was not called in a graph, or no kernel takes its arguments"

    def missed(self, reason: str) -> Iterator[PatchSite]:
        """One for each norm without a kernel, and for each other module that ran its stock code."""
        done, stock = {each.name for each in self.sites} | self.norms, dict(self.stock)
        for name, module in self.modules.values():
            op = next((op for kind, op in _NORMS.items() if isinstance(module, kind)), None)
            if op and name not in done:
                stock.pop(name, None)
                yield PatchSite(name, op, False, (), reason or self._why_not(name))
        yield from (PatchSite(name, "forward", False, (), why) for name, why in stock.items())

    def others(self, listed: tuple[PatchSite, ...]) -> tuple[tuple[str, int], ...]:
        """A convolution is among them, even if its bias is ours."""
        names = self.norms | {
            each.name for each in listed if each.fused[:1] != ("bias",) and each.op != "linear"
        }
        counts = collections.Counter(
            type(module).__name__
            for name, module in self.modules.values()
            if name not in names and not submodules(module)
            if [*module.parameters(), *module.buffers()]
        )
        return tuple(counts.most_common())


def _why_idle(held: Held) -> str:
    if override.backend() == "torch":
        return "the backend is torch"
    if any(marks.is_marked(each) for _, root in held.modules for each in root.modules()):
        return "no patched module was called, or a global hook or a tracer is on"
    return "the model is not patched"


def patch_report(model: Any, /, *args: Any, **kwargs: Any) -> PatchReport:
    """Calls `model(*args, **kwargs)` once, and tells what was fused, what was not, and why.

    The model may also be a bound method or a function. Buffers, gradients and the random state are
    put back afterwards, and so is what a training step has changed.
    """
    if not callable(model):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}; or callable")
    held, outer = Held(model, args, kwargs), sites.thread.notes
    notes = sites.thread.notes = []
    try:
        with held.kept():
            model(*args, **kwargs)
    finally:
        sites.thread.notes = outer
    found = _Findings(held)
    for module, choice in {(id(each[0]), id(each[1])): each for each in notes}.values():
        found.add(module, choice)
    idle = "" if notes else _why_idle(held)
    places = {name: place for place, (name, _) in enumerate(found.modules.values())}
    listed = *found.sites, *found.missed(idle)
    listed = tuple(sorted(listed, key=lambda site: places.get(site.name, -1)))
    graphs, left = tuple(found.graphs), tuple(found.left.most_common())
    note = "" if found.sites else idle or next(iter(found.stock.values()), "its graphs need none")
    return PatchReport(listed, found.others(listed), graphs, left, note)
