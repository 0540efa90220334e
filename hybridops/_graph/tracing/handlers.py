"""Finds, in a function's bytecode, whether it would catch an error of one of torch's ops."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType

# Dynamo follows these by itself, as they come from Python and not from a tensor's values.
_OF_PYTHON = {"AttributeError", "KeyError", "TypeError", "StopIteration", "ImportError"}
_NAMING = "LOAD_", "BUILD_TUPLE", "EXTENDED_ARG"


def _is_catching(instructions: Sequence[dis.Instruction], start: int) -> bool:
    """For the handler that starts at this offset. One of `with` or `finally` raises again."""
    rest = [each for each in instructions if each.offset >= start]
    if rest[0].opname == "PUSH_EXC_INFO":
        del rest[0]
    if rest[0].opname == "POP_TOP":
        return True
    count = next(i for i, each in enumerate(rest) if not each.opname.startswith(_NAMING))
    if rest[count].opname != "CHECK_EXC_MATCH":
        return False
    following = next(each.argval for each in rest[count:] if "JUMP" in each.opname)
    names = {each.argval for each in rest[:count] if each.opname.startswith("LOAD_")}
    clause = [each for each in rest[count:] if each.offset < following]
    # One that only cleans up ends in a bare `raise`.
    ends = (
        e for e in clause if e.opname == "POP_EXCEPT" or (e.opname == "RAISE_VARARGS" and e.arg)
    )
    return bool(names - _OF_PYTHON and any(ends)) or _is_catching(instructions, following)


@functools.lru_cache(maxsize=1024)
def _table(code: CodeType) -> list[tuple[range, int, bool]]:
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    instructions = [*bytecode] if entries else []
    return [
        (range(e.start, e.end), e.target, _is_catching(instructions, e.target)) for e in entries
    ]


def catches(code: CodeType, offset: int) -> bool:
    """Whether an `except` clause around this instruction may."""
    for covered, target, is_catching in _table(code):
        if offset in covered:
            return is_catching or (target not in covered and catches(code, target))
    return False
