"""Which modules and functions `patch` understands.

A module counts by its class's `forward`, so a subclass that keeps that is understood too.
"""

from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as hooks

from hybridops._activations import LEAKY_SLOPE

# These wait for what follows them.
OPS = ("batch_norm", "sync_batch_norm", "group_norm", "depthwise_conv1d")

# What an op can absorb, with the parameters after the input. Modules have these as attributes.
STEPS: dict[str, tuple[str, ...]] = {
    "relu": (),
    "relu6": (),
    "hardtanh": ("min_val", "max_val"),
    "leaky_relu": ("negative_slope",),
    "silu": (),
    "gelu": ("approximate",),
    "tanh": (),
    "sigmoid": (),
    "hardswish": (),
    "max_pool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
}

_MODULES = {
    "batch_norm": ("BatchNorm2d",),  # all ranks share one forward
    "sync_batch_norm": ("SyncBatchNorm",),
    "group_norm": ("GroupNorm",),
    "conv1d": ("Conv1d",),
    "sequential": ("Sequential",),
    "identity": ("Identity",),
    "dropout": ("Dropout", "Dropout2d"),
    # These change no tensor, so an op can go on waiting while one runs on something else.
    "harmless": ("Conv2d", "Conv3d", "Linear", "AvgPool1d", "AvgPool2d", "AvgPool3d", "Upsample"),
    "relu": ("ReLU",),
    "hardtanh": ("Hardtanh",),
    "leaky_relu": ("LeakyReLU",),
    "silu": ("SiLU",),
    "gelu": ("GELU",),
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "hardswish": ("Hardswish",),
    "max_pool2d": ("MaxPool2d",),
}
# The forwards of patched classes join these. One that the frame may enter is "derived".
FORWARDS: dict[object, str] = {
    getattr(nn, name).forward: kind for kind, names in _MODULES.items() for name in names
}
_FUNCTIONS: dict[object, str] = {
    getattr(space, name + suffix): name
    for name in STEPS
    for space in (F, torch)
    for suffix in ("", "_")
    if hasattr(space, name + suffix)
} | {F.batch_norm: "batch_norm", F.group_norm: "group_norm", torch.add: "add"}
_FUNCTION_PAIRS = tuple(_FUNCTIONS.items())
FUNCTION_NAMES = {name + suffix for name in _FUNCTIONS.values() for suffix in ("", "_")}
METHODS = {name + suffix for name in ("relu", "tanh", "sigmoid", "add") for suffix in ("", "_")}

_PLAIN_TENSORS = Tensor, nn.Parameter, FakeTensor, FunctionalTensor


def kind_of_class(kind: type[nn.Module]) -> str:
    ordinary = kind._call_impl is nn.Module._call_impl
    if issubclass(kind, nn.modules.conv._ConvNd):
        stock = (each._conv_forward for each in (nn.Conv1d, nn.Conv2d, nn.Conv3d))
        ordinary = ordinary and kind._conv_forward in stock
    return FORWARDS.get(kind.forward, "") if ordinary else ""


def kind_of_forward(function: object) -> str:
    return FORWARDS.get(function, "") if type(function) is FunctionType else ""


def kind_of_function(callee: object) -> str:
    """Dynamo cannot make a constant of every callable, nor tell every name, but knows identity."""
    if not torch.compiler.is_compiling():
        hashable = type(callee) in (FunctionType, BuiltinFunctionType)
        return _FUNCTIONS.get(callee, "") if hashable else ""
    return next((kind for function, kind in _FUNCTION_PAIRS if callee is function), "")


# What torch.compiler.assume_constant_result sets; calling that would import all of Dynamo.
for _each in (kind_of_class, kind_of_forward):
    _each._dynamo_marked_constant = True  # type: ignore[union-attr]


def is_observed(module: nn.Module) -> bool:
    """Whether calling it does more than to call its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def is_plain(tensor: object) -> bool:
    return type(tensor) in _PLAIN_TENSORS


def is_depthwise(conv: Any) -> bool:
    return bool(1 < conv.groups == conv.in_channels)


def activation_of(kind: str, options: dict[str, Any]) -> str | None:
    """Our name for an activation with these options, if the kernels have it."""
    if kind == "leaky_relu":
        slope = options.get("negative_slope", LEAKY_SLOPE)
        return kind if isinstance(slope, float) and slope == LEAKY_SLOPE else None
    if kind == "gelu":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(options.get("approximate", "none"))
    if kind == "hardtanh":
        return "relu6" if options.get("min_val") == 0 and options.get("max_val") == 6 else None
    return kind


def pooling_of(options: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    if options.get("ceil_mode") or options.get("return_indices") or "kernel_size" not in options:
        return None
    if options.get("dilation", 1) not in (1, (1, 1), [1, 1]):
        return None
    return options["kernel_size"], options.get("stride"), options.get("padding", 0)


def bind(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments by name, or None if they do not fit the names."""
    options = {names[i]: args[i] for i in range(min(len(args), len(names)))}
    options.update(kwargs)
    fits = len(options) == len(args) + len(kwargs) and all(name in names for name in kwargs)
    return options if fits else None
