"""The benchmark's workloads for printed expressions. No pattern is written for any of them."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hybridops._base.workload import Builder, Model, Tensors, Workload


def _compiled(write: Callable[[Tensors], Model]) -> Builder:
    @functools.wraps(write)
    def build(make: Tensors) -> tuple[Model, Model]:
        stock = write(make)
        return torch.compile(stock, backend="hybridops", dynamic=False), stock

    return build


@_compiled
def _snake(make: Tensors) -> Model:
    rate = make.parameter(make.channels, 1, mean=2)
    return lambda x: x + torch.sin(rate * x) ** 2 / rate


@_compiled
def _written_gelu(make: Tensors) -> Model:
    bias = make.parameter(make.shape[-1])

    def gelu(x: Tensor) -> Tensor:
        h = x + bias
        return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))

    return gelu


@_compiled
def _transposed_sum(make: Tensors) -> Model:
    batch, length, channels = make.shape
    turned = make.leaf(batch, channels, length)
    return lambda x: turned.transpose(1, 2) + x


@_compiled
def _window_softmax(make: Tensors) -> Model:
    bias = make.leaf(*make.shape[1:])
    return lambda x: (x * 32**-0.5 + bias).softmax(-1)


_workload = functools.partial(Workload.of, dtype=torch.bfloat16)
WORKLOADS = (
    _workload("snake", _snake, (4, 96, 220160)),
    _workload("gelu-written", _written_gelu, (16384, 3072)),
    # Backward is a view of the incoming gradient.
    _workload("transpose-add", _transposed_sum, (64, 4096, 320), (3, 3)),
    _workload("softmax-window", _window_softmax, (6144, 3, 49, 49)),
)
