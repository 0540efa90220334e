"""Which variables a function may still read. In doubt, a variable counts as live."""

import ast
from collections import Counter
from collections.abc import Sequence

Names = frozenset[str]

DEFERRED_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp


def reads(node: ast.AST) -> Counter[str]:
    """How often one evaluation may read each name, where 2 also stands for more."""
    if isinstance(node, ast.Name):
        return Counter([node.id] if isinstance(node.ctx, ast.Load) else [])
    if isinstance(node, ast.IfExp):
        return reads(node.test) + (reads(node.body) | reads(node.orelse))
    found = sum(map(reads, ast.iter_child_nodes(node)), Counter[str]())
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found[node.target.id] += 1
    return found + found if isinstance(node, _COMPREHENSIONS) else found


def target_of(statement: ast.AST) -> str | None:
    """The variable, if the statement does nothing but give one a value."""
    match statement:
        case ast.Assign(targets=[ast.Name(name)]):
            return name
        case ast.AnnAssign(target=ast.Name(name), value=ast.expr()):
            return name
        case ast.AugAssign(target=ast.Name(name), op=ast.Add() | ast.Mult() | ast.Div()):
            return name
    return None


def at_head(loop: ast.For | ast.While, after: Names, outer_head: Names) -> Names:
    """What is live whenever the loop comes round, or is left."""
    head = after.union(reads(loop.test if isinstance(loop, ast.While) else loop.target))
    head |= before(loop.orelse, after, outer_head)
    return head | before(loop.body, head, head)


def before(statements: Sequence[ast.stmt], live: Names, head: Names) -> Names:
    """`live` is what is live after the statements, and `head` at the head of their loop."""
    for each in reversed(statements):
        if isinstance(each, ast.If):
            branches = before(each.body, live, head) | before(each.orelse, live, head)
            live = branches.union(reads(each.test))
        elif isinstance(each, ast.For):
            live = at_head(each, live, head).union(reads(each.iter))
        elif isinstance(each, ast.While):
            live = at_head(each, live, head)
        elif isinstance(each, ast.With):
            live = before(each.body, live, head).union(*map(reads, each.items))
        elif isinstance(each, ast.Return):
            live = frozenset(reads(each))
        elif any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(each)):
            live = live.union(head, reads(each))
        else:
            live = live.difference([target_of(each)]).union(reads(each))
    return live


def captured(function: ast.FunctionDef) -> Names:
    """The names in inner functions, which may run at any time."""
    inner = (n for each in function.body for n in ast.walk(each) if isinstance(n, DEFERRED_SCOPES))
    return frozenset(name for scope in inner for name in reads(scope))
