"""Checks of the arguments of `causal_conv1d`. Each names the argument and what is wrong."""

import torch
from torch import Tensor

from hybridops._base.tensors import check_input

_INTEGERS = torch.int32, torch.int64


def activation_named(activation: str | None) -> str | None:
    if activation is not None and activation not in ("silu", "swish"):
        raise NotImplementedError(f"activation is {activation!r}; it must be None, silu or swish")
    return activation and "silu"


def check_x(x: Tensor, *ranks: int, form: str) -> None:
    check_input(x)
    if x.dim() not in ranks:
        raise RuntimeError(f"x must be {form}, but has shape {tuple(x.shape)}")


def check(
    name: str, tensor: Tensor | None, x: Tensor, *shape: int | str, integers: bool = False
) -> None:
    """A size that is given by its name may be any. None is an argument that was left out."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but x is on {x.device}")
    floats = torch.float16, torch.bfloat16, torch.float32, x.dtype
    if tensor.dtype not in (_INTEGERS if integers else floats):
        wanted = "int32 or int64" if integers else "float16, bfloat16, float32 or x's dtype"
        raise RuntimeError(f"{name} is {tensor.dtype}, but must be {wanted}")
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(not isinstance(a, str) and a != b for a, b in sizes):
        form = ", ".join(str(size) for size in shape) + "," * (len(shape) == 1)
        raise RuntimeError(f"{name} must be ({form}), but has shape {tuple(tensor.shape)}")


def require(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"{name} must be a tensor, not None")


def width_of(weight: Tensor, bias: Tensor | None, x: Tensor) -> int:
    require(weight=weight)
    check("weight", weight, x, x.shape[1], "width")
    check("bias", bias, x, x.shape[1])
    if weight.shape[1] == 0:
        raise RuntimeError("weight has a width of 0, but needs at least one tap")
    return weight.shape[1]


def check_writable(name: str, tensor: Tensor) -> None:
    """Kernels write to an address, so what PyTorch would refuse is refused here."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    if any(size > 1 and stride == 0 for size, stride in pairs) and tensor.numel() > 0:
        raise RuntimeError(f"{name} is written in place, but several of its elements share memory")
