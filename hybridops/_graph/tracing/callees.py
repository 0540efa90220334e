"""Lets a module's method have captures of its own, if a graph ends somewhere inside it.

Dynamo then ends the graph at the outermost call, and leaves all of that call to Python. For a
`forward` with a decorator, that would be the whole `forward`. So it would for a method that a
checkpoint calls.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch._dynamo import exc, output_graph, symbolic_convert, variables
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.variables.functions import FunctoolsPartialVariable

from hybridops._graph.tracing.watch import CHECKPOINT, wrapping

# The starts of the names of the globals that hold a method's code.
CALLEE, CHECKPOINTED = "__callee", "__checkpointed"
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


def _opened(variable: Any, args: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
    """The function in any `partial`, and all the arguments that it gets."""
    if isinstance(variable := variable.realize(), FunctoolsPartialVariable):
        return _opened(variable.func, [*variable.args, *args])
    return variable, args


def _code_of(variable: Any) -> CodeType | None:
    is_plain = type(variable) in (variables.UserFunctionVariable, variables.UserMethodVariable)
    return variable.get_code() if is_plain else None


def _method_of_a_module(callee: Any, args: Sequence[Any]) -> CodeType | None:
    if (code := _code_of(callee)) is None or code.co_filename.startswith(_TORCH):
        return None
    first = next(iter([*callee.self_args(), *args]), None)
    return code if isinstance(first, variables.UnspecializedNNModuleVariable) else None


def _is_checkpoint(variable: Any) -> bool:
    callee, args = _opened(variable)
    return isinstance(callee, CHECKPOINT) and not args


@contextlib.contextmanager
def entering() -> Iterator[None]:
    """For one trace, which starts anew after each call that has failed."""
    failed: dict[int, tuple[str, CodeType | None]] = {}

    def call(usual: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return usual(frame, function, args, kwargs)
        except exc.Unsupported:
            if frame.parent is None:
                failed[frame.current_instruction.offset] = (
                    (CHECKPOINTED, _method_of_a_module(*_opened(args[0])))
                    if args and _is_checkpoint(function)
                    else (CALLEE, _method_of_a_module(function.realize(), args))
                )
            raise

    def end(usual: Any, output: Any, frame: Any, *args: Any, **options: Any) -> Any:
        count = options.get("stack_pops", 0)
        name, code = failed.get(frame.current_instruction.offset, (CALLEE, None))
        for place in range(-count, 2 - count) if count > 1 and code else ():
            function = frame.stack[place].realize()
            if _is_checkpoint(function) if name == CHECKPOINTED else _code_of(function) is code:
                frame.stack[place] = _Entered(function, output.install_global(name, code))
                break
        return usual(output, frame, *args, **options)

    with (
        wrapping(symbolic_convert.InstructionTranslatorBase, "call_function", call),
        wrapping(output_graph.OutputGraph, "compile_subgraph", end),
    ):
        yield
