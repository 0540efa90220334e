"""What a Depthwise2dProblem's kernels should write.

It goes tap by tap, because torch's convolution may round to TF32.
"""

import itertools
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate
from hybridops._ops.depthwise2d.problem import NORM, Depthwise2dProblem

_POSITIONS = 0, 2, 3


def expected(
    problem: Depthwise2dProblem, given: Mapping[str, Tensor], eps: float = 0.1
) -> dict[str, Tensor]:
    down, across, channels = problem.down, problem.across, problem.channels
    taps = list(itertools.product(range(down.taps), range(across.taps)))

    def image(flat: Tensor, height: int, width: int) -> Tensor:
        if problem.channels_last:
            return flat.view(-1, height, width, channels).movedim(3, 1).float()
        return flat.view(-1, channels, height, width).float()

    def in_memory(image: Tensor) -> Tensor:
        return image.movedim(1, 3) if problem.channels_last else image

    def window(padded: Tensor, row: int, column: int) -> Tensor:
        rows = padded[:, :, row * down.dilation :: down.stride][:, :, : problem.plane[0]]
        return rows[..., column * across.dilation :: across.stride][..., : problem.plane[1]]

    weights = given["weight"].float().view(channels, -1, 1, 1).unbind(1)
    x = image(given["x"], problem.height, problem.width)
    x = x + image(given["input_bias"], 1, 1) if problem.input_bias else x
    padded = F.pad(x, (across.before, across.after, down.before, down.after))
    if problem.direction == "forward":
        y = torch.zeros_like(window(padded, 0, 0))
        y += image(given["bias"], 1, 1) if problem.bias else 0
        for tap, weight in zip(taps, weights, strict=True):
            y.addcmul_(window(padded, *tap), weight)
        if problem.norm:
            given["variance"].abs_()
            mean, variance, gain, offset = (image(given[name], 1, 1) for name in NORM)
            y = (y - mean) * (variance + eps).rsqrt() * gain + offset
        return {"y": in_memory(activate(y, problem.activation))}

    gradient = image(given["grad_y"], *problem.plane)
    sums = [(gradient * window(padded, *tap)).sum(_POSITIONS) for tap in taps]
    padded.zero_()
    for tap, weight in zip(taps, weights, strict=True):
        window(padded, *tap).addcmul_(gradient, weight)
    grad_x = padded.narrow(2, down.before, problem.height).narrow(3, across.before, problem.width)
    return {
        "grad_x": in_memory(grad_x),
        "grad_weight": torch.stack(sums, 1),
        "grad_bias": gradient.sum(_POSITIONS),
        "grad_input_bias": grad_x.sum(_POSITIONS),
    }
