"""The problem of choosing a route for a transposed convolution."""

from typing import Any, NamedTuple

import torch

from hybridops._base.plan import power_of_two_above

Sizes = tuple[int, ...]


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int


class ConvolutionProblem(NamedTuple):
    """`gradients` tells whether x and the weight want one. `cudnn` is its version."""

    shape: Sizes
    weight: Sizes
    geometry: Geometry
    dtype: torch.dtype
    channels_last: bool
    gradients: tuple[bool, bool]
    cudnn: int | None
    switches: tuple[bool, bool, bool]

    def bucket(self) -> dict[str, Any]:
        return {"shape": [*map(power_of_two_above, self.shape)]}
