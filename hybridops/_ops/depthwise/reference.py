"""What a DepthwiseProblem's kernels should write.

It goes tap by tap, because torch's convolution may round to TF32.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.activations import activate, backpropagate, near_kinks
from hybridops._ops.depthwise.problem import DepthwiseProblem


def expected(problem: DepthwiseProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    axis, others = (1, (0, 1)) if problem.channels_last else (2, (0, 2))

    def rows(flat: Tensor, batch: int = problem.batch) -> Tensor:
        sizes = (-1, problem.channels) if problem.channels_last else (problem.channels, -1)
        return flat.view(batch, *sizes)

    def window(padded: Tensor, tap: int) -> Tensor:
        return padded.narrow(axis, tap * problem.dilation, problem.output_length)

    weights = [
        rows(tap.contiguous(), 1) for tap in given["weight"].view(-1, problem.width).float().T
    ]
    x = rows(given["x"]).float()
    x = x + rows(given["input_bias"], 1) if problem.input_bias else x
    x = F.pad(x, (*[0, 0] * problem.channels_last, problem.left, problem.right))
    value = torch.zeros_like(window(x, 0))
    value += rows(given["bias"], 1) if problem.bias else 0
    for tap, weight in enumerate(weights):
        value.addcmul_(window(x, tap), weight)
    if problem.direction == "forward":
        return {"y": activate(value, problem.activation)}

    incoming = rows(given["grad_y"]).masked_fill_(near_kinks(value, problem.activation), 0)
    gated = backpropagate(value, incoming.float(), problem.activation)
    del value
    sums = [(gated * window(x, tap)).sum(others) for tap in range(problem.width)]
    padded = x.zero_()
    for tap, weight in enumerate(weights):
        window(padded, tap).addcmul_(gated, weight)
    grad_x = padded.narrow(axis, problem.left, problem.length)
    return {
        "grad_x": grad_x,
        "grad_weight": torch.stack(sums, 1),
        "grad_bias": gated.sum(others),
        "grad_input_bias": grad_x.sum(others),
    }
