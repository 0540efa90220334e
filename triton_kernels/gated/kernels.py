"""value * activation(gate).

A program owns vectors of the result, and the vectors of both inputs that make them. Every tensor
crosses memory once. Two `halves` lie in one tensor, and so do their gradients.
"""

import triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import activate, backpropagate
from hybridops.triton_kernels.common.sweep import Area, read


@triton.jit
def own_vectors(
    vectors: tl.tensor,
    length: tl.tensor,
    pitch: tl.tensor,
    config: tl.constexpr,
) -> "Area":
    """Their offsets in the result, which exist, and their offsets in the value and in the gate."""
    count: tl.constexpr = config.threads * config.unroll
    vector = (tl.program_id(0).to(config.Index) * count + tl.arange(0, count))[:, None]
    element = tl.arange(0, config.vector)[None, :]
    of_value = (vector + vector // length * (pitch - length)) * config.vector + element
    of_gate = of_value
    if config.halves > 0:
        of_gate += length * config.vector
    elif config.halves < 0:
        of_value += length * config.vector
    return vector * config.vector + element, vector < vectors, of_value, of_gate


@triton.jit
def gated_forward(
    value: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    vectors: tl.tensor,
    length: tl.tensor,
    pitch: tl.tensor,
    config: tl.constexpr,
) -> None:
    own, valid, of_value, of_gate = own_vectors(vectors, length, pitch, config)
    values = read(value, of_value, valid, False)
    gates = read(value if gate is None else gate, of_gate, valid, False)
    tl.store(y + own, values * activate(gates, config.activation), mask=valid)


@triton.jit
def gated_backward(
    value: tl.tensor,
    gate: tl.tensor,
    grad_y: tl.tensor,
    grad_value: tl.tensor,
    grad_gate: tl.tensor,
    vectors: tl.tensor,
    length: tl.tensor,
    pitch: tl.tensor,
    config: tl.constexpr,
) -> None:
    own, valid, of_value, of_gate = own_vectors(vectors, length, pitch, config)
    values, gradient = read(value, of_value, valid, False), read(grad_y, own, valid, False)
    gates = read(value if gate is None else gate, of_gate, valid, False)
    if grad_gate is None:
        for_value, for_gate = grad_value + of_value, grad_value + of_gate
    else:
        for_value, for_gate = grad_value + own, grad_gate + own
    tl.store(for_value, gradient * activate(gates, config.activation), mask=valid)
    tl.store(for_gate, backpropagate(gates, gradient * values, config.activation), mask=valid)
