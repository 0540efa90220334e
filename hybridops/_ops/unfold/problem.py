"""The Problem of unfolding, and how both backends cut it. To the kernels, a plane has 3 axes."""

import math
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import Device, Operand, Step, by_name, coarsely, divide_up

Sizes = tuple[int, ...]
# Along one axis: the size, the stride, the padding and the dilation.
Window = tuple[int, int, int, int]
POINT: Window = 1, 1, 0, 1


def places_of(inputs: Sizes, windows: tuple[Window, ...]) -> Sizes:
    axes = zip(inputs, windows, strict=True)
    return tuple((n + 2 * pad - gap * (k - 1) - 1) // by + 1 for n, (k, by, pad, gap) in axes)


class UnfoldProblem(NamedTuple):
    """x has this `shape` and any `strides`. The result is channels-last, with `width` channels.

    These hold a window's values and then zeros. The values lie as those of a filter do: tap by tap
    if that is `channels_last`, and otherwise channel by channel.
    """

    direction: Literal["forward"]
    shape: Sizes
    strides: Sizes
    windows: tuple[Window, ...]
    width: int
    channels_last: bool
    dtype: torch.dtype

    @property
    def places(self) -> Sizes:
        return places_of(self.shape[2:], self.windows)

    @property
    def elements(self) -> int:
        return self.shape[0] * math.prod(self.places) * self.width

    def bucket(self) -> dict[str, Any]:
        return coarsely(shape=self.elements) | {"strides": self.strides[1] == 1}

    def operands(self) -> dict[str, Operand | None]:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        result = Operand(self.dtype, self.elements, "output", wide=True)
        return {"x": Operand(self.dtype, last + 1), "result": result}


class UnfoldConfig(NamedTuple):
    """A thread writes eight neighbouring values."""

    threads: int

    def __str__(self) -> str:
        return f"{self.threads} threads"


def configs(problem: UnfoldProblem, device: Device) -> list[UnfoldConfig]:
    """There is nothing to tune."""
    return [UnfoldConfig(256)]


def step(problem: UnfoldProblem, config: UnfoldConfig) -> Step:
    unused, pieces = 5 - len(problem.shape), problem.elements // 8
    lists = {
        "inputs": (1,) * unused + problem.shape[2:],
        "outputs": (1,) * unused + problem.places,
        "steps": problem.strides[:2] + (0,) * unused + problem.strides[2:],
    }
    arguments = by_name("x", "result") | {"pieces": pieces}
    arguments |= {f"{name}_{i}": n for name, each in lists.items() for i, n in enumerate(each)}
    constants = {
        "rank": 3 - unused,
        "window": tuple(n for each in (POINT,) * unused + problem.windows for n in each),
        "taps": math.prod(each[0] for each in problem.windows),
        "channels": problem.shape[1],
        "width": problem.width,
        "channels_last": problem.channels_last,
    }
    blocks = divide_up(pieces, config.threads)
    return Step("unfold", "unfold_windows", blocks, config.threads, constants, arguments)
