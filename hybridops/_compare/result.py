"""What `compare` returns, and its table."""

from dataclasses import dataclass

# Below this share of the wall time, the GPU waits for the host.
_BUSY = 0.85


@dataclass(frozen=True)
class Measurement:
    """One step of one model. A figure is None where it does not apply or could not be had."""

    output_error: float | None
    gradient_error: float | None
    wall_ms: float
    device_ms: float | None
    peak_mib: float | None
    first_ms: float | None = None
    paid_off_after: int | None = None

    @property
    def pace(self) -> str:
        """What sets it: "GPU" or "host"."""
        return "GPU" if (self.device_ms or 0) >= _BUSY * self.wall_ms else "host"


@dataclass(frozen=True)
class RemainingOp:
    """One of PyTorch's ops in a step of the patched model. `advice` may be empty."""

    name: str
    calls: int
    ms: float
    reason: str
    advice: str


_ROWS = (
    ("error of the outputs", "output_error", ".1e"),
    ("error of the gradients", "gradient_error", ".1e"),
    ("wall time, ms", "wall_ms", ".2f"),
    ("device time, ms", "device_ms", ".2f"),
    ("peak memory, MiB", "peak_mib", ".0f"),
    ("the pace is set by", "pace", ""),
    ("first step, ms", "first_ms", ".0f"),
    ("paid off after, steps", "paid_off_after", "d"),
)


def _aligned(rows: list[tuple[str, ...]], numbers: int) -> list[str]:
    """A name, so many numbers, and any text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "<" + ">" * numbers + "<"
    return [
        "  ".join(f"{text:{sides[i]}{widths[i]}}" for i, text in enumerate(row)).rstrip()
        for row in rows
    ]


@dataclass(frozen=True, repr=False)
class Comparison:
    """A stock model beside its patched twin. It prints as a table, also in a notebook."""

    device: str
    stock: Measurement
    patched: Measurement
    remaining: tuple[RemainingOp, ...]
    notes: tuple[str, ...]
    compiled: Measurement | None = None

    @property
    def speedup(self) -> float:
        return self.stock.wall_ms / self.patched.wall_ms

    def __repr__(self) -> str:
        figures: list[tuple[str, ...]] = [
            ("", "stock", "patched", *["compiled"] * bool(self.compiled))
        ]
        measured = [each for each in (self.stock, self.patched, self.compiled) if each]
        for label, field, form in _ROWS:
            values = [getattr(each, field) for each in measured]
            if any(each is not None for each in values):
                figures.append((label, *("-" if e is None else format(e, form) for e in values)))
        ops: list[tuple[str, ...]] = [("still PyTorch's", "calls", "ms", "why")]
        for op in self.remaining:
            ops.append((op.name, str(op.calls), f"{op.ms:.2f}", f"{op.reason} {op.advice}"))
        heading = f"On {self.device}, the patched model is {self.speedup:.2f} times as fast."
        tables = _aligned(figures, len(measured)), _aligned(ops, 2) * bool(self.remaining)
        parts = [heading], *tables, self.notes
        return "\n\n".join("\n".join(each) for each in parts if each)
