"""Finds a function's source, and compiles a changed copy of it in the same surroundings."""

import __future__

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType

_OPENING = re.compile(r"class |def |@")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class NotUnderstood(Exception):
    """Why a method stays as it is."""


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType:
    """The function that these statements define in the place of `like`. Nothing is executed."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = ast.Module(statements, [])
    whole = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    place = like.co_name, like.co_firstlineno
    return next(each for each in _nested(whole) if (each.co_name, each.co_firstlineno) == place)


def _essence(code: CodeType) -> CodeType:
    """Without the table of lines and columns, in which the micro versions of one Python differ."""
    constants = (_essence(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_linetable=b"", co_consts=tuple(constants))


def _excerpt(lines: list[str], number: int) -> str:
    """What looks like the class around a line, in its place. A long file is slow to parse."""
    start = next((i for i in range(min(number, len(lines)))[::-1] if _OPENING.match(lines[i])), 0)
    end = next((i for i in range(number, len(lines)) if _OPENING.match(lines[i])), None)
    return "\n" * start + "".join(lines[start:end])


def _find(text: str, function: FunctionType) -> tuple[ast.stmt, ast.FunctionDef] | None:
    code, file = function.__code__, ast.parse(text).body
    names = {name for each in (code, *_nested(code)) for name in each.co_names}
    modules = [name for name in names if isinstance(function.__globals__.get(name), ModuleType)]
    imports = ast.parse("".join(f"import {name}\n" for name in modules)).body
    for statement in file:
        for node in ast.walk(statement):
            if not (isinstance(node, ast.FunctionDef) and node.name == code.co_name):
                continue
            if min([node.lineno, *(e.lineno for e in node.decorator_list)]) != code.co_firstlineno:
                continue
            if isinstance(statement, ast.ClassDef) and node in statement.body:
                statement.body = [node]
            # Imports change the bytecode, and a notebook compiles each statement without them.
            for surroundings in ([*imports, statement], [statement], file):
                if _essence(_compile(surroundings, code)) == _essence(code):
                    return statement, node
    return None


def _locate(function: FunctionType) -> tuple[ast.stmt, ast.FunctionDef]:
    """The file's statement that holds the definition, and the definition."""
    code = function.__code__
    linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines and code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        lines = sys.orig_argv[-len(sys.argv) :][:1]
    if not lines:
        raise NotUnderstood("its source cannot be found")
    with contextlib.suppress(SyntaxError):
        if found := _find(_excerpt(lines, code.co_firstlineno), function):
            return found
    if found := _find("".join(lines), function):
        return found
    raise NotUnderstood("its source is not the code that was loaded")


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    with (
        contextlib.suppress(NotUnderstood, SyntaxError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return _locate(function)[1]
    return None


def _copy(function: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    known = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple((known | cells)[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def changed(function: FunctionType, change: Callable[[ast.FunctionDef], None]) -> FunctionType:
    """It has the same globals, closure, defaults and line numbers."""
    if function.__code__.co_flags & _RESUMABLE:
        raise NotUnderstood("it is a generator or a coroutine")
    try:
        with warnings.catch_warnings(action="ignore"):  # the import has given these
            statement, definition = _locate(function)
            change(definition)
            ast.fix_missing_locations(definition)
            return _copy(function, _compile([statement], function.__code__), {})
    except (SyntaxError, RecursionError) as error:
        raise NotUnderstood(f"its source does not compile: {error}") from error


@functools.lru_cache(maxsize=1024)
def _calls_super_of_own_type(code: CodeType) -> bool:
    loaded = [each.argval for each in dis.get_instructions(code)]
    following = (loaded[i + 1 : i + 3] for i, each in enumerate(loaded) if each == "super")
    return any(pair[:1] == ["type"] or pair[1:] == ["__class__"] for pair in following)


def calls_super_of_own_type(function: FunctionType) -> bool:
    return "super" in function.__code__.co_names and _calls_super_of_own_type(function.__code__)


def _cells(function: FunctionType, old: object, new: object) -> dict[str, CellType]:
    """New ones for those of its closure that hold `old`."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    try:
        return {name: CellType(new) for name, cell in cells if cell.cell_contents is old}
    except ValueError:  # an empty cell
        return {}


def rewrapped(wrapper: FunctionType, old: object, new: object) -> FunctionType:
    """A decorator's wrapper around another function. The decorator does not run again."""
    if not (replaced := _cells(wrapper, old, new)) or "__code__" in wrapper.__code__.co_names:
        raise NotUnderstood("its decorator is not understood")
    return _copy(wrapper, wrapper.__code__, replaced)


def known_as(wrapper: FunctionType, old: object, new: object) -> FunctionType:
    """A wrapper may know itself, to ask whether it is the class's method."""
    return _copy(wrapper, wrapper.__code__, _cells(wrapper, old, new))
