"""The Problem of gathering the last tokens of sequences that lie end to end."""

from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Operand, Step, by_name, coarsely, divide_up


class LastTokensProblem(NamedTuple):
    """x is (tokens, channels), with any strides. y is dense, as [sequence][position][channel]."""

    direction: Literal["forward"]
    sequences: int
    kept: int
    tokens: int
    channels: int
    token_stride: int
    channel_stride: int
    dtype: torch.dtype

    @property
    def results(self) -> int:
        return self.sequences * self.kept * self.channels

    def bucket(self) -> dict[str, Any]:
        unimportant = dict.fromkeys(("tokens", "token_stride", "channel_stride"), 0)
        return coarsely(sequences=self.sequences) | unimportant

    def operands(self) -> dict[str, Operand | None]:
        last = (self.tokens - 1) * self.token_stride + (self.channels - 1) * self.channel_stride
        return {
            "x": Operand(self.dtype, last + 1),
            "bounds": Operand(torch.int32, self.sequences + 1),
            "y": Operand(self.dtype, self.results, "output"),
        }


class LastTokensConfig(NamedTuple):
    threads: int = 128
    tile: int = 512

    def __str__(self) -> str:
        return f"{self.threads} threads, tiles of {self.tile}"


def step(problem: LastTokensProblem, config: LastTokensConfig) -> Step:
    """A block writes a tile of y, on both backends."""
    sizes = "results", "kept", "tokens", "channels", "token_stride", "channel_stride"
    arguments = by_name(*problem.operands()) | {name: getattr(problem, name) for name in sizes}
    grid = divide_up(problem.results, config.tile), config.threads
    return Step("last_tokens", "last_tokens_gather", *grid, {"tile": config.tile}, arguments)
