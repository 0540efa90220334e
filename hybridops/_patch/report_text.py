"""What `patch_report` gives, and how that prints."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PatchSite:
    """One call of an op.

    `kernel` tells whether hybridops ran it, `fused` what it absorbed of what follows it, `before`
    of what precedes it, and `reason` why not more.
    """

    name: str
    op: str
    kernel: bool
    fused: tuple[str, ...]
    reason: str
    before: tuple[str, ...] = ()


@dataclass(frozen=True)
class PatchGraph:
    """One captured graph of the module with this name, and how many `kernels` of ours it has.

    `end` tells why it ends, and `recaptured` why no earlier capture would do, if there was one.
    `replays` tells whether it has a CUDA graph.
    """

    name: str
    kernels: int
    end: str
    recaptured: str
    replays: bool


def _pattern(text: str) -> str:
    """With a star for each number that tells repeated blocks apart."""
    return re.sub(r"(?<=\.)\d+(?=[. ,]|$)|\d+(?=\.[\w*])", "*", text)


def _common(texts: Iterable[str]) -> str:
    return min(found) if len(found := set(texts)) == 1 else _pattern(min(found))


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Like rows share a line, on which their count follows the name."""
    groups: dict[object, list[Sequence[str]]] = {}
    for row in rows:
        groups.setdefault(tuple(map(_pattern, row)), []).append(row)
    lines = [heading]
    for group in groups.values():
        name, *rest = map(_common, zip(*group, strict=True))
        lines.append((name or "(the model)", str(len(group)), *rest))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = ([f"{text:{'<>'[i == 1]}{widths[i]}}" for i, text in enumerate(line)] for line in lines)
    return "\n".join("  ".join(each).rstrip() for each in cells) if groups else ""


def _site_row(site: PatchSite) -> tuple[str, str, str]:
    steps = *site.before, *[site.op] * (site.op != "expression"), *site.fused
    return site.name, " + ".join(steps) if site.kernel else f"{site.op}, not ours", site.reason


def _graph_row(graph: PatchGraph) -> tuple[str, ...]:
    again = graph.recaptured and f". It was captured again, because {graph.recaptured}"
    return graph.name, str(graph.kernels), "yes" if graph.replays else "no", graph.end + again


def _counted(title: str, counts: Iterable[tuple[str, int]]) -> str:
    text = ", ".join(f"{count} {name}" for name, count in counts)
    return text and f"{title}: {text}"


@dataclass(frozen=True)
class PatchReport:
    """The sites, in the order of the model's modules, and the graphs, in the order of their calls.

    `others` counts, by class, the other layers with parameters or buffers. `left` counts PyTorch's
    ops in the forward graphs. If no kernel ran, `note` tells why.
    """

    sites: tuple[PatchSite, ...]
    others: tuple[tuple[str, int], ...] = ()
    graphs: tuple[PatchGraph, ...] = ()
    left: tuple[tuple[str, int], ...] = ()
    note: str = ""

    def _summary(self) -> str:
        if self.note:
            return f"No kernel of ours ran, because {self.note}."
        ours = [site for site in self.sites if site.kernel]
        fused = sum(len(e.before + e.fused) > (e.op == "expression") for e in ours)
        missed = len(self.sites) - len(ours)
        return f"{fused} fused, {len(ours) - fused} alone on a kernel, {missed} not ours"

    def __str__(self) -> str:
        sites = "module", "sites", "runs as", "no more, because"
        graphs = "module", "graphs", "kernels", "CUDA graph", "it ends, because"
        parts = (
            self._summary(),
            _table(sites, map(_site_row, self.sites)),
            _counted("On PyTorch", self.others),
            _table(graphs, map(_graph_row, self.graphs)),
            _counted("PyTorch's ops in those graphs", self.left),
        )
        return "\n".join(filter(None, parts))
