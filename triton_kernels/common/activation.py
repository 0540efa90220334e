"""Activations and their gradients.

Comparisons are written so that NaN goes the way it goes in PyTorch, which rules out tl.maximum.
"""

import triton
import triton.language as tl

QUICK_GELU_FACTOR = tl.constexpr(1.702)
# gelu_tanh(x) is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
GELU_LINEAR = tl.constexpr(1.59576912)
GELU_CUBIC = tl.constexpr(0.0713548163)


@triton.constexpr_function
def is_leaky(kind: str) -> bool:
    return kind.startswith("leaky_relu")


@triton.constexpr_function
def leak(kind: str) -> float:
    """A slope of its own follows the name, in brackets."""
    return float(kind.rstrip(")").partition("(")[2] or 0.01)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Squaring rsqrt costs two instructions, where Triton's division takes about eight."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.44269504))
    return root * root


@triton.jit
def sigmoid_and_slope(x: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """In this form the slope does not cancel where the sigmoid is near 1."""
    upper = sigmoid(tl.abs(x))
    lower = tl.exp2(tl.abs(x) * -1.44269504) * upper
    return tl.where(x < 0.0, lower, upper), lower * upper


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, so Taylor's series takes over."""
    square = x * x
    series = -0.33333333 + square * (0.13333333 + square * (-0.05396825 + square * 0.02186949))
    tail = 1.0 - 2.0 * sigmoid(-2.0 * tl.abs(x))
    return tl.where(square < 0.09, x + x * square * series, tl.where(x < 0.0, -tail, tail))


@triton.jit
def normal_share_below(x: tl.tensor) -> tl.tensor:
    """The normal distribution function, by the polynomial of cuda/common/activation.cuh."""
    a = tl.abs(x)
    upper = -3.17470491e-4 + a * (-1.05497456e-4 + a * (2.13336934e-5 + a * -1.25219935e-6))
    middle = -0.459172875 + a * (-5.26254848e-2 + a * (7.27696856e-3 + a * upper))
    tail = tl.exp2(-1.0 + a * (-1.15110826 + a * middle))
    return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def mish_gate_and_slope(x: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """tanh(softplus(x)) and its slope, from one exponential. From 20 on, they are 1 and 0."""
    rise = tl.exp2(tl.where(x > 20.0, 20.0, x) * 1.44269504)
    grown = rise * (rise + 2.0)
    share = 1.0 / (grown + 2.0)
    return grown * share, tl.where(x > 20.0, 0.0, 4.0 * rise * share * (rise + 1.0) * share)


@triton.jit
def activate(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif kind == "relu6":
        x = tl.where(x < 0.0, 0.0, tl.where(x > 6.0, 6.0, x))
    elif is_leaky(kind):
        x = tl.where(x > 0.0, x, x * leak(kind))
    elif kind == "silu":
        x = x * sigmoid(x)
    elif kind == "gelu":
        x = x * normal_share_below(x)
    elif kind == "gelu_tanh":
        x = x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    elif kind == "tanh":
        x = tanh(x)
    elif kind == "sigmoid":
        x = sigmoid(x)
    elif kind == "hardswish":
        x = x * tl.minimum(tl.maximum(x + 3.0, 0.0), 6.0) * (1.0 / 6.0)
    elif kind == "mish":
        x = x * mish_gate_and_slope(x)[0]
    elif kind == "hardsigmoid":
        x = tl.where(x < -3.0, 0.0, tl.where(x > 3.0, 1.0, (x + 3.0) * (1.0 / 6.0)))
    elif kind == "quick_gelu":
        x = x * sigmoid(x * QUICK_GELU_FACTOR)
    return x


@triton.jit
def is_open(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Whether the ReLU family's slope is 1. The activation's input and output agree on it."""
    if is_leaky(kind):
        result = x > 0.0
    elif kind == "relu6":
        result = ~((x <= 0.0) | (x >= 6.0))
    else:
        result = ~(x <= 0.0)
    return result


@triton.jit
def gate(opened: tl.tensor, gradient: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    return tl.where(opened, gradient, gradient * leak(kind) if is_leaky(kind) else 0.0)


@triton.jit
def backpropagate(x: tl.tensor, gradient: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """The gradient at the activation's input `x`, from the gradient at its output."""
    if kind == "quick_gelu":
        x *= QUICK_GELU_FACTOR
    if kind == "silu" or kind == "quick_gelu":
        s = sigmoid(x)
        gradient *= s * (1.0 + x * (1.0 - s))
    elif kind == "gelu":
        density = 0.39894228 * tl.exp2(-0.72134752 * x * x)
        gradient *= normal_share_below(x) + x * density
    elif kind == "gelu_tanh":
        s, slope = sigmoid_and_slope(x * (GELU_LINEAR + GELU_CUBIC * x * x))
        gradient *= s + x * slope * (GELU_LINEAR + 3.0 * GELU_CUBIC * x * x)
    elif kind == "tanh":
        gradient *= 4.0 * sigmoid_and_slope(2.0 * x)[1]
    elif kind == "sigmoid":
        gradient *= sigmoid_and_slope(x)[1]
    elif kind == "hardswish":
        ramp = gradient * (x * (1.0 / 3.0) + 0.5)
        gradient = tl.where(x <= -3.0, 0.0, tl.where(x < 3.0, ramp, gradient))
    elif kind == "mish":
        s, slope = mish_gate_and_slope(x)
        gradient *= s + x * slope
    elif kind == "hardsigmoid":
        gradient = tl.where((x > -3.0) & (x < 3.0), gradient * (1.0 / 6.0), 0.0)
    elif kind != "none":
        gradient = gate(is_open(x, kind), gradient, kind)
    return gradient
