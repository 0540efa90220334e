"""Lets a module's method have captures of its own, if a graph ends somewhere inside it.

Dynamo then ends the graph at the outermost call, and leaves all of that call to Python. For a
`forward` with a decorator, that would be the whole `forward`.
"""

import contextlib
import os
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo import exc, output_graph, symbolic_convert, variables
from torch._dynamo.bytecode_transformation import create_call_function

from hybridops._graph.tracing.watch import wrapping

# The start of the name of a global that holds the method's code.
CALLEE = "__callee"
_TORCH = os.path.dirname(torch.__file__) + os.sep


class _Entered(variables.VariableTracker):
    """What the global with this name makes of the function."""

    def __init__(self, function: Any, name: str, **options: Any) -> None:
        super().__init__(**options)
        self.function, self.name = function, name

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(
            lambda: codegen.append_output(codegen.create_load_global(self.name, add=True))
        )
        codegen(self.function)
        codegen.extend_output(create_call_function(1, False))


def _code_of(variable: Any) -> CodeType | None:
    is_plain = type(variable) in (variables.UserFunctionVariable, variables.UserMethodVariable)
    return variable.get_code() if is_plain else None


@contextlib.contextmanager
def entering() -> Iterator[None]:
    """For one trace, which starts anew after each call that has failed."""
    failed: dict[int, CodeType] = {}

    def call(usual: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return usual(frame, function, args, kwargs)
        except exc.Unsupported:
            code = _code_of(callee := function.realize()) if frame.parent is None else None
            if code and not code.co_filename.startswith(_TORCH):
                first = next(iter([*callee.self_args(), *args]), None)
                if isinstance(first, variables.UnspecializedNNModuleVariable):
                    failed[frame.current_instruction.offset] = code
            raise

    def end(usual: Any, output: Any, frame: Any, *args: Any, **options: Any) -> Any:
        count, code = options.get("stack_pops", 0), failed.get(frame.current_instruction.offset)
        for place in range(-count, 2 - count) if count > 1 and code else ():
            if _code_of(function := frame.stack[place].realize()) is code:
                frame.stack[place] = _Entered(function, output.install_global(CALLEE, code))
                break
        return usual(output, frame, *args, **options)

    with (
        wrapping(symbolic_convert.InstructionTranslatorBase, "call_function", call),
        wrapping(output_graph.OutputGraph, "compile_subgraph", end),
    ):
        yield
