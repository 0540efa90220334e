"""Torch's calls across which no op waits, but which a routine can repeat.

No tensor's values decide the shapes of their results.
"""

from typing import Any

from torch import nn

from hybridops._ops.common.modules import is_torchs
from hybridops._runtime.torch_private import PLAIN_TENSORS, is_observed

_HEARD = """
    cat concat stack roll flip movedim repeat expand_as unflatten narrow matmul bmm einsum softmax
    scaled_dot_product_attention dropout sin cos abs avg_pool2d pixel_shuffle zeros_like get
    is_grad_enabled norm amax amin cumsum
"""
HEARD = frozenset(_HEARD.split())
_HEARD_LAYERS = (
    *(nn.Flatten, nn.Softmax, nn.PReLU, nn.PixelShuffle, nn.PixelUnshuffle),
    *(getattr(nn, f"{name}{rank}d") for name in ("AvgPool", "ReflectionPad") for rank in (1, 2, 3)),
    *(nn.MaxPool1d, nn.MaxPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool3d),
)


def is_heard(function: Any) -> bool:
    """Whether it is one of torch's that HEARD names, or the `get` of a dict."""
    if not is_torchs(function):
        return False
    owner, name = getattr(function, "__self__", None), function.__name__
    if type(owner) is dict:
        return bool(name == "get")
    is_own = type(owner) in PLAIN_TENSORS or str(function.__module__).startswith("torch")
    return is_own and name in HEARD - {"get"}


def is_heard_layer(callee: Any) -> bool:
    return (
        type(callee) in _HEARD_LAYERS
        and is_torchs(type(callee).forward)
        and not is_observed(callee)
    )
