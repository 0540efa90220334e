"""Turns off the switches that let torch round the factors of a float32 product."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """This goes by `fp32_precision`, which can be read whichever of torch's interfaces set it.

    A switch with no value of its own tells its parent's. Parents therefore come first, and only a
    switch that does not follow them is changed, so that afterwards the others follow them still.
    """
    backends: Any = torch.backends
    cudnn, cpu = backends.cudnn, backends.mkldnn
    leaves = backends.cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn
    with contextlib.ExitStack() as stack:
        for switch in (backends, cudnn, *leaves):
            if (before := switch.fp32_precision) != "ieee":
                stack.callback(setattr, switch, "fp32_precision", before)
                switch.fp32_precision = "ieee"
        yield
