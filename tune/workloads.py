"""The benchmark's workloads: those of each family, of the graph backend and of the blocks."""

import fnmatch
from collections.abc import Sequence

from hybridops._base.workload import Workload
from hybridops._graph import workloads as expressions
from hybridops._ops.registry import FAMILIES
from hybridops.nn import _workloads as blocks

WORKLOADS = (
    *(each for family in FAMILIES.values() for each in family.workloads),
    *expressions.WORKLOADS,
    *blocks.WORKLOADS,
)


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads that match any of the names or shell patterns; all, if there are none."""
    names = [workload.name for workload in WORKLOADS]
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern.strip().lower())
        if not matches:
            raise ValueError(f"no workload matches {pattern!r}; they are {', '.join(names)}")
        chosen.update(matches)
    return [workload for workload in WORKLOADS if workload.name in chosen]
