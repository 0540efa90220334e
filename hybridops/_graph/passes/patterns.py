"""Applies the families' patterns, until none is left that holds.

y = norm(x)[0]
z = relu(y + skip)      ->    z = norm(x, residual=skip, activation="relu")[0]
"""

from collections.abc import Sequence

from torch.fx import Graph

from hybridops._base import graphs
from hybridops._base.patterns import Pattern
from hybridops._graph.passes.simplify import simplify


def _apply_once(graph: Graph, patterns: Sequence[Pattern]) -> bool:
    by_kind: dict[object, list[Pattern]] = {}
    for pattern in patterns:
        for kind in pattern.looks.kinds:
            by_kind.setdefault(kind, []).append(pattern)
    has_changed = False
    # This walk skips the nodes that are erased on the way.
    for node in graph.nodes:
        if any(each.apply(node) for each in by_kind.get(graphs.kind_of(node), ())):
            has_changed = True
    return has_changed


def replace_torchs_ops(graph: Graph, patterns: Sequence[Pattern]) -> None:
    """Stage 0, which comes before the layouts are chosen."""
    _apply_once(graph, [each for each in patterns if each.stage == 0])


def apply_patterns(graph: Graph, patterns: Sequence[Pattern]) -> None:
    """Those of a later `stage` come only once the earlier ones are done."""
    for stage in sorted({each.stage for each in patterns} - {0}):
        while _apply_once(graph, [each for each in patterns if each.stage == stage]):
            simplify(graph)
