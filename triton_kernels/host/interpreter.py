"""Launches a kernel in Triton's interpreter."""

import warnings
from collections.abc import Sequence

import torch
import triton

from hybridops._base.plan import BackendError, Launch
from hybridops.triton_kernels.host import build, compiler


def _as_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor.detach()


def launch(launch: Launch, values: Sequence[object]) -> None:
    order = compiler.order_of(launch.kernel)
    passed = {
        name: _as_memory(value) if isinstance(value, torch.Tensor) else value
        for name, value in zip(order.types, values, strict=True)
    }
    function = build.function(order)[(launch.blocks,)]
    with warnings.catch_warnings():
        # NumPy warns of the overflows that a GPU passes over in silence.
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            function(**passed, **build.fixed_arguments(order), **order.options)
        except triton.TritonError as error:
            raise BackendError(f"Triton could not run {order.name}: {error}") from error
