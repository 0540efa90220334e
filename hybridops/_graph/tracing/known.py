"""Values at which Dynamo would end the graph, although they are known while it traces."""

import contextlib
import functools
import itertools
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import ConstantVariable, TensorVariable

_LOADS = "LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT"
# The argument of the instruction for `**`, which in Python may give a complex number.
_POWER = 8


def _joins_a_tensor(frame: Any) -> bool:
    """Whether the value that the code is making goes, by arithmetic alone, to a tensor's op."""
    depth = 1
    for each in frame.instructions[frame.instruction_pointer :]:
        if each.opname == "BINARY_OP" and depth == 1:
            return isinstance(frame.stack[-1], TensorVariable)
        if each.opname == "BINARY_OP" and each.arg != _POWER:
            depth -= 1
        elif each.opname.startswith(_LOADS):
            depth += 1
        elif each.opname != "UNARY_NEGATIVE" and (each.opname != "LOAD_ATTR" or depth == 1):
            break
    return False


def call_numpy(usual: Any, variable: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """As in `x / np.sqrt(8)`, where the tensor cannot tell NumPy's float from Python's."""
    numbers = [each.value for each in args if isinstance(each, ConstantVariable)]
    is_plain = len(numbers) == len(args) and all(type(e) in (int, float) for e in numbers)
    if isinstance(variable.value, np.ufunc) and is_plain and not kwargs and _joins_a_tensor(frame):
        with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
            if type(found := variable.value(*numbers)) is np.float64:
                return ConstantVariable.create(float(found))
    return usual(variable, frame, args, kwargs)


def _is_only_tested(frame: Any) -> bool:
    """Whether the code only branches on the value that it is making, and so cannot see its type."""
    readers = [after := frame.next_instruction]
    if after.opname == "STORE_FAST":
        pairs = itertools.pairwise(frame.instructions)
        readers = [b for a, b in pairs if a.opname.startswith("LOAD") and a.argval == after.argval]
    tests = "IF_TRUE", "IF_FALSE", "TO_BOOL"
    return bool(readers) and all(each.opname.endswith(tests) for each in readers)


def _is_less(usual: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """As in `if torch.rand([]) < rate`, where a model would skip a layer but the rate is 0."""
    draw, rate = args
    node = draw.as_proxy().node if isinstance(draw, TensorVariable) else None
    is_fresh = node and node.target is torch.rand and not (node.kwargs or node.users or draw.ndim)
    is_never = is_fresh and isinstance(rate, ConstantVariable) and rate.value == 0
    if is_never and _is_only_tested(frame):
        return ConstantVariable.create(False)
    return usual(frame, args, kwargs)


def comparing() -> contextlib.AbstractContextManager[Any]:
    table = symbolic_convert.compare_op_handlers
    return mock.patch.dict(table, {"<": functools.partial(_is_less, table["<"])})
