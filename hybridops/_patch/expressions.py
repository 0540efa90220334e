"""Changes a method's expressions so that their calls and adds go through a Frame.

    self.bn(out)       frame.call(line, frame.reading(self, "bn", line).bn, out)
    skip / 2           frame.operand(skip, line) / 2
    out.mean()         frame.flush(...) or frame.value(out, ...).mean()

So a variable may hold a `Waiting` in place of a tensor. Only the last read of the variable passes
that on; any other read asks for its `value`. Whatever could run the user's code, as an attribute or
an operator can, first shows the frame its operands. All else has a `flush` before it.
"""

import abc
import ast
import builtins
from pathlib import PurePath
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor

from hybridops._patch import liveness, rules, views
from hybridops._patch.liveness import Names

FRAME = "_hybridops_frame"

# These run no code by themselves, or stand only inside an expression that has a flush before it.
_INERT = {"Name", "Constant", "Tuple", "List", "Lambda", "Slice", "FormattedValue", "Interpolation"}

_Node = TypeVar("_Node", bound=ast.AST)


def on_frame(method: str, origin: ast.AST, *arguments: Any) -> ast.Call:
    callee = ast.Attribute(ast.Name(FRAME, ast.Load()), method, ast.Load())
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(ast.copy_location(callee, origin), nodes, []), origin)


def _root(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


class Expressions(abc.ABC):
    """Rewrites the expressions of one function."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self._file, self._module = PurePath(code.co_filename).name, code.co_varnames[0]
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._builtins = vars(builtins).keys() - self._locals - function.__globals__.keys()
        # The variables that may hold a Waiting; those that this statement reads for the last time.
        self._lazy: Names = frozenset()
        self._spent: Names = frozenset()
        # Each `name` of a `self.name(...)` that goes through the frame.
        self.called: set[str] = set()

    @abc.abstractmethod
    def _statements(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        """Those inside a statement that is not understood."""

    def _where(self, node: Any) -> str:
        return f"{self._file}:{node.lineno}"

    def _flush(self, node: ast.AST) -> ast.Call:
        return on_frame("flush", node, f"{self._where(node)} is not understood")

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
        return node.id in self._spent if isinstance(node, ast.Name) else type(node) is ast.Call

    def _is_routed(self, call: ast.Call) -> bool:
        """Whether the callee may be a module, or a function that has a rule."""
        if not call.args or isinstance(call.args[0], ast.Starred):
            return False
        callee, root = call.func, _root(call.func)
        if isinstance(root, ast.Name) and root.id not in self._locals:
            name = callee.attr if isinstance(callee, ast.Attribute) else root.id
            return name in rules.FUNCTION_NAMES
        if not isinstance(callee, ast.Attribute):
            return True
        if isinstance(callee.value, ast.Name) and callee.value.id == self._module:
            return True
        return not any(hasattr(kind, callee.attr) for kind in (Tensor, list, dict, set, str))

    def _may_wait(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name, ast.Load()):
                return name in self._lazy
            case ast.BinOp(left, ast.Add(), right) | ast.IfExp(_, left, right):
                return self._may_wait(left) or self._may_wait(right)
            case ast.Call(ast.Attribute(receiver, name), _, []) if name in rules.METHODS:
                return self._may_wait(receiver) or self._is_routed(node)
        return isinstance(node, ast.Call) and self._is_routed(node)

    def _lazily(self, node: ast.expr) -> ast.expr:
        """An expression that may give a Waiting, to which nothing else refers."""
        if not self._may_wait(node):
            return self._forced(node)
        match node:
            case ast.Name(name) if name not in self._spent:
                reason = f"its result is read at {self._where(node)}, and may be read again"
                return on_frame("value", node, node, reason)
            case ast.IfExp(test, body, orelse):
                parts = self._guarded("container", test), self._lazily(body), self._lazily(orelse)
                return ast.copy_location(ast.IfExp(*parts), node)
            case ast.BinOp(left, _, right):
                spent = self._is_spent(left), self._is_spent(right)
                return on_frame("add", node, self._lazily(left), self._lazily(right), *spent)
            case ast.Call(ast.Attribute(receiver, name), arguments, []) if (
                name in rules.METHODS and self._may_wait(receiver)
            ):
                rest = map(self._forced, arguments)
                return on_frame("method", node, self._lazily(receiver), name, *rest)
            case ast.Call(callee, [first, *others], keywords):
                if isinstance(callee, ast.Attribute) and ast.unparse(callee.value) == self._module:
                    self.called.add(callee.attr)
                given = self._forced(callee), self._lazily(first), *map(self._forced, others)
                call = on_frame("call", node, self._where(node), *given)
                call.keywords = [self._keyword(each) for each in keywords]
                return call
        return node

    def _forced(self, node: ast.expr) -> ast.expr:
        """An expression that gives what the original does."""
        if self._may_wait(node):
            operand = node if isinstance(node, ast.Name) else self._lazily(node)
            return on_frame("value", node, operand, f"its result is needed at {self._where(node)}")
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self._inside(node)
        if (
            pure := self._call(node) if isinstance(node, ast.Call) else self._pure(node)
        ) is not None:
            return ast.copy_location(pure, node)
        return ast.copy_location(
            ast.BoolOp(ast.Or(), [self._flush(node), self._inside(node)]), node
        )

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
        owner = self._forced(node.value)
        reading = on_frame("reading", node, owner, node.attr, self._where(node))
        if not isinstance(owner, ast.Name):
            return reading
        waiting = ast.Attribute(ast.Name(FRAME, ast.Load()), "waiting", ast.Load())
        return ast.IfExp(ast.Compare(waiting, [ast.Is()], [ast.Constant(None)]), owner, reading)

    def _pure(self, node: ast.expr) -> ast.expr | None:
        """The expression with its guards; or None, if no guard can tell that it is pure."""
        match node:
            case ast.Attribute(_, name) if not name.startswith("__"):  # those may be mangled
                node.value = self._reading(node)
            case ast.Subscript(value, index):
                node.value, node.slice = self._guarded("container", value), self._index(index)
            case ast.Starred(value):
                node.value = self._guarded("container", value)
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
            case _:
                return self._inside(node) if type(node).__name__ in _INERT else None
        return node

    def _call(self, node: ast.Call) -> ast.expr | None:
        """The same for a call that is not routed."""
        match self._builtin_of(node), node:
            case "isinstance" | "super", _:
                return self._inside(node)
            case "len", ast.Call(_, [sized]):
                node.args = [self._guarded("container", sized)]
            case "getattr" | "hasattr", ast.Call(_, [_, _, *_] as arguments):
                given = on_frame(
                    "looking_up", node, self._where(node), *map(self._forced, arguments)
                )
                node.args = [ast.Starred(given, ast.Load())]
            case None, ast.Call(ast.Attribute(tensor, name), others, keywords) if (
                name in views.METHODS
            ):
                node = on_frame(
                    "view", node, self._forced(tensor), name, *map(self._forced, others)
                )
                node.keywords = [self._keyword(each) for each in keywords]
                return ast.BoolOp(ast.Or(), [self._flush(node), node])
            case _:
                return None
        return node
