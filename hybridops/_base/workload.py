"""One call of an op on random tensors, beside the same in plain PyTorch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base.tensors import in_layout

Model = Callable[..., Any]
# `builder(make, **options)` returns our model of the input, and PyTorch's.
Builder = Callable[..., tuple[Model, Model]]
# Every builder takes these through its `Tensors`.
COMMON_OPTIONS = "shape", "dtype", "layout", "parameters", "backward", "gradient"
# What a factor has one value for. A plane is one channel of one sample, and a row is one place
# along the last axis of one sample.
FACTORS = "channel", "plane", "sample", "last", "row", "number"


class Option(NamedTuple):
    """`kind` is bool, int, or a function that reads the option's text."""

    kind: Callable[[str], object]
    meaning: str


class Tensors:
    """Makes the tensors of one call, and remembers them."""

    def __init__(self, options: Mapping[str, Any], device: str) -> None:
        self.shape, self.device = options["shape"], device
        self.dtype = options.get("dtype", torch.float32)
        self._channels_last = options.get("layout") == "channels_last"
        self._parameter_dtype = options.get("parameters")
        self.x = self._data(self.shape)
        # Those that get a gradient; and those that do not, such as running statistics.
        self.leaves: list[Tensor] = []
        self.state: list[Tensor] = []

    @property
    def channels(self) -> int:
        if len(self.shape) < 2:
            raise ValueError("shape needs a batch size and a number of channels")
        return int(self.shape[1])

    def length_along(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise ValueError(f"dim is {dim}, but shape has {len(self.shape)} dimensions")
        return int(self.shape[dim])

    def _data(self, shape: tuple[int, ...]) -> Tensor:
        values = torch.randn(shape, dtype=self.dtype, device=self.device)
        return in_layout(values, self._channels_last and values.dim() > 2)

    def leaf(self, *shape: int) -> Tensor:
        """Like the input, unless it is given another shape."""
        self.leaves.append(self._data(shape or self.shape))
        return self.leaves[-1]

    def fixed(self, *shape: int) -> Tensor:
        self.state.append(self._data(shape or self.shape))
        return self.state[-1]

    def parameter(self, *shape: int, usual: torch.dtype | None = None, mean: float = 0) -> Tensor:
        """Its values keep a sum over all but its first axis at about 1."""
        dtype = self._parameter_dtype or usual or self.dtype
        values = torch.randn(shape, dtype=dtype, device=self.device)
        self.leaves.append(values / max(math.prod(shape[1:]), 16) ** 0.5 + mean)
        return self.leaves[-1]

    def factor(self, kind: str | None, mean: float = 0) -> Any:
        """One of FACTORS, which broadcasts over the input."""
        if kind is None or kind == "number":
            return kind and mean + 0.5
        last = len(self.shape) - 1
        axes = {
            "channel": (1,),
            "plane": (0, 1),
            "sample": (0,),
            "last": (last,),
            "row": (0, last),
        }[kind]
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.shape)][min(axes) :]
        values = torch.randn(shape, dtype=self._parameter_dtype or self.dtype, device=self.device)
        self.leaves.append(values / 4 + mean)
        return self.leaves[-1]

    def running(self, like: Tensor) -> dict[str, Tensor]:
        self.state += [torch.zeros_like(like), torch.ones_like(like)]
        return {"running_mean": self.state[-2], "running_var": self.state[-1]}


@dataclass(frozen=True)
class Instance:
    """Two models of x, which share their parameters and their state."""

    ours: Model
    stock: Model
    x: Tensor
    parameters: tuple[Tensor, ...]
    state: tuple[Tensor, ...]
    # The layout in which gradients come in, if not that of the outputs.
    gradient: str | None = None

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return self.x, *self.parameters

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.leaves, *self.state


@dataclass(frozen=True)
class Workload:
    """`crossings` are the bytes that no kernel can avoid, forward and forward plus backward, in
    sizes of the input.
    """

    name: str
    builder: Builder
    given: tuple[tuple[str, Any], ...]
    crossings: tuple[float, float] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        builder: Builder,
        shape: tuple[int, ...],
        crossings: tuple[float, float] | None = (2, 5),
        **options: Any,
    ) -> "Workload":
        return cls(name, builder, (("shape", shape), *options.items()), crossings)

    @property
    def options(self) -> dict[str, Any]:
        return {"dtype": torch.float32} | dict(self.given)

    @property
    def training(self) -> bool:
        return bool(self.options.get("backward", self.options.get("mode") != "eval"))

    def changed(self, **options: Any) -> "Workload":
        return replace(self, given=tuple((dict(self.given) | options).items()))

    def shrunk(self) -> "Workload":
        """Small enough for Triton's interpreter."""
        shape = self.options["shape"]
        return self.changed(
            shape=(
                2,
                *{2: (48,), 3: (8, 20), 4: (min(shape[1], 64), 6, 6), 5: (8, 2, 3, 4)}[len(shape)],
            )
        )

    def build(self, device: str) -> Instance:
        make = Tensors(self.options, device)
        models = self.builder(make, **{k: v for k, v in self.given if k not in COMMON_OPTIONS})
        return Instance(
            *models, make.x, tuple(make.leaves), tuple(make.state), self.options.get("gradient")
        )
