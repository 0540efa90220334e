"""How a call of one of torch's norms or convolutions becomes a call of our op.

The kernels get only calls that torch is known to accept. Torch runs any other, and so decides
whether it is an error. A module's attributes are read once, since reading one may run code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._dispatch import dispatcher
from hybridops._ops.common import strides
from hybridops._ops.depthwise.op import depthwise_conv1d
from hybridops._ops.norm.batch_norm import State, batch_norm
from hybridops._ops.norm.group_norm import group_norm
from hybridops._ops.pool.functions import norm_and_pool
from hybridops._ops.sync_norm import ranks
from hybridops._ops.sync_norm.op import sync_batch_norm
from hybridops._patch.purity import is_computed, is_plain
from hybridops._patch.rules import bind
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import check_rank, convolution_of, parameter

_NOT_PLAIN = "its input is not a plain tensor"
_UNUSUAL = "its arguments are not those of a kernel"
_NUMBERS = float, int, torch.SymFloat
# Wider windows get kernels that are built to be right, not fast.
_MAX_WIDTH = 64


class Call:
    """How to run an op: `function(x, *arguments, **what_it_absorbed)`.

    Besides x it `reads` some tensors, and of those it `writes` some.
    """

    def __init__(
        self,
        op: str,
        function: Callable[..., Tensor],
        x: Tensor,
        arguments: Sequence[Any],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor | None] = (),
    ) -> None:
        self.op, self.function, self.x, self.arguments = op, function, x, arguments
        self.reads, self.writes = reads, writes


class Declined(NamedTuple):
    """Why PyTorch must run it; and how, if the module's attributes have been read already."""

    reason: str
    run: Callable[[], Tensor] | None = None


def _present(*tensors: Any) -> list[Any]:
    return [each for each in tensors if each is not None]


def _are_per_channel(tensors: Sequence[Any], x: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
    """Whether all have one of these dtypes, and the same one."""
    if x.dim() < 2 or x.numel() == 0:
        return False
    shape, device = x.shape[1:2], x.device
    for each in tensors:
        if not (is_plain(each) and each.shape == shape and each.device == device):
            return False
        if each.dtype != tensors[0].dtype or each.dtype not in dtypes:
            return False
    return True


def _dtypes_for(x: Tensor) -> Sequence[torch.dtype]:
    """Outside autocast, only BatchNorm takes float32 parameters beside 16 bits."""
    casts = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    return (x.dtype, torch.float32) if casts else (x.dtype,)


def _is_positive(eps: Any) -> bool:
    return isinstance(eps, _NUMBERS) and bool(eps > 0)


def _batch_norm_or_pool(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    if "pooling" in options:
        return norm_and_pool(x, *arguments, activation=options.pop("activation", None), **options)
    # Only the ops have a channels-last layout for these.
    if x.dim() not in (4, 5) and not (
        x.is_contiguous() or strides.batch_norm_keeps_order(x, *arguments)
    ):
        x = x.contiguous()
    return batch_norm(x, *arguments, **options)


def _fits_batch_norm(x: Tensor, *arguments: Any) -> bool:
    mean, var, weight, bias, training, momentum, eps = arguments
    if not _are_per_channel(_present(mean, var, weight, bias), x, (x.dtype, torch.float32)):
        return False
    if not (_is_positive(eps) and isinstance(momentum, _NUMBERS) and isinstance(training, bool)):
        return False
    if training and x.numel() == x.shape[1]:
        return False
    if mean is None or var is None:
        return training and mean is var
    return not (mean.requires_grad or var.requires_grad)


def _fits_group_norm(x: Tensor, groups: Any, weight: Any, bias: Any, eps: Any) -> bool:
    if not (_are_per_channel(_present(weight, bias), x, _dtypes_for(x)) and _is_positive(eps)):
        return False
    return isinstance(groups, int) and 0 < groups < x.numel() and x.shape[1] % groups == 0


def _fits_convolution(x: Tensor, weight: Any, bias: Any, *_: Any) -> bool:
    dtypes = _dtypes_for(x)
    if not (is_plain(weight) and weight.dtype in dtypes and weight.device == x.device):
        return False
    if x.dim() not in (2, 3) or weight.shape[:-1] != (x.shape[-2], 1):
        return False
    return _are_per_channel(_present(bias), x if x.dim() == 3 else x[None], dtypes)


_FITS: dict[str, Callable[..., bool]] = {
    "batch_norm": _fits_batch_norm,
    "group_norm": _fits_group_norm,
    "conv1d": _fits_convolution,
}


@remembered
def _obstacle(kind: str, x: Tensor, arguments: tuple[Any, ...]) -> str:
    if dispatcher.kernel_setting(x) is None:
        return dispatcher.NO_KERNEL
    return "" if _FITS[kind](x, *arguments) else _UNUSUAL


def _declined(obstacle: str, module: Any, run: Callable[[], Tensor]) -> Declined:
    """Where no backend runs, the module's code does, unless that would compute a tensor anew."""
    names = "weight", "bias", "running_mean", "running_var"
    rereads = obstacle != _UNUSUAL and not any(is_computed(type(module), name) for name in names)
    return Declined(obstacle, None if rereads else run)


def _written(arguments: Sequence[Any], counter: Tensor | None = None) -> Sequence[Tensor | None]:
    return (arguments[0], arguments[1], counter) if arguments[4] else ()


def _of_batch_norm(module: Any, x: Any, has_company: bool) -> Call | Declined:
    check_rank(module, x)
    state = State(module)
    arguments = state.arguments
    tensors = _present(*arguments[:4]), _written(arguments, state.counter)
    # All ranks must send the same messages, whatever each has kernels for.
    if has_company:
        op = functools.partial(sync_batch_norm, group=ranks.group_of(module).group_name)
        x = x if x.dim() in (4, 5) else x.contiguous()
        return Call("sync_batch_norm", state.step, x, (op,), *tensors)
    if obstacle := _obstacle("batch_norm", x, arguments):
        return _declined(obstacle, module, lambda: state.step(x, F.batch_norm))
    return Call("batch_norm", state.step, x, (_batch_norm_or_pool,), *tensors)


def _of_group_norm(x: Tensor, arguments: Sequence[Any], keeps_layout: bool) -> Call:
    if x.dim() not in (4, 5) or not (keeps_layout or strides.group_norm_keeps_layout(x)):
        x = x.contiguous()
    return Call("group_norm", group_norm, x, arguments, _present(*arguments[1:3]))


def _convolve(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    weight, bias, padding, dilation = arguments
    return depthwise_conv1d(x, weight, bias, padding=padding, dilation=dilation, **options)


def _of_convolution(conv: Any, x: Any) -> Call | Declined:
    single = conv.out_channels == conv.in_channels and conv.stride == (1,)
    if not single or conv.padding_mode != "zeros" or conv.kernel_size[0] > _MAX_WIDTH:
        return Declined("it has a stride, a multiplier, padding that is not zeros, or over 64 taps")
    weight, bias = parameter(conv, "weight"), parameter(conv, "bias")
    arguments = weight, bias, conv.padding, conv.dilation
    if obstacle := _obstacle("conv1d", x, arguments):
        return _declined(obstacle, conv, lambda: convolution_of(type(conv))(conv, x, weight, bias))
    return Call("depthwise_conv1d", _convolve, x.contiguous(), arguments, _present(weight, bias))


def call_of_module(kind: str, module: Any, x: Any, keeps_layout: bool) -> Call | Declined:
    """`keeps_layout` lets a GroupNorm's result be channels-last where PyTorch's is not."""
    if not is_plain(x):
        return Declined(_NOT_PLAIN)
    if kind == "conv1d":
        return _of_convolution(module, x)
    if kind != "group_norm":
        return _of_batch_norm(module, x, kind == "sync_batch_norm" and ranks.has_company(module))
    given = module.num_groups, parameter(module, "weight"), parameter(module, "bias"), module.eps
    if obstacle := _obstacle(kind, x, given):
        return _declined(obstacle, module, lambda: F.group_norm(x, *given))
    return _of_group_norm(x, given, keeps_layout)


_SIGNATURES: dict[str, dict[str, Any]] = {
    "batch_norm": dict.fromkeys(["running_mean", "running_var", "weight", "bias"])
    | {"training": False, "momentum": 0.1, "eps": 1e-5},
    "group_norm": {"num_groups": None, "weight": None, "bias": None, "eps": 1e-5},
}


def call_of_function(
    kind: str, x: Any, args: Sequence[Any], kwargs: dict[str, Any], keeps_layout: bool
) -> Call | Declined:
    if not is_plain(x):
        return Declined(_NOT_PLAIN)
    defaults = _SIGNATURES[kind]
    if (given := bind(list(defaults), args, kwargs)) is None:
        return Declined(_UNUSUAL)
    arguments = tuple(given.get(name, default) for name, default in defaults.items())
    if obstacle := _obstacle(kind, x, arguments):
        return Declined(obstacle)
    if kind == "group_norm":
        return _of_group_norm(x, arguments, keeps_layout)
    tensors = _present(*arguments[:4]), _written(arguments)
    return Call(kind, _batch_norm_or_pool, x, arguments, *tensors)
