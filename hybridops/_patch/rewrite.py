"""Changes a method so that its calls and adds go through a Frame.

    out = self.bn(out)           out = frame.call(self.bn, out)
    out += skip                  out = frame.add_in_place(out, skip, True)
    self.seen = out.mean()       frame.flush(...)
                                 self.seen = frame.flush(...) or frame.value(out, ...).mean()

So a variable may hold a `Waiting` in place of a tensor. Only the last read of the variable passes
that on; any other read asks for its `value`. Whatever is not understood has a `flush` before it.
"""

import ast
import builtins
from pathlib import PurePath
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor

from hybridops._patch import liveness, rules
from hybridops._patch.liveness import Names
from hybridops._patch.source import NotUnderstood

FRAME = "_hybridops_frame"

_REFUSED = ast.Global, ast.Nonlocal, ast.ClassDef
_INTROSPECTING = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_HARMLESS_BUILTINS = {"getattr", "hasattr", "isinstance", "len", "super"}

_Node = TypeVar("_Node", bound=ast.AST)


def _frame(method: str, origin: ast.AST, *arguments: Any) -> ast.Call:
    callee = ast.Attribute(ast.Name(FRAME, ast.Load()), method, ast.Load())
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(ast.copy_location(callee, origin), nodes, []), origin)


def _root(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


class Rewrite:
    """Call it on the definition of `function`."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        if not code.co_argcount:
            raise NotUnderstood("it has no parameter for the module")
        if looking := _INTROSPECTING.intersection(code.co_names):
            raise NotUnderstood(f"it uses {min(looking)}")
        self._file, self._module = PurePath(code.co_filename).name, code.co_varnames[0]
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._builtins = vars(builtins).keys() - self._locals - function.__globals__.keys()
        # The variables that may hold a Waiting; those that this statement reads for the last time.
        self._lazy: Names = frozenset()
        self._spent: Names = frozenset()
        # Each `name` of a `self.name(...)` that goes through the frame.
        self.called: set[str] = set()

    def __call__(self, definition: ast.FunctionDef) -> None:
        nodes = list(ast.walk(definition))
        if any(isinstance(each, _REFUSED) for each in nodes):
            raise NotUnderstood("it has a global, nonlocal or class statement")
        targets = (each.target for each in nodes if isinstance(each, ast.comprehension))
        self._locals |= {n.id for each in targets for n in ast.walk(each) if type(n) is ast.Name}
        assigned = frozenset(filter(None, map(liveness.target_of, nodes)))
        self._lazy = assigned - liveness.captured(definition)
        definition.body = self._block(
            definition.body, frozenset(), frozenset(), returns_lazily=True
        )
        definition.args.kwonlyargs.append(ast.arg(FRAME))
        definition.args.kw_defaults.append(None)

    def _where(self, node: Any) -> str:
        return f"{self._file}:{node.lineno}"

    def _flush(self, node: ast.AST) -> ast.Call:
        return _frame("flush", node, f"{self._where(node)} is not understood")

    def _flushing(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Expr(self._flush(node)), node)

    def _block(
        self, statements: list[ast.stmt], live: Names, head: Names, returns_lazily: bool
    ) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        for each in reversed(statements):
            earlier = liveness.before([each], live, head)
            found[:0] = self._statement(each, live, head, returns_lazily)
            live = earlier
        return found

    def _statement(
        self, node: ast.stmt, live: Names, head: Names, returns_lazily: bool
    ) -> list[ast.stmt]:
        self._spent = frozenset()
        if isinstance(node, ast.If | ast.While | ast.For):
            inner = (live, head)
            if not isinstance(node, ast.If):
                inner = (liveness.at_head(node, live, head),) * 2
            if isinstance(node, ast.For):
                node.target, node.iter = self._forced(node.target), self._forced(node.iter)
            else:
                node.test = self._forced(node.test)
            node.body = self._block(node.body, *inner, returns_lazily)
            node.orelse = self._block(node.orelse, live, head, returns_lazily)
            return [node]
        if isinstance(node, ast.With):
            # It may set the mode of autograd or of autocast, so nothing waits past its edges.
            node.items = [self._inside(item) for item in node.items]
            node.body = [*self._block(node.body, live, head, False), self._flushing(node)]
            return [self._flushing(node), node]
        if isinstance(node, ast.Try | ast.TryStar | ast.Match):
            return self._opaque(node)

        target = liveness.target_of(node)
        later = frozenset() if isinstance(node, ast.Return) else live.difference([target])
        self._spent = frozenset(n for n, k in liveness.reads(node).items() if k == 1) - later
        if isinstance(node, ast.Return) and node.value:
            result = self._lazily(node.value)
            node.value = result if returns_lazily else _frame("finish", node, result)
        elif target in self._lazy and isinstance(node, ast.AugAssign):
            operands = ast.Name(target, ast.Load()), self._lazily(node.value)
            value = _frame("add_in_place", node, *operands, self._is_spent(node.value))
            return [ast.copy_location(ast.Assign([node.target], value), node)]
        elif target and isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            node.value = (self._lazily if target in self._lazy else self._forced)(node.value)
        elif not isinstance(node, ast.Pass):
            return self._opaque(node)
        return [node]

    def _opaque(self, node: ast.stmt) -> list[ast.stmt]:
        """Nothing waits before, between or after its statements."""
        found = [self._flushing(node)]
        match node:
            case ast.AugAssign(target=ast.Name(name)) if name in self._lazy:
                value = _frame("value", node, ast.Name(name, ast.Load()), None)
                assignment = ast.Assign([ast.Name(name, ast.Store())], value)
                found.append(ast.copy_location(assignment, node))
        return [*found, self._inside(node)]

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
                setattr(node, name, [new for each in value for new in self._opaque(each)])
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
                return _frame("value", node, node, reason)
            case ast.IfExp(test, body, orelse):
                parts = self._forced(test), self._lazily(body), self._lazily(orelse)
                return ast.copy_location(ast.IfExp(*parts), node)
            case ast.BinOp(left, _, right):
                spent = self._is_spent(left), self._is_spent(right)
                return _frame("add", node, self._lazily(left), self._lazily(right), *spent)
            case ast.Call(ast.Attribute(receiver, name), arguments, []) if (
                name in rules.METHODS and self._may_wait(receiver)
            ):
                rest = map(self._forced, arguments)
                return _frame("method", node, self._lazily(receiver), name, *rest)
            case ast.Call(callee, [first, *others], keywords):
                if isinstance(callee, ast.Attribute) and ast.unparse(callee.value) == self._module:
                    self.called.add(callee.attr)
                rest = map(self._forced, others)
                call = _frame("call", node, self._forced(callee), self._lazily(first), *rest)
                call.keywords = [self._inside(each) for each in keywords]
                return call
        return node

    def _forced(self, node: ast.expr) -> ast.expr:
        """An expression that gives what the original does."""
        if self._may_wait(node):
            operand = node if isinstance(node, ast.Name) else self._lazily(node)
            return _frame("value", node, operand, f"its result is needed at {self._where(node)}")
        if not isinstance(node, ast.Call):
            return self._inside(node)
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name in _HARMLESS_BUILTINS and name in self._builtins:
            return self._inside(node)
        return ast.copy_location(
            ast.BoolOp(ast.Or(), [self._flush(node), self._inside(node)]), node
        )
