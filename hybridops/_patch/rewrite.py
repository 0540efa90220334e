"""Changes a method's statements so that an op can wait across them.

    out += skip            out = frame.arithmetic(line, "add_", out, skip, which_are_spent)
    for each in layers:    for each in frame.iterating(layers, doubts, line):
        ...                    ...
                               frame.turning(doubts)
    self.seen = out        frame.flush(...)
                           self.seen = frame.value(out, ...)

Nothing waits before a statement that is not understood.
"""

import ast
from collections import Counter
from types import FunctionType

from hybridops._patch import escapes, liveness, patterns
from hybridops._patch.expressions import FRAME, OPERATORS, PAIRING_BUILTINS, Expressions, on_frame
from hybridops._patch.liveness import Names
from hybridops._patch.source import NotUnderstood

_REFUSED = ast.Global, ast.Nonlocal, ast.ClassDef
_INTROSPECTING = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


def _unpack_in_body(loop: ast.For) -> None:
    """`for i, (a, b) in ...` gets `a, b = item` as its first statement, which can be guarded."""
    match loop.target:
        case ast.Tuple([*_, ast.Tuple() as last] as parts):
            name = f"_hybridops_item_{loop.lineno}"
            parts = [*parts[:-1], ast.Name(name, ast.Store())]
            loop.target = ast.copy_location(ast.Tuple(parts, ast.Store()), last)
            unpacking = ast.Assign([last], ast.copy_location(ast.Name(name, ast.Load()), last))
            loop.body.insert(0, ast.copy_location(unpacking, last))


class Rewrite(Expressions):
    """Call it on the definition of `function`."""

    def __init__(self, function: FunctionType, is_method: bool = True) -> None:
        code = function.__code__
        if is_method and not code.co_argcount:
            raise NotUnderstood("it has no parameter for the module")
        if looking := _INTROSPECTING.intersection(code.co_names):
            raise NotUnderstood(f"it uses {min(looking)}")
        super().__init__(function, is_method)
        self._function, self._is_a_method = function, is_method

    def __call__(self, definition: ast.FunctionDef) -> None:
        nodes = list(ast.walk(definition))
        if any(isinstance(each, _REFUSED) for each in nodes):
            raise NotUnderstood("it has a global, nonlocal or class statement")
        targets = (each.target for each in nodes if isinstance(each, ast.comprehension))
        self._locals |= {n.id for each in targets for n in ast.walk(each) if type(n) is ast.Name}
        first = patterns.input_of(definition, self._is_a_method)
        assigned = frozenset(filter(None, [first, *map(liveness.target_of, nodes)]))
        self._lazy = assigned - liveness.captured(definition)
        self._inner_reads = escapes.inner_reads(definition, self._lazy, self._module)
        found = patterns.helpers_of(self._function, definition, self._is_a_method)
        self.helpers = {name: each for name, each in found.items() if name not in self._locals}
        body = self._block(definition.body, frozenset(), frozenset(), returns_lazily=True)
        definition.body = [*self._opening(definition, first), *body]
        definition.args.kwonlyargs.append(ast.arg(FRAME))
        definition.args.kw_defaults.append(None)

    def _opening(self, definition: ast.FunctionDef, first: str | None) -> list[ast.stmt]:
        """The caller may pass a Pending as the first argument, which only a lazy name can hold."""
        rest = definition.args.vararg
        name = first or (rest.arg if rest else None)
        if name is None or (first and first in self._lazy):
            return []
        reason = f"its result is needed at {self._where(definition)}"
        value = on_frame(
            "value" if first else "values", definition, ast.Name(name, ast.Load()), reason
        )
        return [ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), definition)]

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
        self._last = Counter()
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
            return [node]
        if isinstance(node, ast.While | ast.For):
            return self._loop(node, live, head, returns_lazily)
        if isinstance(node, ast.If):
            node.test = self._guarded("container", node.test)
            node.body = self._block(node.body, live, head, returns_lazily)
            node.orelse = self._block(node.orelse, live, head, returns_lazily)
            return [node]
        if isinstance(node, ast.With):
            # It may set the mode of autograd or of autocast, so nothing waits past its edges.
            node.items = [self._inside(item) for item in node.items]
            node.body = [*self._block(node.body, live, head, False), self._flushing(node)]
            return [self._flushing(node), node, self._flushing(node)]
        if isinstance(node, ast.Try | ast.TryStar | ast.Match):
            return self._opaque(node)

        target = liveness.target_of(node)
        later = frozenset() if isinstance(node, ast.Return) else live.difference([target])
        self._last = Counter({n: k for n, k in liveness.reads(node).items() if n not in later})
        if isinstance(node, ast.Return) and node.value:
            result = self._lazily(node.value)
            node.value = result if returns_lazily else on_frame("finish", node, result)
        elif target in self._lazy and isinstance(node, ast.AugAssign):
            kind, spent = f"{OPERATORS[type(node.op)]}_", (True, self._is_spent(node.value))
            operands = ast.Name(target, ast.Load()), self._lazily(node.value)
            value = on_frame("arithmetic", node, self._where(node), kind, *operands, spent)
            return [ast.copy_location(ast.Assign([node.target], value), node)]
        elif target and isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            node.value = (self._lazily if target in self._lazy else self._forced)(node.value)
        else:
            return self._other(node)
        return [node]

    def _other(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Expr(value):
                node.value = self._forced(value)
            case ast.Assert(test, message):
                node.test = self._guarded("container", test)
                node.msg = message and self._forced(message)
            case ast.Assign([ast.Tuple(names)], value) if all(type(e) is ast.Name for e in names):
                node.value = self._guarded("container", value)
            case ast.Assign(
                [ast.Subscript(ast.Name(), ast.Name() | ast.Constant()) as item], value
            ) | ast.AugAssign(
                ast.Subscript(ast.Name(), ast.Name() | ast.Constant()) as item,
                _,
                ast.Constant() as value,
            ):
                items, counts = self._forced(item.value), isinstance(node, ast.AugAssign)
                item.value = on_frame("storing", node, items, counts, self._where(node))
                item.slice, node.value = self._index(item.slice), self._stored(value)
            case _ if not isinstance(node, ast.Pass):
                return self._opaque(node)
        return [node]

    def _stored(self, node: ast.expr) -> ast.expr:
        """A variable that is stored may have further readers, to which a fork is of use."""
        if not (isinstance(node, ast.Name) and self._may_wait(node)):
            return self._forced(node)
        reason = f"its result is needed at {self._where(node)}"
        return on_frame("value", node, self._routed(node), reason)

    def _loop(
        self, node: ast.For | ast.While, live: Names, head: Names, returns_lazily: bool
    ) -> list[ast.stmt]:
        """`break` and `continue` have a flush before them, like all that is not understood."""
        if isinstance(node, ast.For):
            _unpack_in_body(node)
        inner, start, turn = liveness.at_head(node, live, head), list[ast.stmt](), list[ast.stmt]()
        if isinstance(node, ast.While):
            node.test = self._guarded("container", node.test)
        elif self._unpacks_plainly(node):
            name = f"_hybridops_doubts_{node.lineno}"
            doubts, empty = ast.Name(name, ast.Load()), ast.List([], ast.Load())
            start = [ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], empty), node)]
            node.iter = self._iterable(node.iter, doubts)
            turn = [ast.copy_location(ast.Expr(on_frame("turning", node, doubts)), node)]
        else:
            node.target, node.iter = self._inside(node.target), self._forced(node.iter)
            start, turn = [self._flushing(node)], [self._flushing(node)]
        # To return closes the iterator, which may be a generator.
        lazily = returns_lazily and isinstance(node, ast.While)
        node.body = self._block(node.body, inner, inner, lazily) + turn
        node.orelse = self._block(node.orelse, live, head, returns_lazily)
        return [*start, node]

    def _iterable(self, node: ast.expr, doubts: ast.Name) -> ast.expr:
        match node:
            case ast.Call(ast.Name(name), arguments) if (
                name in PAIRING_BUILTINS and name in self._builtins
            ) and not any(isinstance(each, ast.Starred) for each in arguments):
                node.args = [self._iterable(each, doubts) for each in arguments]
                node.keywords = [self._keyword(each) for each in node.keywords]
                return node
        return on_frame("iterating", node, self._forced(node), doubts, self._where(node))

    def _opaque(self, node: ast.stmt) -> list[ast.stmt]:
        """Nothing waits before, between or after its statements."""
        found = [self._flushing(node)]
        match node:
            case ast.AugAssign(target=ast.Name(name)) if name in self._lazy:
                value = on_frame("value", node, ast.Name(name, ast.Load()), None)
                assignment = ast.Assign([ast.Name(name, ast.Store())], value)
                found.append(ast.copy_location(assignment, node))
        return [*found, self._inside(node)]

    def _statements(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        return [new for each in nodes for new in self._opaque(each)]
