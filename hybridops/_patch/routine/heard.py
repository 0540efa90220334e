"""The calls of torch's and of containers across which no op waits, but which a routine can repeat.

listening.py tells when a tensor's values could decide the shape of a result.
"""

from types import MappingProxyType, MethodType
from typing import Any

from torch import nn

from hybridops._ops.common.modules import is_torchs
from hybridops._runtime.torch_private import PLAIN_TENSORS, is_observed

_HEARD = """
    cat concat stack roll flip movedim repeat expand_as unflatten narrow matmul bmm einsum softmax
    scaled_dot_product_attention dropout sin cos abs avg_pool2d pixel_shuffle zeros_like
    is_grad_enabled norm amax amin cumsum arange where reshape_as addcmul
"""
_NAMES = frozenset(_HEARD.split())
# A call that leaves a container of its module or of its caller changed gets no routine.
_OF_CONTAINERS: dict[type, set[str]] = {
    dict: {"get", "copy", "pop", "keys", "values", "items"},
    list: {"append", "copy", "pop"},
    MappingProxyType: {"keys"},
}
_HEARD_LAYERS = (
    *(nn.Flatten, nn.Softmax, nn.PReLU, nn.PixelShuffle, nn.PixelUnshuffle, nn.Embedding),
    *(getattr(nn, f"{name}{rank}d") for name in ("AvgPool", "ReflectionPad") for rank in (1, 2, 3)),
    *(nn.MaxPool1d, nn.MaxPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool3d),
)


def is_heard(callee: Any) -> bool:
    """Whether it is one of the functions or methods above."""
    function = callee.__func__ if type(callee) is MethodType else callee
    if not is_torchs(function):
        return False
    if (owner := type(getattr(callee, "__self__", None))) in _OF_CONTAINERS:
        return function.__name__ in _OF_CONTAINERS[owner]
    is_function = function is callee and str(function.__module__).startswith("torch")
    return (is_function or owner in PLAIN_TENSORS) and function.__name__ in _NAMES


def is_heard_layer(callee: Any) -> bool:
    return (
        type(callee) in _HEARD_LAYERS
        and is_torchs(type(callee).forward)
        and not is_observed(callee)
    )
