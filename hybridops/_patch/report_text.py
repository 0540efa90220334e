"""What `patch_report` gives, and how that prints."""

import re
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


def _pattern(text: str) -> str:
    """With a star for each number that tells repeated blocks apart."""
    return re.sub(r"(?<=\.)\d+(?=[. ,]|$)|\d+(?=\.[\w*])", "*", text)


def _row(sites: list[PatchSite]) -> tuple[str, str, str, str]:
    def common(texts: set[str]) -> str:
        return min(texts) if len(texts) == 1 else _pattern(min(texts))

    site = sites[0]
    runs = (
        " + ".join((*site.before, site.op, *site.fused)) if site.kernel else f"{site.op}, not ours"
    )
    name = common({each.name for each in sites}) or "(the model)"
    return name, str(len(sites)), runs, common({each.reason for each in sites})


@dataclass(frozen=True)
class PatchReport:
    """The sites, in the order of the model's modules. It prints as a table of like sites.

    `others` counts, by class, the other layers with parameters or buffers. They stay on PyTorch.
    """

    sites: tuple[PatchSite, ...]
    others: tuple[tuple[str, int], ...] = ()

    def _summary(self) -> str:
        if not self.sites:
            return "Nothing is fused: the model has no layer that hybridops has a kernel for."
        fused = sum(bool(site.fused or site.before) for site in self.sites)
        ours = sum(site.kernel for site in self.sites)
        return f"{fused} fused, {ours - fused} alone on a kernel, {len(self.sites) - ours} not ours"

    def _table(self) -> str:
        groups: dict[object, list[PatchSite]] = {}
        for site in self.sites:
            runs = site.before, site.op, site.kernel, site.fused
            likeness = _pattern(site.name), runs, _pattern(site.reason)
            groups.setdefault(likeness, []).append(site)
        rows = [("module", "sites", "runs as", "no more, because"), *map(_row, groups.values())]
        first, second, third = (max(len(each[column]) for each in rows) for column in range(3))
        return "\n".join(f"{a:{first}}  {b:>{second}}  {c:{third}}  {d}" for a, b, c, d in rows)

    def __str__(self) -> str:
        others = ", ".join(f"{count} {name}" for name, count in self.others)
        parts = self._summary(), self.sites and self._table(), others and f"On PyTorch: {others}"
        return "\n".join(each for each in parts if isinstance(each, str) and each)
