"""The table of elementwise functions, by ATen's names and with its arguments.

A row is either a primitive, with its text for CUDA and for Triton, or a formula in other rows. To
add a function, add a row: the graph then fuses that op, and tests/graph/test_functions.py runs
PyTorch's own samples of it. The helpers that the texts call are in cuda/pointwise/functions.cuh and
triton_kernels/pointwise/functions.py.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from hybridops._ops.pointwise.values import NotExpressible, Primitive, Row, Value


class _Rows:
    """`f.exp(x)` applies that row."""

    def __getattr__(self, function: str) -> Callable[..., Value]:
        def apply(*arguments: Any, **options: Any) -> Value:
            builder = next(each.builder for each in arguments if isinstance(each, Value))
            return builder.apply(function, *arguments, **options)

        return apply


f = _Rows()


def _infix(operator: str, compares: bool = False) -> Primitive:
    text = f"{{0}} {operator} {{1}}"
    return Primitive(text, text, integers=True, gives=torch.bool if compares else None)


def _library(name: str, count: int = 1, rough: tuple[str, str] | None = None) -> Primitive:
    """One that both backends take from NVIDIA's library of mathematics."""
    arguments = ", ".join(f"{{{i}}}" for i in range(count))
    return Primitive(f"{name}f({arguments})", f"library.{name}({arguments})", rough)


def _helper(name: str, count: int = 1, **traits: Any) -> Primitive:
    """One that each backend has among its helpers."""
    text = f"{name}({', '.join(f'{{{i}}}' for i in range(count))})"
    return Primitive(text, text, **traits)


def _both(text: str) -> tuple[str, str]:
    return text, text


def _like(x: Value, number: Any) -> Value:
    return x.builder.number(number, x.dtype)


def _scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) in (int, float, bool) and factor == 1 else x * factor


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else f.maximum(x, low)
    return x if high is None else f.minimum(x, high)


def _wraps(rest: Value, divisor: Any) -> Value:
    """Whether Python's remainder is another than C's."""
    return f.ne(rest, 0) & ((rest < 0) ^ (_like(rest, divisor) < 0))


def _floor_divide(a: Any, b: Any) -> Value:
    rest = f.fmod(a, b)
    if not rest.dtype.is_floating_point:
        return f.whole_quotient(a, b) - _wraps(rest, b).to(rest.dtype)
    a, b = _like(rest, a), _like(rest, b)
    quotient = f.round((a - rest) / b - _wraps(rest, b).to(rest.dtype))
    return f.where(f.eq(b, 0), a / b, f.where(f.eq(quotient, 0), f.copysign(0, a / b), quotient))


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode and not (a if isinstance(a, Value) else b).dtype.is_floating_point:
        return f.whole_quotient(a, b)
    return f.trunc(a / b) if rounding_mode else f.true_divide(a, b)


def _pow(base: Any, exponent: Any) -> Any:
    """PyTorch has the same short cuts, and they decide what a zero or an infinity gives."""
    if isinstance(base, Value) and type(exponent) in (int, float):
        if exponent in (0, 1, 2, 3):
            return math.prod([base] * int(exponent - 1), start=base) if exponent else _like(base, 1)
        if exponent in (0.5, -0.5):
            return f.sqrt(base) if exponent > 0 else f.rsqrt(base)
        if exponent in (-1, -2):
            return 1 / _pow(base, -exponent)
    return f.float_power(base, exponent)


def _round(x: Value, decimals: int = 0) -> Value:
    if decimals:
        raise NotExpressible
    return f.nearest(x) if x.dtype.is_floating_point else x


def _lerp(start: Value, end: Value, weight: Any) -> Value:
    weight, step = _like(start, weight), end - start
    return f.where(f.abs(weight) < 0.5, start + weight * step, end - step * (1 - weight))


_GELU_LINEAR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return f.special_ndtr(x)
    return f.sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x)))


def _gelu_backward(g: Value, x: Value, approximate: str = "none") -> Any:
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        return g * (gate + x * f.exp(x * x * -0.5) * (2 * math.pi) ** -0.5)
    return g * (gate + x * gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * (x * x)))


def _elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return _scaled(f.where(x > 0, x, _scaled(f.expm1(_scaled(x, input_scale)), alpha)), scale)


def _elu_backward(g: Value, alpha: Any, scale: Any, rate: Any, is_result: bool, x: Value) -> Value:
    below = x + alpha * scale if is_result else f.exp(x * rate) * (alpha * scale)
    return g * f.where(x <= 0, below * rate, scale)


def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return f.where(x * beta > threshold, x, f.log1p(f.exp(x * beta)) / beta)


def _mish_backward(g: Value, x: Value) -> Value:
    gate = f.tanh(f.log1p(f.exp(x)))
    return g * (gate + x * f.sigmoid(x) * (1 - gate * gate))


def e4m3_bits(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def e5m2_bits(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-57344, 57344).to(torch.float8_e5m2).view(torch.uint8)


TO_FLOAT8 = {torch.float8_e4m3fn: e4m3_bits, torch.float8_e5m2: e5m2_bits}

# The first names are not ATen's. These are the ops that their references call.
REFERENCES: dict[str, Callable[..., torch.Tensor]] = {
    "plus": torch.add,
    "minus": torch.sub,
    "whole_quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "nearest": torch.round,
    "float_power": torch.pow,
    **{each.__name__: each for each in TO_FLOAT8.values()},
}

FUNCTIONS: dict[str, Row] = {
    "plus": _infix("+"),
    "minus": _infix("-"),
    "whole_quotient": Primitive("{0} / {1}", "{0} // {1}", integers=True),
    "nearest": _library("rint"),
    "float_power": _library("pow", 2),
    **{each.__name__: _helper(each.__name__, gives=torch.uint8) for each in TO_FLOAT8.values()},
    # Arithmetic
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": Primitive("product({0}, {1})", "{0} * {1}", _both("{0} * {1}"), integers=True),
    "true_divide": Primitive("{0} / {1}", "quotient({0}, {1})", _both("rough_quotient({0}, {1})")),
    "div": _div,
    "floor_divide": _floor_divide,
    "fmod": _helper("leftover", 2, integers=True),
    "remainder": lambda a, b: f.where(_wraps(rest := f.fmod(a, b), b), rest + b, rest),
    "neg": Primitive("-{0}", "negative({0})", integers=True),
    "abs": Primitive("magnitude({0})", "tl.abs({0})", integers=True),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.dtype != torch.bool else x,
    "sgn": lambda x: f.sign(x),
    "copysign": _library("copysign", 2),
    "reciprocal": lambda x: 1 / x,
    "pow": _pow,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "lerp": _lerp,
    "floor": _library("floor"),
    "ceil": _library("ceil"),
    "trunc": _library("trunc"),
    "round": _round,
    "frac": lambda x: x - f.trunc(x),
    # Choices
    "where": Primitive("{0} ? {1} : {2}", "tl.where({0}, {1}, {2})", integers=True),
    "masked_fill": lambda x, mask, value: f.where(mask, value, x),
    "maximum": _helper("larger", 2, integers=True),
    "minimum": _helper("smaller", 2, integers=True),
    "fmax": lambda a, b: f.where(f.isnan(a), b, f.where(b > a, b, a)),
    "fmin": lambda a, b: f.where(f.isnan(a), b, f.where(b < a, b, a)),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: f.minimum(x, high),
    # Comparisons and bits
    "eq": _infix("==", compares=True),
    "ne": _helper("differs", 2, integers=True, gives=torch.bool),
    "lt": _infix("<", compares=True),
    "le": _infix("<=", compares=True),
    "gt": _infix(">", compares=True),
    "ge": _infix(">=", compares=True),
    "isnan": lambda x: f.ne(x, x),
    "isinf": lambda x: f.eq(f.abs(x), math.inf),
    "logical_and": lambda a, b: a.to(torch.bool) & b.to(torch.bool),
    "logical_or": lambda a, b: a.to(torch.bool) | b.to(torch.bool),
    "logical_xor": lambda a, b: a.to(torch.bool) ^ b.to(torch.bool),
    "logical_not": lambda x: f.eq(x, 0),
    "bitwise_and": _infix("&"),
    "bitwise_or": _infix("|"),
    "bitwise_xor": _infix("^"),
    "bitwise_not": lambda x: x ^ {torch.bool: 1, torch.uint8: 255}.get(x.dtype, -1),
    # Powers and logarithms
    "sqrt": Primitive("sqrtf({0})", "tl.sqrt_rn({0})"),
    "rsqrt": Primitive("rsqrtf({0})", "tl.rsqrt({0})"),
    "exp": _library("exp", rough=("__expf({0})", "tl.exp({0})")),
    "exp2": _library("exp2"),
    "expm1": _library("expm1"),
    "log": _library("log"),
    "log2": _library("log2"),
    "log10": _library("log10"),
    "log1p": _library("log1p"),
    "hypot": _library("hypot", 2),
    "erf": _library("erf"),
    "erfc": _library("erfc"),
    "special_ndtr": _helper("normal_share", rough=_both("normal_share_below({0})")),
    # Angles
    "sin": _library("sin", rough=("rough_sine(at.angle({0}))", "rough_sine({0})")),
    "cos": _library("cos", rough=("rough_cosine(at.angle({0}))", "rough_cosine({0})")),
    "tan": _library("tan"),
    "asin": _library("asin"),
    "acos": _library("acos"),
    "atan": _library("atan"),
    "atan2": _library("atan2", 2),
    "sinh": _library("sinh"),
    "cosh": _library("cosh"),
    "tanh": _library("tanh", rough=_both("rough_tanh({0})")),
    "asinh": _library("asinh"),
    "acosh": _library("acosh"),
    "atanh": _library("atanh"),
    # Activations
    "sigmoid": _helper("logistic", rough=_both("sigmoid({0})")),
    "relu": lambda x: f.maximum(x, 0),
    "threshold": lambda x, threshold, value: f.where(x <= threshold, value, x),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "leaky_relu": lambda x, slope=0.01: f.where(x > 0, x, x * slope),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * f.hardsigmoid(x),
    "silu": lambda x: x * f.sigmoid(x),
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate),
    "elu": _elu,
    "softplus": _softplus,
    "mish": lambda x: x * f.tanh(f.log1p(f.exp(x))),
    # Their gradients
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "threshold_backward": lambda g, x, threshold: f.where(x <= threshold, 0, g),
    "hardtanh_backward": lambda g, x, low, high: f.where((x <= low) | (x >= high), 0, g),
    "leaky_relu_backward": lambda g, x, slope, _: f.where(x > 0, g, g * slope),
    "hardsigmoid_backward": lambda g, x: f.where((x > -3) & (x < 3), g * (1 / 6), 0),
    "hardswish_backward": lambda g, x: f.where(
        x <= -3, 0, f.where(x < 3, g * (x * (1 / 3) + 0.5), g)
    ),
    "silu_backward": lambda g, x: g * (gate := f.sigmoid(x)) * (1 + x * (1 - gate)),
    "gelu_backward": _gelu_backward,
    "elu_backward": _elu_backward,
    "softplus_backward": lambda g, x, beta, threshold: f.where(
        x * beta > threshold, g, g * f.sigmoid(x * beta)
    ),
    "mish_backward": _mish_backward,
    "native_dropout_backward": lambda g, mask, scale: g * mask * scale,
}

# One rounding of an argument can change these by a whole step, so they get stock's very bits.
STEPS = frozenset(
    {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "sign", "sgn"}
    | {"floor", "ceil", "trunc", "round", "frac", "fmod", "remainder", "floor_divide"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not"}
)
