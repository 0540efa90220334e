"""Which modules and functions `patch` understands.

A module counts by its class's `forward`, so a subclass that keeps that is understood too.
"""

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hybridops._ops.common.modules import is_torchs, stock_forward
from hybridops._ops.pool.functions import MAX_WINDOW_SIDE
from hybridops._patch import purity
from hybridops._runtime.torch_private import constant, convolution_of, is_called_as_usual

LEAKY_SLOPE = 0.01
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

# For each kind, its classes, each with the function of F that its forward calls, if any.
_MODULES: dict[str, dict[str, str]] = {
    "batch_norm": {"BatchNorm2d": "batch_norm"},  # all ranks share one forward
    "sync_batch_norm": {"SyncBatchNorm": "batch_norm"},
    "group_norm": {"GroupNorm": "group_norm"},
    "conv1d": {"Conv1d": "conv1d"},
    "sequential": {"Sequential": ""},
    "identity": {"Identity": ""},
    "dropout": {"Dropout": "dropout", "Dropout2d": "dropout2d"},
    # These change no tensor, so an op can go on waiting while one runs on something else.
    "harmless": {"Linear": "linear", "Upsample": "interpolate"}
    | {f"Conv{n}d": f"conv{n}d" for n in (2, 3)}
    | {f"AvgPool{n}d": f"avg_pool{n}d" for n in (1, 2, 3)},
    "relu": {"ReLU": "relu"},
    "hardtanh": {"Hardtanh": "hardtanh"},
    "leaky_relu": {"LeakyReLU": "leaky_relu"},
    "silu": {"SiLU": "silu"},
    "gelu": {"GELU": "gelu"},
    "tanh": {"Tanh": ""},
    "sigmoid": {"Sigmoid": ""},
    "hardswish": {"Hardswish": "hardswish"},
    "max_pool2d": {"MaxPool2d": "max_pool2d"},
}


class _Stock(NamedTuple):
    """One of torch's forwards: its kind, its class, and what it calls in F and in that class."""

    kind: str
    owner: type[nn.Module]
    name: str
    function: object
    helper: object


class StandIn(NamedTuple):
    """A method of a patched class. It `is_current` until the original is replaced or changed."""

    original: FunctionType
    is_rewritten: bool
    is_current: Callable[[], bool]


_FORWARDS: dict[object, _Stock] = {
    owner.forward: _Stock(kind, owner, name, getattr(F, name, None), convolution_of(owner))
    for kind, classes in _MODULES.items()
    for owner, name in ((getattr(nn, each), name) for each, name in classes.items())
    if stock_forward(owner) and (not name or is_torchs(getattr(F, name)))
}
_FORWARD_FUNCTIONS = tuple(_FORWARDS)
STAND_INS: dict[object, StandIn] = {}
_FUNCTIONS: dict[object, str] = {
    function: name
    for name in (*STEPS, "batch_norm", "group_norm", "add")
    for space in ((F,) if name.endswith("norm") else (F, torch))
    for function in (getattr(space, name, None), getattr(space, f"{name}_", None))
    if is_torchs(function)
}
_FUNCTION_PAIRS = tuple(_FUNCTIONS.items())
FUNCTION_NAMES = {name + suffix for name in _FUNCTIONS.values() for suffix in ("", "_")}
METHODS = {name + suffix for name in ("relu", "tanh", "sigmoid", "add") for suffix in ("", "_")}
# What a frame reads of a module of this kind, if it runs while an op waits.
_READ = STEPS | {"dropout": ("p", "training")}


def kind_of_forward(function: object) -> str:
    stock = _FORWARDS.get(function) if type(function) is FunctionType else None
    return stock.kind if stock else ""


@constant
def kind_in(cls: Any, forward: object) -> str:
    """The kind of one of torch's forwards, unless the class or another library has changed it."""
    if (stock := _FORWARDS.get(forward)) is None:
        return ""
    kind, owner, name, function, helper = stock
    if name and getattr(F, name) is not function:
        return ""
    if helper is not None and convolution_of(cls) is not helper:
        return ""
    if cls is owner:
        return kind
    if kind == "sequential" and not purity.is_transparent(cls):
        return ""
    return "" if any(purity.is_computed(cls, each) for each in _READ.get(kind, ())) else kind


@constant
def kind_of_class(cls: type[nn.Module]) -> str:
    """A patched class whose forward a frame may enter is "derived"."""
    forward: object = cls.forward
    if not is_called_as_usual(cls) or type(forward) is not FunctionType:
        return ""
    if (stand_in := STAND_INS.get(forward)) is None:
        return kind_in(cls, forward)
    if not stand_in.is_current():
        return ""
    return "derived" if stand_in.is_rewritten else kind_in(cls, stand_in.original)


def kind_of_method(method: Any) -> str:
    """Dynamo cannot make a constant of every callable, nor tell every name, but knows identity."""
    function = method.__func__
    if torch.compiler.is_compiling():
        function = next((each for each in _FORWARD_FUNCTIONS if function is each), None)
    return kind_in(type(method.__self__), function) if type(function) is FunctionType else ""


def kind_of_function(callee: object) -> str:
    if not torch.compiler.is_compiling():
        hashable = type(callee) in (FunctionType, BuiltinFunctionType)
        return _FUNCTIONS.get(callee, "") if hashable else ""
    return next((kind for function, kind in _FUNCTION_PAIRS if callee is function), "")


def weights_of(module: nn.Module) -> object:
    """What a harmless module reads; or, if reading that may run code, the module itself."""
    if not (
        purity.is_plain_attribute(module, "weight") and purity.is_plain_attribute(module, "bias")
    ):
        return module
    return getattr(module, "weight", None), getattr(module, "bias", None)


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
    sizes = options["kernel_size"], options.get("stride"), options.get("padding", 0)
    numbers = (n for each in sizes for n in (each if isinstance(each, tuple | list) else [each]))
    usual = all(n is None or (isinstance(n, int) and n <= MAX_WINDOW_SIDE) for n in numbers)
    return sizes if usual else None


def bind(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments by name, or None if they do not fit the names."""
    options = {names[i]: args[i] for i in range(min(len(args), len(names)))}
    options.update(kwargs)
    fits = len(options) == len(args) + len(kwargs) and all(name in names for name in kwargs)
    return options if fits else None
