"""NVIDIA's library of mathematics for Triton's interpreter, which has none. Torch computes it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _from_triton(value: Any) -> torch.Tensor:
    values = value.handle.data if isinstance(value, tl.tensor) else np.float32(value)
    return torch.tensor(np.array(values), dtype=torch.float64, device="cpu")


def _to_triton(values: np.ndarray[Any, Any], dtype: Any) -> Any:
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))


def narrowed(x: Any, dtype: Any) -> Any:
    """The interpreter's own cast to bfloat16 cuts off where a GPU's rounds."""
    if x.dtype != tl.float32 or dtype != tl.bfloat16:
        return x.to(dtype)
    return _to_triton(_from_triton(x).bfloat16().view(torch.uint16).numpy(), dtype)


def extreme(x: Any, axis: Any, is_largest: Any) -> Any:
    """The interpreter would call a function of ours once for each element."""
    reduction = np.max if is_largest else np.min
    return _to_triton(reduction(x.handle.data, int(axis), keepdims=True), x.dtype)


def bits_of(name: str) -> Callable[[Any], Any]:
    """The interpreter's own casts to float8 round otherwise than a GPU's."""
    dtype = getattr(torch, name)
    return lambda x: _to_triton(
        _from_triton(x).float().to(dtype).view(torch.uint8).numpy(), tl.uint8
    )


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    function = getattr(torch, "round" if name == "rint" else name)
    return lambda *given: _to_triton(
        function(*map(_from_triton, given)).float().numpy(), tl.float32
    )
