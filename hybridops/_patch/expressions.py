"""Changes a method's expressions so that their calls and arithmetic go through a Frame.

    self.bn(out)       frame.call(line, is_spent, frame.reading(self, "bn", line).bn, out)
    out * scale        frame.arithmetic(line, "mul", out, scale, which_are_spent)
    skip - 2           frame.operand(skip, line) - 2
    out.shape          frame.peeking(out, line).shape
    out.cos()          frame.make_way(...) or frame.hearing(frame.value(out, ...).cos)()

So a variable may hold a `Pending` in place of a tensor. Only the last read of the variable passes
that on; any other read asks for its `value`. Whatever could run the user's code, as an attribute or
an operator can, first shows the frame its operands. Before all else, the waiting ops run.
"""

import abc
import ast
import builtins
import copy
from collections import Counter
from pathlib import PurePath
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor

from hybridops._patch import liveness, patterns, purity, rules, views
from hybridops._patch.liveness import Names

FRAME = "_hybridops_frame"

# These run no code by themselves, or stand only inside an expression that has a flush before it.
_INERT = {"Name", "Constant", "Tuple", "List", "Lambda", "Slice", "JoinedStr", "Interpolation"}
_NO_TENSORS = ast.Tuple, ast.List, ast.JoinedStr
OPERATORS: dict[type, str] = {ast.Add: "add", ast.Mult: "mul", ast.Div: "div"}
PAIRING_BUILTINS = "enumerate", "zip"
_TENSOR_METHODS = purity.METHODS | purity.CHANGING_METHODS | views.METHODS
# The result of one of these methods may have its tensor's memory.
_ALIASING = purity.CHANGING_METHODS | views.METHODS | {"contiguous", "to", "type_as", "float"}
_ALIASING |= {"reshape", "flatten", "unsqueeze", "squeeze", "transpose", "permute", "detach"}

_Node = TypeVar("_Node", bound=ast.AST)


def on_frame(method: str, origin: ast.AST, *arguments: Any) -> ast.Call:
    callee = ast.Attribute(ast.Name(FRAME, ast.Load()), method, ast.Load())
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(ast.copy_location(callee, origin), nodes, []), origin)


def _waiting() -> ast.expr:
    return ast.Attribute(ast.Name(FRAME, ast.Load()), "waiting", ast.Load())


def _root(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


def _name_of(callee: ast.expr) -> str | None:
    match callee:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return None


def _peeks(node: ast.expr, x: ast.expr) -> Counter[str]:
    """The node's reads of the variable x, if none is of its values."""
    if isinstance(x, ast.Name) and patterns.only_peeks(node, x.id):
        return Counter({x.id: liveness.reads(node)[x.id]})
    return Counter()


class Expressions(abc.ABC):
    """Rewrites the expressions of one function."""

    def __init__(self, function: FunctionType, is_method: bool) -> None:
        code = function.__code__
        self._file = PurePath(code.co_filename).name
        self._module = code.co_varnames[0] if is_method else None
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._builtins = vars(builtins).keys() - self._locals - function.__globals__.keys()
        # The variables that may hold a Pending.
        self._lazy: Names = frozenset()
        # Those that no later statement reads, and how often this one does.
        self._last = Counter[str]()
        # As `escapes.inner_reads` gives them.
        self._inner_reads: dict[int, tuple[str, ...]] = {}
        # The global functions that a frame may enter, by name.
        self.helpers: dict[str, FunctionType] = {}
        # Each `name` of a `self.name(...)` that goes through the frame.
        self.called: set[str] = set()

    @abc.abstractmethod
    def _statements(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        """Those inside a statement that is not understood."""

    def _where(self, node: Any) -> str:
        return f"{self._file}:{node.lineno}"

    def _flush(self, node: ast.AST, method: str = "flush") -> ast.Call:
        return on_frame(method, node, f"{self._where(node)} is not understood")

    def _builtin_of(self, node: ast.expr) -> str | None:
        """The name, if this calls a builtin with nothing but plain positional arguments."""
        match node:
            case ast.Call(ast.Name(name), arguments, []) if name in self._builtins:
                return None if any(isinstance(each, ast.Starred) for each in arguments) else name
        return None

    def _inside(self, node: _Node) -> _Node:
        """Rewrites the parts of a node that is not understood itself."""

        def part(value: Any) -> Any:
            if isinstance(value, ast.expr):
                return self._forced(value)
            return self._inside(value) if isinstance(value, ast.AST) else value

        if isinstance(node, (*liveness.DEFERRED_SCOPES, ast.pattern)):
            return node
        for name, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(node, name, self._statements(value))
            elif name != "annotation":
                setattr(node, name, list(map(part, value)) if type(value) is list else part(value))
        return node

    def _is_spent(self, node: ast.expr) -> bool:
        """Whether this method makes no further use of the value."""
        if isinstance(node, ast.Name):
            return self._last[node.id] == 1
        match node:
            case ast.Call(ast.Attribute(x, name)) if name in _ALIASING and not self._is_global(x):
                return self._is_spent(x)
        return isinstance(node, ast.Call | ast.BinOp)

    def _is_global(self, node: ast.expr) -> bool:
        return isinstance(root := _root(node), ast.Name) and root.id not in self._locals

    def _is_routed(self, call: ast.Call) -> bool:
        """Whether the callee may be a module, or a function that has a rule."""
        if not call.args or isinstance(call.args[0], ast.Starred) or self._builtin_of(call):
            return False
        if self._is_global(callee := call.func):
            return _name_of(callee) in rules.FUNCTION_NAMES or ast.unparse(callee) in self.helpers
        if not isinstance(callee, ast.Attribute):
            return True
        if isinstance(callee.value, ast.Name) and callee.value.id == self._module:
            return True
        return not any(hasattr(kind, callee.attr) for kind in (Tensor, list, dict, set, str))

    def _may_wait(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name, ast.Load()):
                return name in self._lazy
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                operands = (e for e in (left, right) if not isinstance(e, ast.Constant))
                return not any(isinstance(e, _NO_TENSORS) for e in (left, right)) and any(operands)
            case ast.IfExp(_, left, right):
                return self._may_wait(left) or self._may_wait(right)
            case ast.Subscript(value, index, ast.Load()):
                return patterns.cut_of(index) is not None and self._may_wait(value)
        return isinstance(node, ast.Call) and (self._is_routed(node) or self._is_method(node))

    def _is_method(self, call: ast.Call) -> bool:
        """Whether it may be a tensor's method that has a rule."""
        match call:
            case ast.Call(ast.Attribute(x, name), arguments, keywords) if name in rules.METHODS:
                unpacks = ast.Starred in map(type, arguments) or not all(e.arg for e in keywords)
                is_local = isinstance(x, ast.Name) and x.id in self._locals - {self._module}
                is_derived = isinstance(x, ast.Call) and _name_of(x.func) in _TENSOR_METHODS
                starts = (is_local or is_derived) and name in rules.STARTING_METHODS
                return not unpacks and (starts or self._may_wait(x))
        return False

    def _lazily(self, node: ast.expr) -> ast.expr:
        """An expression that may give a Pending, to which nothing else refers."""
        if not self._may_wait(node):
            return self._chain(node) or self._forced(node)
        if (gating := self._gating(node)) is not None:
            return gating
        return self._routed(node)

    def _chain(self, node: ast.expr) -> ast.expr | None:
        """Pure methods on a call's result. Whatever else that call leaves waiting can go on."""
        match node:
            case ast.Call(ast.Attribute(ast.Call())):
                return self._listed(node, leads=True)
        return None

    def _gating(self, node: ast.expr) -> ast.expr | None:
        if (found := patterns.self_gating(node)) is None:
            return None
        x, activation, sigmoid = found
        if (
            x.id not in self._lazy
            or self._last[x.id] != 2
            or (sigmoid and not self._is_global(sigmoid))
        ):
            return None
        function = sigmoid and self._forced(copy.deepcopy(sigmoid))
        test = on_frame("gates_itself", node, x, activation, function)
        return ast.copy_location(ast.IfExp(test, x, self._routed(node)), node)

    def _routed(self, node: ast.expr) -> ast.expr:
        line = self._where(node)
        match node:
            case ast.Name() if not self._is_spent(node):
                reason = f"its result is read at {line}, and may be read again"
                return on_frame("read_again", node, node, reason, self._inner_reads.get(id(node)))
            case ast.IfExp(test, body, orelse):
                parts = self._guarded("container", test), self._lazily(body), self._lazily(orelse)
                return ast.copy_location(ast.IfExp(*parts), node)
            case ast.BinOp(left, op, right):
                # The right operand has looked at the left one before the operator runs.
                last, self._last = self._last, self._last - _peeks(right, left)
                spent = self._is_spent(left), self._is_spent(right)
                operands, self._last = (self._lazily(left), self._lazily(right)), last
                return on_frame("arithmetic", node, line, OPERATORS[type(op)], *operands, spent)
            case ast.Subscript(value, index) if cut := patterns.cut_of(index):
                axis, end = cut
                return on_frame("cut", node, line, self._lazily(value), axis, self._index(end))
            case ast.Call(ast.Attribute(x, name), arguments, keywords) if self._is_method(node):
                receiver = self._is_spent(x), self._lazily(x), name
                call = on_frame("method", node, line, *receiver, *map(self._forced, arguments))
                call.keywords = [self._keyword(each) for each in keywords]
                return call
            case ast.Call(callee, [first, *others], keywords):
                if isinstance(callee, ast.Attribute) and ast.unparse(callee.value) == self._module:
                    self.called.add(callee.attr)
                start = line, self._is_spent(first), self._forced(callee), self._lazily(first)
                call = on_frame("call", node, *start, *map(self._forced, others))
                call.keywords = [self._keyword(each) for each in keywords]
                return call
        return node

    def _forced(self, node: ast.expr) -> ast.expr:
        """An expression that gives what the original does."""
        if self._may_wait(node):
            reason = f"its result is needed at {self._where(node)}"
            if isinstance(node, ast.Name):
                return on_frame("value", node, node, reason)
            return on_frame("needed", node, _waiting(), self._lazily(node), reason)
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self._inside(node)
        if (
            pure := self._call(node) if isinstance(node, ast.Call) else self._pure(node)
        ) is not None:
            return ast.copy_location(pure, node)
        if not isinstance(node, ast.Call):
            return ast.copy_location(
                ast.BoolOp(ast.Or(), [self._flush(node), self._inside(node)]), node
            )
        node.func = on_frame("hearing", node, self._forced(node.func))
        node.args = list(map(self._forced, node.args))
        node.keywords = list(map(self._keyword, node.keywords))
        return ast.copy_location(ast.BoolOp(ast.Or(), [self._flush(node, "make_way"), node]), node)

    def _keyword(self, node: ast.keyword) -> ast.keyword:
        node.value = (
            self._forced(node.value) if node.arg else self._guarded("container", node.value)
        )
        return node

    def _guarded(self, guard: str, node: ast.expr) -> ast.expr:
        """The same as `_forced`, shown to this method of the frame before it is used."""
        match node:
            case ast.Constant() | ast.UnaryOp(ast.Not()) | ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return self._forced(node)
        return on_frame(guard, node, self._forced(node), self._where(node))

    def _index(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Tuple(parts):
                node.elts = list(map(self._index, parts))
            case ast.Slice(lower, upper, step):
                node.lower, node.upper, node.step = (
                    e and self._index(e) for e in (lower, upper, step)
                )
            case ast.Starred(value):
                node.value = self._guarded("operand", value)
            case _:
                return self._guarded("operand", node)
        return node

    def _reading(self, node: ast.Attribute) -> ast.expr:
        """The object whose attribute is read. Most reads come while nothing waits, and are free."""
        owner = self._owner_of(node)
        reading = on_frame("reading", node, owner, node.attr, self._where(node))
        if not isinstance(owner, ast.Name):
            return reading
        return ast.IfExp(_waiting(), reading, owner)

    def _owner_of(self, node: ast.Attribute) -> ast.expr:
        owner = node.value
        if node.attr in purity.PEEKS and isinstance(owner, ast.Name) and owner.id in self._lazy:
            return on_frame("peeking", node, owner, self._where(node))
        return self._forced(owner)

    def _pure(self, node: ast.expr) -> ast.expr | None:
        """The expression with its guards; or None, if no guard can tell that it is pure."""
        match node:
            case ast.Attribute(_, name) if name == "__call__" or not name.startswith("__"):
                node.value = self._reading(node)
            case ast.Subscript(value, index):
                node.value, node.slice = self._guarded("container", value), self._index(index)
            case ast.Starred(value):
                node.value = self._guarded("container", value)
            case ast.FormattedValue(value, _, specification):
                node.value = self._guarded("operand", value)
                node.format_spec = specification and self._forced(specification)
            case ast.BinOp(left, _, right):
                node.left, node.right = (self._guarded("operand", each) for each in (left, right))
            case ast.UnaryOp(op, value):
                node.operand = self._guarded(
                    "container" if type(op) is ast.Not else "operand", value
                )
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return self._inside(node)
            case ast.Compare(left, _, others):
                node.left, *node.comparators = (
                    self._guarded("operand", e) for e in (left, *others)
                )
            case ast.BoolOp(_, values):
                node.values = [self._guarded("container", each) for each in values]
            case ast.IfExp(test, body, orelse):
                node.test = self._guarded("container", test)
                node.body, node.orelse = self._forced(body), self._forced(orelse)
            case ast.Set(items):
                node.elts = list(map(self._index, items))
            case ast.Dict(keys, values) if all(keys):
                node.keys = [each and self._guarded("operand", each) for each in keys]
                node.values = list(map(self._forced, values))
            case ast.ListComp(item, loops) if self._guard_loops(loops):
                node.elt = self._forced(item)
            case ast.DictComp(key, value, loops) if self._guard_loops(loops):
                node.key, node.value = self._guarded("operand", key), self._forced(value)
            case _:
                return self._inside(node) if type(node).__name__ in _INERT else None
        return node

    def _guard_loops(self, loops: list[ast.comprehension]) -> bool:
        """Rewrites those of a comprehension, if it can."""
        if not all(self._unpacks_plainly(each) for each in loops):
            return False
        for each in loops:
            each.iter = self._guarded("container", each.iter)
            each.ifs = [self._guarded("container", test) for test in each.ifs]
        return True

    def _unpacks_plainly(self, loop: ast.For | ast.comprehension) -> bool:
        """Whether its target is a name, or names for the parts of what is known to be a tuple."""
        match loop.target, loop.iter:
            case ast.Name(), _:
                return True
            case ast.Tuple(names), ast.Call(ast.Name(maker) | ast.Attribute(_, maker)):
                pairs = maker == "items" or (maker in PAIRING_BUILTINS and maker in self._builtins)
                return pairs and all(isinstance(each, ast.Name) for each in names)
        return False

    def _call(self, node: ast.Call) -> ast.expr | None:
        """The same for a call that is not routed."""
        match self._builtin_of(node), node:
            case "super", ast.Call(_, []) if self._module and "__class__" in self._locals:
                # In torch 2.11, Dynamo finds these by itself only where an attribute follows.
                node.args = [ast.Name(each, ast.Load()) for each in ("__class__", self._module)]
            case "isinstance" | "super", _:
                return self._inside(node)
            case "tuple" | "list", ast.Call(_, [ast.Call() as pairs]) if (
                self._builtin_of(pairs) == "zip"
            ):
                pairs.args = [self._guarded("container", each) for each in pairs.args]
            case "len" | "tuple" | "list", ast.Call(_, [sized]):
                node.args = [self._guarded("container", sized)]
            case "getattr" | "hasattr", ast.Call(_, [_, _, *_] as arguments):
                given = on_frame(
                    "looking_up", node, self._where(node), *map(self._forced, arguments)
                )
                node.args = [ast.Starred(given, ast.Load())]
            case name, _ if name in purity.BUILTINS:
                node.args = list(map(self._index, node.args))
            case _, ast.Call(
                ast.Attribute(ast.Name() as items, "append" | "insert") as callee,
                [*places, item],
                [],
            ):
                line = self._where(node)
                callee.value = on_frame("storing", node, self._forced(items), False, line)
                node.args = [*map(self._index, places), self._forced(item)]
            case _:
                return self._listed(node)
        return node

    def _listed(self, node: ast.Call, leads: bool = False) -> ast.expr | None:
        """The same for a function or a method that purity.py may know."""
        callee, name, line = node.func, _name_of(node.func), self._where(node)
        if any(each.arg in (None, "out") for each in node.keywords):
            return None
        first: list[ast.expr] = []
        if self._is_global(callee) and name in purity.FUNCTION_NAMES:
            node.func = on_frame("calling", node, self._forced(callee), line)
        elif isinstance(callee, ast.Attribute) and name in _TENSOR_METHODS:
            guard = "changing" if name in purity.CHANGING_METHODS else "receiving"
            may_wait = self._may_wait(callee.value)
            x = self._lazily(callee.value) if leads else self._owner_of(callee)
            if leads and may_wait:
                x = on_frame("value", node, x, f"its result is needed at {line}")
            callee.value = on_frame(guard, node, x, line)
            if name in views.METHODS:
                node.func, first = on_frame("view", node).func, [callee.value, ast.Constant(name)]
        else:
            return None
        node.args = [*first, *map(self._index, node.args)]
        for each in node.keywords:
            each.value = self._guarded("operand", each.value)
        return node
