"""What a watch has found so far: whether a call is pure, and on what it depends.

The signature has all that the module and its arguments hold, and their classes. What the code reads
besides, such as a global variable, goes into its `Premises`.
"""

import dis
import functools
import inspect
import operator
from collections.abc import Sequence
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor
from torch.nn import Module

from hybridops._patch import purity, rules
from hybridops._patch.routine.listening import Listener
from hybridops._patch.routine.memory import ABSENT, Premises
from hybridops._runtime.torch_private import stored

_PARTS = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


def _is_fixed(value: Any) -> bool:
    """Whether pure code can learn no more of it than its identity tells."""
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    if type(value) in (MethodType, BuiltinFunctionType):
        return _is_fixed(value.__self__)
    if type(value) in purity.INERT or type(value) is range:
        return True
    if isinstance(value, purity.SCALARS) or hasattr(type(value), "__float__"):
        return False  # such as a number of numpy's, whose address the next one may get
    is_open = purity.is_transparent(type(value)) or type(value) is MemberDescriptorType
    return not (is_open or isinstance(value, Module | Tensor))


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> set[str]:
    """Before Python 3.12, a comprehension has a code object of its own."""
    inner = (_globals_in(each) for each in code.co_consts if type(each) is CodeType)
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*inner)


class Findings:
    """A watch `is_over` early if it only had to see how an input that waits is run."""

    is_over = False

    def __init__(
        self, listener: Listener, others: Sequence[object], callables: Sequence[object]
    ) -> None:
        """Of the `others`, the signature has only addresses; of the `callables`, attributes too."""
        self.listener, self.premises = listener, Premises()
        self._callables = set(map(id, callables))
        self._functions: set[FunctionType] = set()
        self._answers: list[tuple[object, str]] = []
        self.premises.held += [each for each in others if type(each) in purity.VALUES]
        # Pure code can look into a view of a dict, but never into a subclass of Tensor.
        self.require(all(_is_fixed(each) or isinstance(each, Tensor) for each in others))

    @property
    def is_open(self) -> bool:
        return self.listener.is_sure and not self.is_over

    def require(self, condition: object) -> None:
        if not (condition or self.is_over):
            self.listener.doubt()

    def is_described(self, value: object) -> bool:
        """Whether the signature has its class and its attributes."""
        return isinstance(value, Module) or id(value) in self._callables

    def note_code(self, body: Any) -> None:
        """What it reads besides its arguments. Its caller sees to it that it is not changed."""
        function = body.__func__ if type(body) is MethodType else body
        code, named = function.__code__, function.__kwdefaults__ or {}
        values = [self.premises.add(function.__globals__, name) for name in _globals_in(code)]
        values += [self.premises.add(named, name) for name in named]
        self.premises.held.append(function)
        self.require(_is_fixed((*values, function.__defaults__)))
        self.require(set(code.co_freevars) <= {"__class__"})

    def note_function(self, function: FunctionType) -> None:
        """It must keep its code and its defaults."""
        if function not in self._functions:
            self._functions.add(function)
            parts = _PARTS(function)
            self.premises.checks.add(lambda: all(map(operator.is_, _PARTS(function), parts)))

    def note_partial(self, partial: "functools.partial[Any]") -> None:
        options = partial.keywords.copy()
        self.premises.held.append(partial)
        self.premises.checks.add(lambda: partial.keywords == options)
        is_plain = all(type(each) in purity.VALUES for each in options.values())
        self.require(is_plain and rules.kind_of_function(partial.func))

    def note_signature(self, callee: Any, signature: inspect.Signature) -> None:
        """The code may go on to ask for the names of its parameters."""
        function: Any = callee.__func__ if type(callee) is MethodType else callee
        self.require(type(function) is FunctionType and not vars(function))
        if self.is_open:
            self.note_function(function)
            for name in ("__wrapped__", "__signature__"):
                self.premises.add(vars(function), name)
            self._answers += (signature, "parameters"), (signature.parameters, "keys")

    def is_answered(self, x: Any, name: str) -> bool:
        """Whether a noted signature tells this attribute."""
        return any(x is owner and name == known for owner, known in self._answers)

    def is_settled(self, x: Any, name: str) -> bool:
        """Whether the signature and the premises tell the value of a plain attribute."""
        if self.is_described(x):
            held = stored(x, name, ABSENT) if isinstance(x, Module) else vars(x).get(name, ABSENT)
            return held is not ABSENT or _is_fixed(inspect.getattr_static(type(x), name, None))
        if isinstance(x, Tensor):
            return hasattr(Tensor, name) and not name.startswith("_")
        if isinstance(x, ModuleType):
            return (value := self.premises.add(vars(x), name)) is not ABSENT and _is_fixed(value)
        if type(x) is super:
            return type(getattr(x, name, None)) is MethodType
        return type(x) in purity.SCALARS or purity.is_transparent(type(x))
