"""Which values no other code can get hold of, and so put a hook on or ask the gradient of.

An op that makes a value along the way, as a norm does the sum before it, leaves that value's
gradient without the op's own part. So does a product that reads a narrow copy in its place. The
value must therefore go to one call at most, which is that op's. Arithmetic may read it freely,
because that gives a new tensor.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence

from hybridops._patch import liveness, purity
from hybridops._patch.liveness import Names

_MANY = 2
_Block = list[ast.stmt]


def _handed_on(node: ast.AST, names: Names) -> int:
    """How often it reads one of the variables for more than arithmetic, or a look at its shape."""
    match node:
        case ast.Name(name, ast.Load()):
            return name in names
        case ast.Attribute(ast.Name(), attribute) if attribute in purity.PEEKS:
            return 0
        case ast.IfExp(test, body, orelse):
            return _handed_on(test, names) + max(_handed_on(e, names) for e in (body, orelse))
        case ast.AugAssign(ast.Name(name)) if name in names:
            return _MANY
    parts = ast.iter_child_nodes(node)
    if isinstance(node, ast.BinOp | ast.AugAssign):
        parts = (each for each in parts if not isinstance(each, ast.Name))
    repeats = isinstance(node, ast.For | ast.While | ast.ListComp | ast.SetComp | ast.DictComp)
    return sum(_handed_on(each, names) for each in parts) * (1 + repeats)


class _Follower:
    """It takes each of the `optional` layers to be `absent`, if that would be handed the value."""

    def __init__(self, optional: Mapping[str, str]) -> None:
        self._optional, self.absent = optional, set[str]()

    def follow(self, statements: Sequence[ast.stmt], names: Names, count: int) -> tuple[Names, int]:
        """The variables that may hold the value after these, and how often it was handed on."""
        for each in statements:
            if not names or count >= _MANY:
                break
            match each:
                case ast.Assign([ast.Name(alias)], ast.Name(name)) if name in names:
                    names |= {alias}
                case ast.If():
                    names, count = self._branch(each, names, count + _handed_on(each.test, names))
                case ast.Return():
                    return frozenset(), count + _handed_on(each, names)
                case _:
                    count += _handed_on(each, names)
                    names -= {liveness.target_of(each)}
        return names, count

    def _branch(self, node: ast.If, names: Names, count: int) -> tuple[Names, int]:
        then, otherwise = (self.follow(each, names, count) for each in (node.body, node.orelse))
        if then[1] > count and (layer := self._optional.get(ast.unparse(node.test))):
            self.absent.add(layer)
            return otherwise
        return then[0] | otherwise[0], max(then[1], otherwise[1])


def _reads(block: list[ast.stmt], after: list[ast.stmt]) -> Iterator[tuple[ast.Name, _Block]]:
    """Each name outside loops and other blocks, with the statements from its own on."""
    for place, each in enumerate(block):
        rest = [*block[place + 1 :], *after]
        if isinstance(each, ast.If):
            yield from (read for e in (each.body, each.orelse) for read in _reads(e, rest))
        elif isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return):
            yield from ((e, [each, *rest]) for e in ast.walk(each) if isinstance(e, ast.Name))


def _optional_layers(function: ast.FunctionDef, module: str | None) -> dict[str, str]:
    """The attributes that it only reads, by the test that would tell whether one is there."""
    nodes = [each for each in ast.walk(function) if isinstance(each, ast.Attribute | ast.Name)]
    changed = {ast.unparse(each) for each in nodes if not isinstance(each.ctx, ast.Load)}
    names = (each.attr for each in nodes if isinstance(each, ast.Attribute))
    return {
        f"{module}.{name} is not None": name
        for name in names
        if module and changed.isdisjoint([module, f"{module}.{name}"])
    }


def inner_reads(
    function: ast.FunctionDef, lazy: Names, module: str | None
) -> dict[int, tuple[str, ...]]:
    """The reads of its `lazy` variables from which on the value stays inside.

    They are given by the identities of their nodes. Each has the attributes of the `module`, such
    as a projection on a shortcut, that must be None for that.
    """
    found: dict[int, tuple[str, ...]] = {}
    optional = _optional_layers(function, module)
    for node, rest in _reads(function.body, []):
        for follower in (_Follower({}), _Follower(optional)) if node.id in lazy else ():
            if follower.follow(rest, frozenset(liveness.reads(node)), 0)[1] < _MANY:
                found.setdefault(id(node), tuple(sorted(follower.absent)))
    return found
