"""BatchNorm and GroupNorm as PyTorch composes them, and random arguments for both."""

from functools import partial

import torch
import torch.nn.functional as F

import hybridops
from parity import clear_of_kinks, compare, sample, vector

STOCK_ACTIVATIONS = {
    None: torch.nn.Identity(),
    "relu": torch.nn.ReLU(),
    "relu6": torch.nn.ReLU6(),
    "leaky_relu": torch.nn.LeakyReLU(0.01),
    "silu": torch.nn.SiLU(),
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "tanh": torch.nn.Tanh(),
    "sigmoid": torch.nn.Sigmoid(),
    "hardswish": torch.nn.Hardswish(),
    "mish": torch.nn.Mish(),
    "hardsigmoid": torch.nn.Hardsigmoid(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "leaky_relu(0.2)": torch.nn.LeakyReLU(0.2),
    "leaky_relu(-0.5)": torch.nn.LeakyReLU(-0.5),
}


def stock_norm(x, residual=None, activation=None, **arguments):
    input_bias, scale, shift = (arguments.pop(n, None) for n in ("input_bias", "scale", "shift"))
    x = x if input_bias is None else (x + input_bias).to(x.dtype)
    weight, bias = arguments.pop("weight", None), arguments.pop("bias", None)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # torch's backward fails on a bias alone
    if x.data_ptr() % 16:
        x = x.clone()  # cuDNN faults on a misaligned input
    if "num_groups" in arguments:
        wide = x if weight is None else x.to(weight.dtype)
        y = F.group_norm(wide.contiguous(), weight=weight, bias=bias, **arguments).to(x.dtype)
    elif "use_input_stats" in arguments:
        y = F.instance_norm(x, weight=weight, bias=bias, **arguments)
    else:
        y = F.batch_norm(x, weight=weight, bias=bias, **arguments)
    y = y if scale is None else (y * scale).to(x.dtype)
    y = y if shift is None else (y + shift).to(x.dtype)
    return STOCK_ACTIVATIONS[activation](y if residual is None else y + residual)


def our_norm(**arguments):
    if "use_input_stats" in arguments:
        return hybridops.instance_norm(**arguments)
    op = hybridops.group_norm if "num_groups" in arguments else hybridops.batch_norm
    return op(**arguments)


def arguments_for(x, mode="train", parameters="float32", residual=False, activation=None):
    """`mode` is "train", "eval", "untracked", or GroupNorm's number of groups."""
    channels = x.shape[1]
    dtype = x.dtype if parameters == "same" else torch.float32
    arguments = {"x": x, "activation": activation}
    if parameters not in ("none", "bias"):
        arguments["weight"] = 2 * vector(channels, dtype)
    if parameters not in ("none", "weight"):
        arguments["bias"] = vector(channels, dtype)
    if residual:
        arguments["residual"] = torch.randn_like(x)
    if isinstance(mode, int):
        return arguments | {"num_groups": mode}
    tracked = mode != "untracked"
    return arguments | {
        "running_mean": vector(channels, dtype) if tracked else None,
        "running_var": vector(channels, dtype, positive=True) if tracked else None,
        "training": mode != "eval",
    }


def widened(arguments):
    return {
        name: value.detach().double().clone() if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


def gradient_for(arguments):
    before = stock_norm(**widened(arguments) | {"activation": None})
    x = arguments["x"]
    gradient = clear_of_kinks(torch.randn_like(x), before, arguments["activation"])
    return torch.empty_like(x).copy_(gradient)


def check_norm(arguments, gradient=None, op=our_norm, fixed=()):
    """The `fixed` arguments get no gradient."""
    gradient = gradient_for(arguments) if gradient is None else gradient
    held = {name: arguments[name] for name in fixed}
    others = {name: each for name, each in arguments.items() if name not in fixed}
    return compare(partial(op, **held), partial(stock_norm, **held), others, gradient)


def check_case(shape, dtype=torch.float32, layout="contiguous", **options):
    x = sample(shape, dtype, layout)
    results = check_norm(arguments_for(x, **options))
    assert results["y"].stride() == x.stride()
    assert results["gradient of x"].stride() == x.stride()
    return results
