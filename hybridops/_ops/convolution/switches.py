"""What sets cuDNN's choice of a kernel, besides the tensors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

version = functools.cache(torch.backends.cudnn.version)


def current() -> tuple[bool, bool, bool]:
    cudnn: Any = torch.backends.cudnn
    return cudnn.enabled, cudnn.benchmark, cudnn.deterministic


@contextlib.contextmanager
def set_to(*wanted: bool) -> Iterator[None]:
    """The autotune script tries a program's problem under that program's switches."""
    cudnn: Any = torch.backends.cudnn
    if (before := current()) == wanted:
        yield
        return
    cudnn.enabled, cudnn.benchmark, cudnn.deterministic = wanted
    try:
        yield
    finally:
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic = before
