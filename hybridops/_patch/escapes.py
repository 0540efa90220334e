"""Which values no other code can get hold of, and so put a hook on or ask the gradient of.

An op that makes a value along the way, as a norm does the sum before it, leaves that value's
gradient without the op's own part. So the value must go to one call at most, which is that op's.
Arithmetic may read it freely, because that gives a new tensor.
"""

import ast
from collections.abc import Iterator, Sequence

from hybridops._patch import liveness, purity
from hybridops._patch.liveness import Names

_MANY = 2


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


def _follow(statements: Sequence[ast.stmt], names: Names, count: int) -> tuple[Names, int]:
    """The variables that may still hold the value after these, and how often it was handed on."""
    for each in statements:
        if not names or count >= _MANY:
            break
        match each:
            case ast.Assign([ast.Name(alias)], ast.Name(name)) if name in names:
                names |= {alias}
            case ast.If(test, body, orelse):
                ends = [_follow(e, names, count + _handed_on(test, names)) for e in (body, orelse)]
                names, count = ends[0][0] | ends[1][0], max(ends[0][1], ends[1][1])
            case ast.Return():
                return frozenset(), count + _handed_on(each, names)
            case _:
                names, count = names - {liveness.target_of(each)}, count + _handed_on(each, names)
    return names, count


def _inner_reads(block: list[ast.stmt], after: list[ast.stmt], lazy: Names) -> Iterator[int]:
    for place, each in enumerate(block):
        rest = [*block[place + 1 :], *after]
        if isinstance(each, ast.If):
            yield from (
                read for e in (each.body, each.orelse) for read in _inner_reads(e, rest, lazy)
            )
        elif isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return):
            for node in ast.walk(each):
                is_lazy = isinstance(node, ast.Name) and node.id in lazy
                if (
                    is_lazy
                    and _follow([each, *rest], frozenset(liveness.reads(node)), 0)[1] < _MANY
                ):
                    yield id(node)


def inner_reads(body: list[ast.stmt], lazy: Names) -> set[int]:
    """The reads of a function's `lazy` variables from which on the value stays inside.

    They are given by the identities of their nodes. None is inside a loop or another block.
    """
    return set(_inner_reads(body, [], lazy))
