"""The activations by name, as PyTorch computes them.

A leaky ReLU with a slope of its own has that in its name, as in "leaky_relu(0.2)".
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# What an op's `activation` may be: a name, or one of torch's modules.
Activation = str | nn.Module | None

_LEAKY_SLOPE = 0.01
QUICK_GELU_FACTOR = 1.702

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "hardswish": F.hardswish,
    "mish": F.mish,
    "hardsigmoid": F.hardsigmoid,
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_FACTOR * x),
}

# Torch's modules: the function that each calls, and the attributes that it passes after the input.
MODULES: dict[type[nn.Module], tuple[str, tuple[str, ...]]] = {
    nn.ReLU: ("relu", ()),
    nn.ReLU6: ("hardtanh", ("min_val", "max_val")),
    nn.Hardtanh: ("hardtanh", ("min_val", "max_val")),
    nn.LeakyReLU: ("leaky_relu", ("negative_slope",)),
    nn.SiLU: ("silu", ()),
    nn.GELU: ("gelu", ("approximate",)),
    nn.Tanh: ("tanh", ()),
    nn.Sigmoid: ("sigmoid", ()),
    nn.Hardswish: ("hardswish", ()),
    nn.Mish: ("mish", ()),
    nn.Hardsigmoid: ("hardsigmoid", ()),
}

_SLOPED = "leaky_relu("
_WRITTEN_SLOPE = re.compile(r"leaky_relu\(-?\d+\.?\d*(e[-+]?\d+)?\)")
_CLOSED_SLOPES = {"relu": 0.0, "relu6": 0.0, "leaky_relu": _LEAKY_SLOPE}
_KINKS = {"relu6": (0, 6), "hardswish": (-3, 3), "hardsigmoid": (-3, 3)}
# These dip below zero before they rise.
_DIPPING = "silu", "gelu", "gelu_tanh", "hardswish", "mish", "quick_gelu"


def name_of_call(function: str, options: dict[str, Any]) -> str | None:
    """Our name for one of torch's functions with these options, if the kernels have it."""
    if function == "leaky_relu":
        slope = options.get("negative_slope", _LEAKY_SLOPE)
        if not (isinstance(slope, float | int) and abs(slope) < 1e30):
            return None
        if slope == _LEAKY_SLOPE:
            return function
        # This makes a compiler take the slope for a constant.
        return f"{_SLOPED}{math.ldexp(*math.frexp(slope))!r})"
    if function == "gelu":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(options.get("approximate", "none"))
    if function == "hardtanh":
        return "relu6" if options.get("min_val") == 0 and options.get("max_val") == 6 else None
    return function


def name_of(activation: object) -> str | None:
    """Checks an op's `activation`."""
    name = None
    if activation is None or (isinstance(activation, str) and activation in ACTIVATIONS):
        return activation
    if isinstance(activation, str) and _WRITTEN_SLOPE.fullmatch(activation):
        name = name_of_call("leaky_relu", {"negative_slope": leak(activation)})
    elif type(activation) in MODULES:
        function, attributes = MODULES[type(activation)]  # type: ignore[index]
        name = name_of_call(function, {each: getattr(activation, each) for each in attributes})
    if name is None:
        raise ValueError(
            f"activation is {activation!r}; the valid values are None, {', '.join(ACTIVATIONS)}, "
            "a slope as in leaky_relu(0.2), and torch's modules for these"
        )
    return name


def leak(activation: str | None) -> float | None:
    """The slope outside the open range, for the ReLUs."""
    if activation is not None and activation.startswith(_SLOPED):
        return float(activation[len(_SLOPED) : -1])
    return _CLOSED_SLOPES.get(activation or "")


def is_gate(activation: str | None) -> bool:
    """Whether one bit tells its slope, and that bit can be read off its output too."""
    return (slope := leak(activation)) is not None and slope >= 0


def is_monotonic(activation: str | None) -> bool:
    return activation not in _DIPPING and (leak(activation) or 0) >= 0


def kinks(activation: str | None) -> tuple[int, ...]:
    """Where the slope jumps."""
    return _KINKS.get(activation or "", () if leak(activation) is None else (0,))


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    if activation is None:
        return x
    if activation in ACTIVATIONS:
        return ACTIVATIONS[activation](x)
    return F.leaky_relu(x, leak(activation) or 0.0)


def is_open(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Whether the slope of one of the ReLUs is 1."""
    return (x > 0) & (x < 6) if activation == "relu6" else x > 0


def gate(opened: torch.Tensor, gradient: torch.Tensor, activation: str | None) -> torch.Tensor:
    return torch.where(opened, gradient, gradient * (leak(activation) or 0.0))


def backpropagate(x: torch.Tensor, gradient: torch.Tensor, activation: str | None) -> torch.Tensor:
    """The gradient at the activation's input x. It needs no autograd, and so runs anywhere."""
    aten = torch.ops.aten
    if activation is None:
        return gradient
    if leak(activation) is not None:
        return gate(is_open(x, activation), gradient, activation)
    if activation.startswith("gelu"):
        found: torch.Tensor = aten.gelu_backward(gradient, x, approximate=activation[5:] or "none")
    elif activation == "quick_gelu":
        found = aten.silu_backward(gradient, QUICK_GELU_FACTOR * x)
    else:
        saved = activate(x, activation) if activation in ("tanh", "sigmoid") else x
        found = getattr(aten, f"{activation}_backward")(gradient, saved)
    return found


def near_kinks(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Where one rounding of the activation's input could change its slope."""
    near = torch.zeros_like(x, dtype=torch.bool)
    for kink in kinks(activation):
        near |= (x > kink - 0.05) & (x < kink + 0.05)
    return near


def clear_of_kinks(cause: torch.Tensor, x: torch.Tensor, activation: str | None) -> None:
    """Moves the values that put x near a kink. x must change by at least a quarter as much."""
    cause.add_(near_kinks(x, activation), alpha=0.5)
