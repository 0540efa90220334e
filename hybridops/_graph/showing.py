"""Shows the graph after each pass, and the text of each kernel, on the logger `hybridops.graph`."""

import logging

from torch import Tensor
from torch.fx import Graph, Node

from hybridops._base import sizes
from hybridops._base.graphs import kind_of, value
from hybridops._base.sources import BACKEND_FOLDERS
from hybridops._ops.pointwise.expression import Expression
from hybridops._ops.pointwise.op import Fusion
from hybridops._ops.pointwise.pairs import for_both_sides
from hybridops._runtime import backends

logger = logging.getLogger("hybridops.graph")


def _type_of(node: Node) -> str:
    """The dtype and the sizes; and the order of the dimensions in memory, if it is unusual."""
    if not isinstance(tensor := value(node), Tensor):
        return ""
    order = sizes.order_of(tensor)
    layout = "" if [*order] == sorted(order) else f" in order {''.join(map(str, order))}"
    return f": {str(tensor.dtype).removeprefix('torch.')}{[*tensor.shape]}{layout}"


def _line(node: Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    if (kind := kind_of(node)) is None:
        return f"{node.name}{_type_of(node)}"
    named = (f"{name}={each!r}" for name, each in node.kwargs.items() if each is not None)
    arguments = ", ".join([*map(repr, node.args), *named])
    return f"{node.name}{_type_of(node)} = {getattr(kind, '__name__', kind)}({arguments})"


def text_of(graph: Graph) -> str:
    return "\n".join(map(_line, graph.nodes))


def is_on() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


def _printable(fusion: Fusion) -> Expression:
    """The strides may yet let a kernel read both sides of a pair at once."""
    are_pairs = (any(fusion.paired in each for each in axes) for axes in fusion.operands)
    return for_both_sides(fusion.expression, tuple("apart" if e else "single" for e in are_pairs))


def show(title: str, graph: Graph) -> None:
    if is_on():
        logger.debug("%s:\n%s", title, text_of(graph))
        kernels = {_printable(e.meta["fusion"]): e for e in graph.nodes if "fusion" in e.meta}
        for expression, node in kernels.items():
            for name in BACKEND_FOLDERS:
                text = backends.module(name, "pointwise.plans").printed(expression)
                logger.debug("%s, printed for %s:\n%s", node.name, name, text)
