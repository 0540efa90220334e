"""The problem of choosing a route for a dense convolution."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from hybridops._base.plan import power_of_two_above
from hybridops._ops.unfold.problem import Window, places_of

Sizes = tuple[int, ...]
# What a convolution in a graph is asked for. A result with gaps may be a slice of its channels.
Job = Literal["result", "result with gaps", "weight gradient", "input gradient"]


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int

    def as_image(self, dim: int) -> "Geometry":
        """That of a 1-D convolution, for a 2-D one that has the size 1 in this dimension."""
        pairs = zip((*self[:3], self.output_padding), (1, 0, 1, 0), strict=True)
        *lists, extra = ((idle, *own) if dim == 2 else (*own, idle) for own, idle in pairs)
        return Geometry(lists[0], lists[1], lists[2], self.transposed, extra, self.groups)

    def along(self, axes: int) -> "Geometry":
        """The same on so many first axes. The others get no stride, padding or dilation."""
        pairs = zip(self[:3], (1, 0, 1), strict=True)
        lists = [own[:axes] + (idle,) * len(own[axes:]) for own, idle in pairs]
        return self._replace(stride=lists[0], padding=lists[1], dilation=lists[2])

    def windows(self, weight: Sequence[int]) -> tuple[Window, ...]:
        return tuple(zip(weight[2:], self.stride, self.padding, self.dilation, strict=True))


class ConvolutionProblem(NamedTuple):
    """`gradients` tells whether x and the weight want one. `cudnn` is its version.

    A `norm` is the dtype of the tensors of a BatchNorm in evaluation, which follows with any
    `residual` and a ReLU. One that is `biased` has a bias in the place of that norm. With a `job`,
    x is channels-last, and `channels_last` tells the weight's layout. One that `is_awkward` has the
    routes of awkward.py.
    """

    shape: Sizes
    weight: Sizes
    geometry: Geometry
    dtype: torch.dtype
    channels_last: bool
    gradients: tuple[bool, bool]
    cudnn: int | None
    switches: tuple[bool, bool, bool]
    norm: torch.dtype | None = None
    residual: bool = False
    biased: bool = False
    job: Job | None = None
    is_awkward: bool = False

    @property
    def result(self) -> Sizes:
        """Its shape, unless it is transposed."""
        plane = places_of(self.shape[2:], self.geometry.windows(self.weight))
        return self.shape[0], self.weight[0], *plane

    def bucket(self) -> dict[str, Any]:
        return {"shape": [*map(power_of_two_above, self.shape)]}
