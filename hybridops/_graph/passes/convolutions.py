"""Chooses the layout of each of cuDNN's convolutions, and pins its operands to that.

Tensor cores read channels-last. Given anything else, cuDNN would copy the input, the weight and the
result at every call, and again in backward.

    y = convolution(x, w)      ->    y = convolution(pin(x, last), pin(w, last))
"""

import torch
from torch.fx import Graph, Node

from hybridops._base import sizes
from hybridops._base.graphs import CONVOLUTIONS, kind_of, value
from hybridops._base.tensors import empty_in_layout
from hybridops._graph.fusion.calls import is_covered
from hybridops._graph.passes.pins import insert_pin
from hybridops._ops.convolution.calls import geometry_of, operands_of
from hybridops._ops.gemm.products import allows_tf32
from hybridops._runtime.torch_private import suggest_memory_format


def _uses_tensor_cores(node: Node) -> bool:
    weight, groups = value(operands_of(node)[-1]), geometry_of(node).groups
    is_depthwise = groups != 1 and sizes.is_one(weight.shape[1])
    has_suited_dtype = weight.itemsize == 2 or allows_tf32(convolution=True)
    return all(map(is_covered, operands_of(node))) and has_suited_dtype and not is_depthwise


def _is_a_product(node: Node) -> bool:
    """Such a one runs on cuBLAS in either layout."""
    taps = value(operands_of(node)[-1]).shape[2:]
    return all(map(sizes.is_one, (*taps, *geometry_of(node).stride)))


def pin_convolutions(graph: Graph) -> None:
    convolutions = [each for each in graph.nodes if kind_of(each) in CONVOLUTIONS]
    turning = {*filter(_uses_tensor_cores, convolutions)}
    if all(map(_is_a_product, turning)):
        turning.clear()
    for node in convolutions:
        formats = (suggest_memory_format(value(each)) for each in operands_of(node)[-2:])
        is_last = node in turning or any(each != torch.contiguous_format for each in formats)
        node.meta["is_turned"] = node in turning
        for place, operand in enumerate(operands_of(node)):
            if operand.meta.get("is_sized", True):
                like = empty_in_layout(value(operand), value(operand).shape, is_last)
                node.update_arg(place, insert_pin(node, operand, like, is_binding=False))
