"""The activations by name, as PyTorch computes them."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

LEAKY_SLOPE = 0.01

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": functools.partial(F.leaky_relu, negative_slope=LEAKY_SLOPE),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "hardswish": F.hardswish,
}

# One bit tells the slope of these: 1, or else this.
CLOSED_SLOPES = {"relu": 0.0, "relu6": 0.0, "leaky_relu": LEAKY_SLOPE}

# Where the slope jumps.
KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}

# These dip below zero before they rise.
NOT_MONOTONIC = ("silu", "gelu", "gelu_tanh", "hardswish")


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(
            f"activation is {activation!r}; the valid values are None, {', '.join(ACTIVATIONS)}"
        )


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    return x if activation is None else ACTIVATIONS[activation](x)


def is_open(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Whether the slope is 1, for an activation of CLOSED_SLOPES."""
    return (x > 0) & (x < 6) if activation == "relu6" else x > 0


def backpropagate(x: torch.Tensor, gradient: torch.Tensor, activation: str | None) -> torch.Tensor:
    """The gradient at the activation's input x. It needs no autograd, and so runs anywhere."""
    aten = torch.ops.aten
    if activation is None:
        return gradient
    if activation in CLOSED_SLOPES:
        return torch.where(is_open(x, activation), gradient, gradient * CLOSED_SLOPES[activation])
    if activation.startswith("gelu"):
        found: torch.Tensor = aten.gelu_backward(gradient, x, approximate=activation[5:] or "none")
    else:
        saved = activate(x, activation) if activation in ("tanh", "sigmoid") else x
        found = getattr(aten, f"{activation}_backward")(gradient, saved)
    return found


def near_kinks(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Where one rounding of the activation's input could change its slope."""
    near = torch.zeros_like(x, dtype=torch.bool)
    for kink in KINKS.get(activation or "", ()):
        near |= (x > kink - 0.05) & (x < kink + 0.05)
    return near


def clear_of_kinks(cause: torch.Tensor, x: torch.Tensor, activation: str | None) -> None:
    """Moves the values that put x near a kink. x must change by at least a quarter as much."""
    cause.add_(near_kinks(x, activation), alpha=0.5)
