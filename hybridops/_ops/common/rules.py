"""What the families' rules for `patch` share: checks on a call, and the usual absorbers.

The kernels get only calls that torch is known to accept. Torch runs any other, and so decides
whether it is an error. A module's attributes are read once, since reading one may run code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._base.activations import ACTIVATIONS, is_gate, is_monotonic, name_of_call
from hybridops._base.rules import Absorber, Call, Declined, Wish
from hybridops._base.tensors import is_dense
from hybridops._dispatch import dispatcher
from hybridops._ops.common.modules import is_computed
from hybridops._runtime.replay import remembered
from hybridops._runtime.torch_private import PLAIN_TENSORS, constant, suggest_memory_format

UNUSUAL = "its arguments are not those of a kernel"
NO_PLACE = "its kernel has no place for {}"
EXPOSED = "the gradient of {} would need a tensor that may yet be changed"
NUMBERS = float, int, torch.SymFloat
# The tensors of torch's layers.
STATE = "weight", "bias", "running_mean", "running_var"
# The sources whose x is like their result.
ELEMENTWISE = "scale_shift", "linear", "cast"


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested


def is_covered(x: Tensor) -> bool:
    """For rules that leave other tensors to PyTorch, even under a forced backend."""
    return x.numel() > 0 and dispatcher.covers(x)


def present(*tensors: Any) -> list[Any]:
    return [each for each in tensors if each is not None]


def are_per_channel(tensors: Sequence[Any], x: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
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


def is_per_channel(factor: Tensor, x: Tensor) -> bool:
    """For one that broadcasts over x."""
    spans = factor.dim() >= x.dim() - 1 and factor.shape[1 - x.dim()] == x.shape[1]
    return spans and factor.numel() == x.shape[1]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def dtypes_for(x: Tensor) -> Sequence[torch.dtype]:
    """Outside autocast, only BatchNorm takes float32 parameters beside 16 bits."""
    return (x.dtype,) if autocast_dtype(x) is None else (x.dtype, torch.float32)


@constant
def _is_exporting() -> bool:
    """Asked directly, the Dynamo of torch 2.11 always says yes."""
    return torch.compiler.is_exporting()


def obstacle_to(
    fits: Callable[..., bool], is_elementwise: Callable[..., bool] | None = None
) -> Callable[..., str]:
    """A function of x and the arguments, which tells why no kernel takes them; or else gives "".

    A call that `is_elementwise` is left to a compiler, which fuses more around it than we do.
    """

    def obstacle(x: Tensor, *arguments: Any) -> str:
        if dispatcher.kernel_setting(x) is None:
            return dispatcher.NO_KERNEL
        is_compiled = torch.compiler.is_compiling() and not _is_exporting()
        if is_compiled and is_elementwise is not None and is_elementwise(*arguments):
            return "the compiler fuses it"
        return "" if fits(x, *arguments) else UNUSUAL

    return remembered(obstacle)


def declined(obstacle: str, module: Any, run: Callable[[Tensor], Tensor]) -> Declined:
    """Where no backend runs, the module's code does, unless that would compute a tensor anew."""
    rereads = obstacle != UNUSUAL and not any(is_computed(type(module), name) for name in STATE)
    return Declined(obstacle, None if rereads else run)


def wish_of_product(x: Tensor, weight: Any) -> Wish:
    """A convolution with a channels-last weight works in that layout, whatever its input's."""
    if not is_plain(weight):
        return Wish(None)
    return Wish(autocast_dtype(x), suggest_memory_format(weight) != torch.contiguous_format)


def why_no_residual(x: Tensor, other: Any) -> str | None:
    """Its dtype aside."""
    if not is_plain(other) or other.device != x.device:
        return "what is added is not a plain tensor on its device"
    if other.shape != x.shape:
        return "the add broadcasts"
    contiguous = x.is_contiguous()
    if other.is_contiguous() != contiguous or not (contiguous or (is_dense(other) and is_dense(x))):
        return "the add mixes layouts"
    return None


def _activate(call: Call, kind: str, options: dict[str, Any]) -> str | None:
    if (activation := name_of_call(kind, options)) is None:
        return "no kernel has the options of {}"
    if "activation" in call.options or ("pooling" in call.options and not is_monotonic(activation)):
        return NO_PLACE
    if call.is_exposed and not is_gate(activation) and torch.is_grad_enabled():
        return EXPOSED
    call.take(activation, "activation", activation)
    return None


ACTIVATING: dict[str, Absorber] = dict.fromkeys([*ACTIVATIONS, "hardtanh"], _activate)
