"""Fused PyTorch operators, with a CUDA and a Triton backend behind one autotuning dispatcher."""

from hybridops import _flops, nn
from hybridops._batch_norm import batch_norm
from hybridops._batch_norm_pool import batch_norm_max_pool2d, batch_norm_pool_group_norm
from hybridops._bernoulli import bernoulli_nll
from hybridops._depthwise import depthwise_conv1d
from hybridops._group_norm import group_norm
from hybridops._linear import linear, pointwise_conv1d
from hybridops._patch.model import patch, unpatch
from hybridops._patch.report import patch_report
from hybridops._reparameterize import reparameterize
from hybridops._settings import use_backend

_flops.enter_formulas()

__version__ = "0.1.0"
__all__ = [
    "batch_norm",
    "batch_norm_max_pool2d",
    "batch_norm_pool_group_norm",
    "bernoulli_nll",
    "depthwise_conv1d",
    "group_norm",
    "linear",
    "nn",
    "patch",
    "patch_report",
    "pointwise_conv1d",
    "reparameterize",
    "unpatch",
    "use_backend",
]
