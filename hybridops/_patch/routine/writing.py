"""Writes a list of calls out as a Python function.

    def routine(count, v0, v1, v2):
        v3 = c0(v0, v1, c1, c2)      # torch.conv2d(x, weight, None, (1, 1))
        v4 = c3(v3, inplace=c4)
        del v3
        return v4

A tensor is a variable, and every other value is a constant or is built from such. No text of the
user's enters the source.
"""

from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from hybridops._patch import purity
from hybridops._patch.routine.batching import Place


class Unwritable(Exception):
    """No function can be relied on to repeat the call."""


class _Line(NamedTuple):
    text: str
    reads: set[str]
    makes: Sequence[str]
    # Whether it can go, if nothing reads what it makes.
    is_idle: bool
    # Its text, if nothing later reads what it reads.
    as_last_reader: str = ""


class _Early(NamedTuple):
    """A call that comes first: as a `line` of its own, or by its `arguments` in a batch."""

    line: _Line
    arguments: Sequence[str]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("hybridops.") and not issubclass(kind, Module)


def _is_constant(value: Any) -> bool:
    """A closure or a bound method might hold a tensor."""
    if type(value) is slice:
        return all(map(_is_constant, (value.start, value.stop, value.step)))
    if type(value) is tuple:
        return all(map(_is_constant, value))
    if type(value) is FunctionType:
        return "<locals>" not in value.__qualname__
    if type(value) is BuiltinFunctionType:
        return not isinstance(value.__self__, Tensor)
    return type(value) in (*purity.INERT, type(Tensor.clone))


class Writer:
    """It keeps no tensor alive, so a call takes no more memory while it is being written."""

    def __init__(self, parameters: Sequence[object]) -> None:
        self._lines: list[_Line] = []
        self._early: dict[Place, list[_Early]] = {}
        self._constants: dict[str, Any] = {}
        self._tensors = WeakIdKeyDictionary()
        # Other objects that have a variable, by identity.
        self._objects: dict[int, tuple[str, object]] = {}
        self._count, self._reads = 0, set[str]()
        self._parameters = [self._variable_for(each) for each in parameters]

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self._tensors

    def is_given(self, tensor: Tensor) -> bool:
        return self._tensors.get(tensor) in self._parameters

    def alias(self, value: object, parameter: object) -> None:
        """The parameter stands for this object too."""
        self._objects.setdefault(id(value), (self._objects[id(parameter)][0], value))

    def call(self, function: Any, args: Any, kwargs: Any, result: Any, is_idle: bool) -> None:
        """`result` is a tensor, or a sequence in which each is one or is None."""
        given = [*map(self._text, args), *(f"{n}={self._text(e)}" for n, e in kwargs.items())]
        is_single = isinstance(result, Tensor)
        makes = [self._variable_for(each) for each in ([result] if is_single else result)]
        target = makes[0] if is_single else f"[{', '.join(makes)}]"
        self._add(f"{target} = {self._constant(function)}({', '.join(given)})", makes, is_idle)

    def call_first(self, place: Place, function: Any, args: Any, result: Tensor) -> None:
        self.call(function, args, {}, result, is_idle=False)
        early = _Early(self._lines.pop(), [*map(self._text, args)])
        self._reads = set()
        self._early.setdefault(place, []).append(early)

    def copy(self, function: Any, args: Any, result: Tensor) -> None:
        """A call whose first argument can be its result, unless that is read again."""
        self.call(function, args, {}, result, is_idle=False)
        # A view that was made without gradients could not be changed in place with them.
        alias = f"{self._tensors[result]} = {self._tensors[args[0]]}.detach()"
        self._lines[-1] = self._lines[-1]._replace(as_last_reader=alias)

    def count(self, counter: Tensor) -> None:
        self._add(f"count({self._text(counter)})")

    def function(self, name: str, result: object) -> Callable[..., Any]:
        """It takes `count`, and then the parameters. Each variable ends after its last use."""
        self._add(f"return {self._text(result)}")
        needed, body = {*self._parameters, *self._lines[-1].reads}, [self._lines[-1].text]
        for line in reversed([*self._first_lines(), *self._lines[:-1]]):
            if line.is_idle and needed.isdisjoint(line.makes):
                continue
            if ending := {*line.reads, *line.makes} - needed:
                body.append(f"del {', '.join(sorted(ending))}")
            body.append((line.reads <= ending and line.as_last_reader) or line.text)
            needed |= ending
        head = f"def routine(count, {', '.join(self._parameters)}):"
        source = "\n    ".join([head, *reversed(body)])
        exec(compile(source, f"<the routine of {name}>", "exec"), self._constants)
        routine: Callable[..., Any] = self._constants.pop("routine")
        return routine

    def _first_lines(self) -> Iterator[_Line]:
        for place in sorted(self._early, key=lambda each: each.depth):
            lines, arguments = zip(*self._early[place], strict=True)
            if place.batch is None or len(lines) == 1:
                yield from lines
                continue
            reads = {name for each in lines for name in each.reads}
            makes = [each.makes[0] for each in lines]
            columns = zip(*arguments, strict=True)
            given = (f"[{', '.join(each)}]" if each[0] in reads else each[0] for each in columns)
            text = f"{', '.join(makes)} = {self._constant(place.batch)}({', '.join(given)})"
            yield _Line(text, reads, makes, is_idle=False)

    def _add(self, text: str, makes: Sequence[str] = (), is_idle: bool = False) -> None:
        self._lines.append(_Line(text, self._reads, makes, is_idle))
        self._reads = set()

    def _variable_for(self, value: object) -> str:
        """A tensor that has one already, as after a change in place, goes on under the old one."""
        name, self._count = f"v{self._count}", self._count + 1
        if isinstance(value, Tensor):
            self._tensors.setdefault(value, name)
        elif value is not None:
            self._objects[id(value)] = name, value
        return name

    def _constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _read(self, name: str) -> str:
        self._reads.add(name)
        return name

    def _text(self, value: Any) -> str:
        """An expression that gives the like of this value at each call."""
        kind = type(value)
        if isinstance(value, Tensor) and self.knows(value):
            return self._read(self._tensors[value])
        if id(value) in self._objects:
            return self._read(self._objects[id(value)][0])
        if _is_constant(value):
            return self._constant(value)
        if kind is list:
            return f"[{', '.join(map(self._text, value))}]"
        if kind is dict:
            pairs = (f"{self._text(key)}: {self._text(each)}" for key, each in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is MethodType:
            return f"{self._constant(value.__func__)}.__get__({self._text(value.__self__)})"
        if kind is tuple or (_is_ours(kind) and issubclass(kind, tuple)):
            items = "".join(f"{self._text(each)}, " for each in value)
            return f"({items})" if kind is tuple else f"{self._constant(kind)}({items})"
        if _is_ours(kind):
            return self._read(self._rebuilt(value))
        raise Unwritable

    def _rebuilt(self, value: object) -> str:
        """An op that still waits, or one of its parts. They may refer to each other."""
        outer, self._reads = self._reads, set()
        name = self._variable_for(value)
        self._add(f"{name} = object.__new__({self._constant(type(value))})", [name])
        for field, each in vars(value).items():
            # A table of absorbers is told by its identity.
            text = self._constant(each) if field == "absorbers" else self._text(each)
            self._add(f"{self._read(name)}.{field} = {text}")
        self._reads = outer
        return name
