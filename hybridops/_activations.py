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

# These dip below zero before they rise.
NOT_MONOTONIC = ("silu", "gelu", "gelu_tanh", "hardswish")


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(
            f"activation is {activation!r}; the valid values are None, {', '.join(ACTIVATIONS)}"
        )


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    return x if activation is None else ACTIVATIONS[activation](x)
