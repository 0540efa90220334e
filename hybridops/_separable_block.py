"""What `nn.DepthwiseSeparableBlock1d` runs: two matrix products, and one kernel between them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops import _dispatch
from hybridops._depthwise import depthwise_conv1d
from hybridops._linear import pointwise_conv1d
from hybridops._modules import can_fuse
from hybridops._tensors import check_input, dense, in_layout


def forward(
    x: Tensor, pointwise: torch.nn.Conv1d, depthwise: torch.nn.Conv1d, project_back: torch.nn.Conv1d
) -> Tensor:
    check_input(x)
    setting, kind = _dispatch.kernel_setting(x), torch.nn.Conv1d
    parts = {"pointwise": pointwise, "depthwise": depthwise, "project_back": project_back}
    fusible = can_fuse(setting, **{name: (part, kind) for name, part in parts.items()})
    if setting is None or not fusible:
        y = x + project_back(F.gelu(depthwise(pointwise(x))))
        return in_layout(y, not dense(x).is_contiguous()) if x.dim() == 3 else y
    expanded = depthwise_conv1d(
        pointwise_conv1d(x, pointwise.weight),
        depthwise.weight,
        depthwise.bias,
        dilation=depthwise.dilation[0],
        input_bias=pointwise.bias,
        activation="gelu",
    )
    if expanded.dtype != x.dtype:
        # Under autocast the sum keeps x's digits, as the plain model's does.
        return x + pointwise_conv1d(expanded, project_back.weight, project_back.bias)
    return pointwise_conv1d(expanded, project_back.weight, project_back.bias, residual=x)
