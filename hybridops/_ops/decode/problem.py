"""The Problem of a causal convolution's next few positions, which moves its state on."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Step, by_name, coarsely, divide_up

Strides = tuple[int, int, int]


def _span(shape: tuple[int, int, int], strides: Strides) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class DecodeProblem(NamedTuple):
    """x is (batch, channels, tokens), and the state is (rows, channels, kept), with any strides.

    y is dense. In a `ring`, each sample's count of earlier tokens tells where its newest one lies.
    If `indexed`, each sample names its row.
    """

    direction: Literal["forward"]
    batch: int
    channels: int
    tokens: int
    rows: int
    kept: int
    x_strides: Strides
    state_strides: Strides
    channels_last: bool
    width: int
    dtype: torch.dtype
    state: torch.dtype
    weight: torch.dtype
    bias: torch.dtype | None
    activation: str | None
    ring: bool
    indexed: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.channels, self.tokens

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.rows, self.channels, self.kept

    def bucket(self) -> dict[str, Any]:
        unimportant = dict.fromkeys(("rows", "x_strides", "state_strides"), 0)
        return coarsely(batch=self.batch, tokens=self.tokens) | unimportant

    def operands(self) -> dict[str, Operand | None]:
        per_sample = Operand(torch.int32, self.batch)
        state = Operand(self.state, _span(self.state_shape, self.state_strides), "updated")
        return {
            "x": Operand(self.dtype, _span(self.shape, self.x_strides)),
            "state": state if self.kept else None,
            "weight": Operand(self.weight, self.channels * self.width),
            "bias": Operand(self.bias, self.channels) if self.bias else None,
            "counts": per_sample if self.ring else None,
            "indices": per_sample if self.indexed else None,
            "y": Operand(self.dtype, self.batch * self.channels * self.tokens, "output"),
        }


class DecodeConfig(NamedTuple):
    threads: int = 128

    def __str__(self) -> str:
        return f"{self.threads} threads"


def step(problem: DecodeProblem, config: DecodeConfig) -> Step:
    """A thread takes one channel of one sample, on both backends."""
    sizes = "batch", "channels", "tokens", "rows", "kept"
    arguments = by_name(*problem.operands()) | {name: getattr(problem, name) for name in sizes}
    for tensor, strides in (("x", problem.x_strides), ("state", problem.state_strides)):
        names = (f"{tensor}_{axis}" for axis in ("sample", "channel", "position"))
        arguments |= dict(zip(names, strides, strict=True))
    constants: dict[str, Any] = {"width": problem.width, "channels_last": problem.channels_last}
    constants |= {"activation": problem.activation or "none"}
    blocks = divide_up(problem.batch * problem.channels, config.threads)
    return Step("decode", "decode_step", blocks, config.threads, constants, arguments)
