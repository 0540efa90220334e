"""Fused PyTorch operators, with a CUDA and a Triton backend behind one autotuning dispatcher."""

import sys as _sys

from hybridops import nn
from hybridops._compare.function import compare
from hybridops._dispatch import flops as _flops
from hybridops._dispatch.finishing import finish_tuning
from hybridops._ops import registry as _registry  # noqa: F401
from hybridops._ops.bernoulli.op import bernoulli_nll
from hybridops._ops.depthwise.op import depthwise_conv1d
from hybridops._ops.depthwise2d.function import depthwise_conv2d
from hybridops._ops.entropy.linear import linear_cross_entropy
from hybridops._ops.entropy.op import cross_entropy
from hybridops._ops.gemm.op import linear, pointwise_conv1d
from hybridops._ops.layer_norm.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from hybridops._ops.norm.batch_norm import batch_norm
from hybridops._ops.norm.group_norm import group_norm
from hybridops._ops.norm.instance_norm import instance_norm
from hybridops._ops.pointwise.gated import gated, glu
from hybridops._ops.pointwise.rotary import rope
from hybridops._ops.pool.functions import batch_norm_max_pool2d, batch_norm_pool_group_norm
from hybridops._ops.reparameterize.op import reparameterize
from hybridops._ops.scale_shift.function import scale_shift
from hybridops._ops.upsample.op import upsample_nearest
from hybridops._patch.model import patch, unpatch
from hybridops._patch.report import patch_report
from hybridops._runtime.override import use_backend

__version__ = "0.1.0"
__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_max_pool2d",
    "batch_norm_pool_group_norm",
    "bernoulli_nll",
    "compare",
    "cross_entropy",
    "depthwise_conv1d",
    "depthwise_conv2d",
    "finish_tuning",
    "gated",
    "glu",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "nn",
    "patch",
    "patch_report",
    "pointwise_conv1d",
    "reparameterize",
    "rms_norm",
    "rope",
    "scale_shift",
    "unpatch",
    "upsample_nearest",
    "use_backend",
]

_flops.enter_formulas()

# A pickle names a function by its module. That is now this one, wherever the code may move, and
# these are the modules that pickles of format 1 name.
for _name in set(__all__) - {"nn"}:
    globals()[_name].__module__ = __name__
for _name in (
    *("batch_norm", "batch_norm_pool", "bernoulli", "depthwise"),
    *("group_norm", "linear", "reparameterize", "settings"),
):
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[__name__]
