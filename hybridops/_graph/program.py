"""A graph as a flat Python function, which drops each tensor after its last use."""

import functools
import hashlib
import linecache
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from hybridops._base.graphs import arguments, aten, has_effect, kind_of, nodes_in, outputs_of
from hybridops._graph.capture import print_formula
from hybridops._graph.passes.partition import ancestors, extract
from hybridops._graph.passes.reshapes import VIEWS
from hybridops._graph.symbols import SYMBOLIC
from hybridops._runtime.replaying.replay import replayed

_replayed = functools.cache(replayed)
# These take less of the host's time than ATen's ops do.
_QUICKER: dict[Any, Any] = {
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.permute.default: torch.permute,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.select.int: torch.select,
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
}


@functools.cache
def _turning(function: Callable[..., Any], places: tuple[int, ...]) -> Callable[..., Any]:
    @functools.wraps(function)
    def turned(*args: Any, **kwargs: Any) -> Any:
        return function(*(e.mT if i in places else e for i, e in enumerate(args)), **kwargs)

    return turned


def _function_of(node: Node) -> Any:
    """Our ops take a `setting`, and their calls are replayed once they recur, unless they draw."""
    if kind_of(node) in VIEWS:
        return torch.Tensor.reshape  # which copies, if the strides are not as forecast
    if places := node.meta.get("turns"):
        return _replayed(_turning(node.target, places))
    is_op = "setting" in node.kwargs and not (node.meta.get("fusion") or node.meta.get("is_random"))
    return _replayed(node.target) if is_op else _QUICKER.get(node.target, node.target)


def _leave_turns_to_products(graph: Graph) -> None:
    """A replay then needs no view."""
    for node in [each for each in graph.nodes if each.meta.get("multiplies")]:
        for place, factor in enumerate(() if "turns" in node.meta else arguments(node)):
            if kind_of(factor) == "t":
                node.meta["turns"] = (*node.meta.get("turns", ()), place)
                node.update_arg(place, factor.args[0])
                if not factor.users:
                    graph.erase_node(factor)


class _Writer:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {"math": math, "torch": torch}
        self.callees: list[str] = []

    def _name(self, thing: object, word: str) -> str:
        """A global variable that holds it."""
        word = "".join(each if each.isalnum() else "_" for each in word).strip("_") + "_"
        while self.names.setdefault(word, thing) is not thing:
            word += "_"
        return word

    def text(self, argument: Any) -> str:
        if isinstance(argument, Node):
            return f"_{argument.name}"
        if isinstance(argument, (*SYMBOLIC, sympy.Expr)):
            return print_formula(
                argument if isinstance(argument, sympy.Expr) else argument.node.expr
            )
        if isinstance(argument, list | tuple):
            items = "".join(f"{self.text(each)}, " for each in argument)
            return f"[{items[:-2]}]" if isinstance(argument, list) else f"({items})"
        if isinstance(argument, dict):
            return (
                f"{{{', '.join(f'{key!r}: {self.text(each)}' for key, each in argument.items())}}}"
            )
        if isinstance(argument, torch.dtype | int | str | None) or (
            type(argument) is float and math.isfinite(argument)
        ):
            return repr(argument)
        return self._name(argument, f"{type(argument).__name__}_{len(self.names)}")

    def call(self, node: Node) -> str:
        if node.op == "get_attr":
            return self._name(node.meta["constant"], node.name)
        if node.target is operator.getitem:
            return "{}[{}]".format(*map(self.text, node.args))
        named = (
            f"{k}={k if k == 'setting' else self.text(each)}" for k, each in node.kwargs.items()
        )
        function = _function_of(node)
        word = function.__name__.partition(".")[0] if "fusion" not in node.meta else node.name
        self.callees.append(self._name(function, word))
        return f"{self.callees[-1]}({', '.join([*map(self.text, node.args), *named])})"

    def lines(self, graph: Graph, symbols: Sequence[str]) -> Iterator[str]:
        last_users = {each: node for node in graph.nodes for each in node.all_input_nodes}
        inputs = graph.find_nodes(op="placeholder")
        yield f"[{', '.join(symbols)}] = symbols"
        yield f"{self.text(inputs)} = inputs"
        yield "inputs.clear()"
        for node in graph.nodes:
            if node.op == "output":
                yield f"return {self.text(node.args[0])}"
                return
            if node.op != "placeholder":
                yield f"{self.text(node)} = {self.call(node)}"
            if dead := [
                each for each in (*node.all_input_nodes, node) if last_users.get(each, node) is node
            ]:
                yield f"del {', '.join(map(self.text, dead))}"


class Program:
    """`run(setting, symbols, inputs)` empties the list of inputs, so that it can free them."""

    def __init__(self, graph: Graph, symbols: Sequence[str]) -> None:
        _leave_turns_to_products(graph)
        self.graph, self._symbols, writer = graph, symbols, _Writer()
        body = "".join(f"    {line}\n" for line in writer.lines(graph, symbols))
        self.source = source = f"def run(setting, symbols, inputs):\n{body}"
        self._names, self._callees, self.calls = writer.names, writer.callees, len(writer.callees)
        # So that a traceback shows the line.
        file = f"<hybridops program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), self._names)
        self.run: Callable[[str, Sequence[int], list[Any]], Any] = self._names["run"]

    @functools.cached_property
    def saving(self) -> "Program":
        """Of a forward: one that makes only what is saved, and gives None for each output."""
        (outputs, saved), nodes = outputs_of(self.graph), self.graph.nodes
        needed = ancestors([*nodes_in(saved), *filter(has_effect, nodes)])
        inputs = self.graph.find_nodes(op="placeholder")
        graph = extract(inputs, sorted(needed), ([None] * len(outputs), saved))
        return Program(graph, self._symbols)

    def through(self, hook: Callable[..., Any]) -> Callable[[str, Sequence[int], list[Any]], Any]:
        """The same as `run`, with `hook(function, *args, **kwargs)` in the place of each call."""
        hooked = {name: functools.partial(hook, self._names[name]) for name in self._callees}
        return types.FunctionType(self.run.__code__, self._names | hooked)
