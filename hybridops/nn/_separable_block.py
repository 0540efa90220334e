"""What `nn.DepthwiseSeparableBlock1d` runs: two matrix products, and one kernel between them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Conv1d

from hybridops._base.tensors import check_input, in_layout, is_dense
from hybridops._dispatch import dispatcher
from hybridops._ops.common import strides
from hybridops._ops.common.modules import can_fuse, decline
from hybridops._ops.depthwise.op import depthwise_conv1d
from hybridops._ops.gemm.op import pointwise_conv1d


def _is_as_built(pointwise: Conv1d, depthwise: Conv1d, project_back: Conv1d) -> bool:
    """A layer may have been changed, or replaced by a Conv1d with other options."""
    for each in (pointwise, project_back):
        unpadded = each.padding in ((0,), "valid", "same")
        if not (unpadded and each.kernel_size == each.stride == (1,) and each.groups == 1):
            return False
    single = depthwise.groups == depthwise.in_channels == depthwise.out_channels
    return single and depthwise.stride == (1,) and depthwise.padding_mode == "zeros"


def forward(x: Tensor, pointwise: Conv1d, depthwise: Conv1d, project_back: Conv1d) -> Tensor:
    check_input(x)
    setting = dispatcher.kernel_setting(x)
    parts = {"pointwise": pointwise, "depthwise": depthwise, "project_back": project_back}
    fusible = can_fuse(setting, **{name: (part, Conv1d) for name, part in parts.items()})
    if fusible and not (fusible := _is_as_built(**parts)):
        decline(setting, "a layer has a stride, groups or padding that the block's own have not")
    if setting is None or not fusible:
        y = x + project_back(F.gelu(depthwise(pointwise(x))))
        return in_layout(y, not x.is_contiguous()) if x.dim() == 3 and is_dense(x) else y
    geometry: dict[str, Any] = {"padding": depthwise.padding, "dilation": depthwise.dilation}
    expanded = depthwise_conv1d(
        pointwise_conv1d(x, pointwise.weight),
        depthwise.weight,
        depthwise.bias,
        **geometry,
        input_bias=pointwise.bias,
        activation="gelu",
    )
    if expanded.dtype != x.dtype:
        # Under autocast the sum keeps x's digits, as the plain model's does.
        return x + pointwise_conv1d(expanded, project_back.weight, project_back.bias)
    y = pointwise_conv1d(expanded, project_back.weight, project_back.bias, residual=x)
    return strides.in_order_of(x, y)
