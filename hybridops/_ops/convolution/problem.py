"""The problem of choosing a route for a dense convolution."""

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
    """`gradients` tells whether x and the weight want one. `cudnn` is its version.

    A `norm` is the dtype of the tensors of a BatchNorm in evaluation, which follows with any
    `residual` and a ReLU.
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

    def bucket(self) -> dict[str, Any]:
        return {"shape": [*map(power_of_two_above, self.shape)]}
