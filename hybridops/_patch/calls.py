"""How a call of one of torch's norms or convolutions becomes a call of our op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybridops import _batch_norm, _dispatch, _ranks, _sync_norm
from hybridops._batch_norm_pool import norm_and_pool
from hybridops._depthwise import depthwise_conv1d
from hybridops._group_norm import group_norm
from hybridops._patch.rules import bind, is_plain

_NOT_PLAIN = "its input is not a plain tensor"
# Wider windows get kernels that are built to be right, not fast.
_MAX_WIDTH = 64


class Call:
    """How to run an op: `function(x, *arguments, **what_it_absorbed)`."""

    def __init__(self, op: str, function: Callable[..., Tensor], *arguments: Any) -> None:
        self.op, self.function, self.arguments = op, function, arguments


def _batch_norm_or_pool(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    if "pooling" in options:
        return norm_and_pool(x, *arguments, activation=options.pop("activation", None), **options)
    return _batch_norm.batch_norm(x, *arguments, **options)


def _step(x: Tensor, norm: nn.Module, **options: Any) -> Tensor:
    return _batch_norm.step(norm, _batch_norm_or_pool, x, **options)


def _step_together(x: Tensor, norm: nn.Module, **options: Any) -> Tensor:
    return _sync_norm.step(norm, x, **options)


def _convolve(x: Tensor, conv: Any, **options: Any) -> Tensor:
    padding = conv.padding if isinstance(conv.padding, str) else conv.padding[0]
    geometry = {"padding": padding, "dilation": conv.dilation[0]}
    return depthwise_conv1d(x, conv.weight, conv.bias, **geometry, **options)


def _obstacle(x: Any, parameters: Sequence[Any]) -> str | None:
    if _dispatch.kernel_setting(x) is None:
        return _dispatch.NO_KERNEL
    for each in parameters:
        if each is not None and not (is_plain(each) and each.dtype in (x.dtype, torch.float32)):
            return "a parameter is not a plain tensor of float32 or of the input's dtype"
    return None


def call_of_module(kind: str, module: Any, x: Any) -> Call | str:
    """Or why PyTorch must run it."""
    if not is_plain(x):
        return _NOT_PLAIN
    if kind == "conv1d":
        single = module.out_channels == module.in_channels and module.stride[0] == 1
        if not single or module.padding_mode != "zeros" or module.kernel_size[0] > _MAX_WIDTH:
            return "it has a stride, a multiplier, padding that is not zeros, or over 64 taps"
        return _obstacle(x, [module.weight]) or Call("depthwise_conv1d", _convolve, module)
    if kind == "group_norm":
        weight, bias = module.weight, module.bias
        arguments = module.num_groups, weight, bias, module.eps
        return _obstacle(x, [weight, bias]) or Call(kind, group_norm, *arguments)
    # All ranks must send the same messages, whatever each has kernels for.
    together = kind == "sync_batch_norm" and _ranks.has_company(module)
    if not together and (obstacle := _obstacle(x, [module.weight])):
        return obstacle
    module._check_input_dim(x)
    return Call(kind, _step_together, module) if together else Call("batch_norm", _step, module)


_SIGNATURES: dict[str, dict[str, Any]] = {
    "batch_norm": dict.fromkeys(["running_mean", "running_var", "weight", "bias"])
    | {"training": False, "momentum": 0.1, "eps": 1e-5},
    "group_norm": {"num_groups": None, "weight": None, "bias": None, "eps": 1e-5},
}


def call_of_function(kind: str, x: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | str:
    """Or why PyTorch must run it."""
    if not is_plain(x):
        return _NOT_PLAIN
    defaults = _SIGNATURES[kind]
    if (given := bind(list(defaults), args, kwargs)) is None:
        return "its arguments are not understood"
    arguments = [given.get(name, default) for name, default in defaults.items()]
    *numbers, eps = arguments[4:] if kind == "batch_norm" else (arguments[0], arguments[3])
    tensors = arguments[:4] if kind == "batch_norm" else arguments[1:3]
    if obstacle := _obstacle(x, tensors):
        return obstacle
    if any(isinstance(each, Tensor) for each in (*numbers, eps)):
        return "it is given a tensor in the place of a number"
    if any(each is not None and each.dim() != 1 for each in tensors):
        return "a parameter has more than one dimension"
    return Call(kind, _batch_norm_or_pool if kind == "batch_norm" else group_norm, *arguments)
