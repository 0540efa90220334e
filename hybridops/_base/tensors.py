"""Checks on tensor arguments, and the layouts that kernels read."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Parameter = TypeVar("_Parameter", bound=Tensor | None)


def check_input(x: Tensor, name: str = "x") -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if not x.is_floating_point():
        raise RuntimeError(f"{name} must have a floating-point dtype, not {x.dtype}")


def check_samples(name: str, x: Tensor) -> None:
    check_input(x, name)
    if x.dim() == 0:
        raise RuntimeError(f"{name} must have a first dimension that counts the samples")


def check_companion(name: str, tensor: Tensor, x: Tensor, x_name: str = "x") -> None:
    check_input(tensor, name)
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but {x_name} is on {x.device}")


def check_parameter(name: str, tensor: Tensor, x: Tensor) -> None:
    check_companion(name, tensor, x)
    if tensor.dtype != x.dtype and (tensor.dtype != torch.float32 or x.dtype == torch.float64):
        also = " or float32" if x.dtype.itemsize < 4 else ""
        raise RuntimeError(f"{name} is {tensor.dtype}, but must be x's {x.dtype}{also}")


def check_layer(
    x: Tensor, channels: int, weight: Tensor, bias: Tensor | None, *ending: int, prefix: str = ""
) -> None:
    """Of a linear layer. Its weight may have the further sizes `ending`, as a convolution's has."""
    check_parameter(f"{prefix}weight", weight, x)
    if weight.dim() < 2 or weight.shape[1] != channels or weight.shape[2:] not in ((), ending):
        raise RuntimeError(
            f"{prefix}weight has shape {tuple(weight.shape)}, but must be (outputs, {channels}) "
            f"for x of shape {tuple(x.shape)}"
        )
    if bias is not None:
        check_parameter(f"{prefix}bias", bias, x)
        if bias.shape != weight.shape[:1]:
            raise RuntimeError(
                f"{prefix}bias should contain {weight.shape[0]} elements, one for each row of "
                f"{prefix}weight, but has shape {tuple(bias.shape)}"
            )


def check_out_dtype(dtype: object) -> None:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise TypeError(f"out_dtype must be a floating-point dtype, not {dtype!r}")


def check_per_channel(x: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        check_parameter(name, tensor, x)
        if tensor.dim() != 1 or tensor.shape[0] != x.shape[1]:
            raise RuntimeError(
                f"{name} should contain {x.shape[1]} elements, one for each channel of x, "
                f"but has shape {tuple(tensor.shape)}"
            )


def autocast(x: Tensor) -> Tensor:
    """x as autocast would hand it to a convolution or a matrix product."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def autocast_parameter(parameter: _Parameter) -> _Parameter:
    """Kernels read float32 as it is, so only the other 16-bit type needs a cast."""
    if isinstance(parameter, Tensor) and parameter.dtype in (torch.float16, torch.bfloat16):
        return cast(_Parameter, autocast(parameter))
    return parameter


def conform_residual(
    residual: Tensor | None, x: Tensor, shape: Sequence[int] | None = None
) -> Tensor | None:
    """Checks the residual, and gives it the dtype of x, and this shape or else that of x."""
    if residual is None:
        return None
    check_companion("residual", residual, x)
    if not is_strided(residual):
        residual = residual.to_dense()
    if residual.dtype != x.dtype:
        residual = residual.to(x.dtype)
    return broadcast("residual", residual, x.shape if shape is None else shape)


def broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to "
            f"the result's {tuple(shape)}"
        )
    return tensor.expand(shape)


def widened(x: Tensor) -> Tensor:
    """x in float32 at least."""
    return x if x.dtype == torch.float64 else x.float()


def readable(tensor: Tensor) -> Tensor:
    """The tensor in a dtype that the kernels read."""
    return tensor if tensor.dtype.itemsize == 2 else tensor.float()


def sum_per_sample(x: Tensor) -> Tensor:
    return x[..., None].flatten(1).sum(1)


def per_sample(values: Tensor, x: Tensor) -> Tensor:
    """One value for each sample, shaped so that it broadcasts over x."""
    return values.reshape(-1, *[1] * (x.dim() - 1))


def _is_channels_last(x: Tensor) -> bool:
    if x.dim() == 4:
        return x.is_contiguous(memory_format=torch.channels_last)
    return x.dim() > 1 and x.movedim(1, -1).is_contiguous()


def is_dense(x: Tensor) -> bool:
    """Whether it is contiguous or channels-last."""
    return x.is_contiguous() or _is_channels_last(x)


def is_in_layout(x: Tensor, channels_last: bool) -> bool:
    return _is_channels_last(x) if channels_last else x.is_contiguous()


def is_strided(x: Tensor) -> bool:
    """Whether it is neither sparse nor nested."""
    return x.layout == torch.strided and not x.is_nested


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def in_layout(x: Tensor, channels_last: bool) -> Tensor:
    """Unlike torch's memory formats, channels-last here holds for any number of dimensions."""
    if not channels_last:
        return x.contiguous()
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x if _is_channels_last(x) else x.movedim(1, -1).contiguous().movedim(-1, 1)


def empty_in_layout(
    x: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """With the device of x, and by default its dtype."""
    if not channels_last:
        return x.new_empty(shape, dtype=dtype or x.dtype)
    order = 0, *range(2, len(shape)), 1
    return torch.empty_permuted(shape, order, dtype=dtype or x.dtype, device=x.device)


def leans_channels_last(x: Tensor) -> bool:
    """Whether x is nearer to channels-last than to contiguous."""
    if x.dim() < 3 or x.is_contiguous():
        return False
    if _is_channels_last(x):
        return True
    inner = [x.stride(axis) for axis in range(2, x.dim()) if x.shape[axis] > 1]
    return len(inner) > 0 and x.shape[1] > 1 and 0 < x.stride(1) < min(inner)


def runs_of(tensor: Tensor, channels_last: bool) -> tuple[int, int] | None:
    """The length of the tensor's unbroken runs and their distance, if those are all alike.

    A dense tensor has (0, 0).
    """
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    if channels_last:
        axes.append(axes.pop(1))
    axes = [(size, stride) for size, stride in axes if size > 1]
    run = 1
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    if not axes:
        return 0, 0
    pitch = reach = axes[-1][1]
    for size, stride in reversed(axes):
        if stride != reach:
            return None
        reach *= size
    return run, pitch


def gap_of(x: Tensor) -> int:
    """For a slice of the channels of a channels-last tensor, the values after each position that
    it leaves out. That is 0 for any other tensor, and unless both counts are multiples of 8.
    """
    if x.dim() < 3 or is_dense(x) or all(size == 1 for size in x.shape[2:]):
        return 0
    run, pitch = runs_of(x, True) or (0, 0)
    return pitch - run if x.shape[1] == run < pitch and not (run % 8 or pitch % 8) else 0


def dense(x: Tensor) -> Tensor:
    """x if it is contiguous or channels-last; otherwise a copy, in the nearer of the two."""
    return x if is_dense(x) else in_layout(x, leans_channels_last(x))


def laid_out_like(tensor: Tensor, x: Tensor) -> Tensor:
    """The tensor in the memory order of x, which is dense and has the same shape."""
    return in_layout(tensor, not x.is_contiguous())


def new_like(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.new_empty(parameter.shape)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def is_integer(value: object) -> bool:
    """In torch 2.11, Dynamo cannot ask a symbolic one for an attribute."""
    return isinstance(value, int | torch.SymInt) or hasattr(value, "__index__")


def size_as_number(value: Any) -> Any:
    """Under `torch.jit.trace`, a size is a tensor. Anything else stays as it is."""
    jit: Any = torch.jit
    is_size = isinstance(value, Tensor) and jit.is_tracing() and value.dim() == 0
    return int(value) if is_size and value.dtype == torch.int64 else value


def as_number(name: str, value: Any) -> float:
    """Like torch, this also takes a tensor without dimensions, and waits for its value."""
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return float(value)
    if not isinstance(value, float | int | numbers.Real | torch.SymFloat):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return cast(float, value)
