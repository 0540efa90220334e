"""Keeps what the passes have made of a graph in the cache folder, for later runs."""

import functools
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from hybridops._base import graphs, log, sizes, store
from hybridops._base.sources import PACKAGE
from hybridops._graph import fakes, showing
from hybridops._graph.stages import Built
from hybridops._graph.symbols import SYMBOLIC
from hybridops._ops.pointwise.op import launcher
from hybridops._runtime import torch_private

_PLAIN: tuple[type, ...] = (
    int,
    float,
    complex,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
)
_PLAIN += torch.layout, torch.memory_format
# What a function of these does follows from its name and from the versions in the key.
_KNOWN = "torch", "_operator", "math", "builtins", "hybridops"


class _Unstorable(Exception):
    pass


@functools.cache
def _versions() -> tuple[str, ...]:
    folders = "_base", "_dispatch", "_graph", "_ops"
    own = store.digest_files(path for each in folders for path in (PACKAGE / each).rglob("*.py"))
    return own, torch.__version__, str(torch.version.git_version), sys.version


def _describe(given: Any, places: dict[Node, int]) -> Any:
    if isinstance(given, Node):
        return "node", places[given]
    if isinstance(given, Tensor):
        numbers = _describe([*given.shape, *given.stride()], places)
        return numbers, given.dtype, given.device, given.requires_grad
    if isinstance(given, list | tuple):
        return type(given).__name__, [_describe(each, places) for each in given]
    if isinstance(given, dict):
        return {name: _describe(each, places) for name, each in given.items()}
    if isinstance(given, slice):
        return "slice", _describe([given.start, given.stop, given.step], places)
    if isinstance(given, torch.SymInt) and given.node.has_hint():
        # Only speed rests on the example, but so may the last bits.
        return str(given), torch.are_deterministic_algorithms_enabled() and sizes.example(given)
    if isinstance(given, _PLAIN):
        return given
    raise _Unstorable


def _name_of(target: Any) -> str:
    if isinstance(target, str):  # a method, which someone may have replaced
        home = getattr(getattr(Tensor, target, None), "__module__", None) or "torch"
        if home.partition(".")[0] != "torch":
            raise _Unstorable
        return target
    if name := fakes.name_of_op(target):
        return name
    home = getattr(target, "__module__", None) or "?"
    name = getattr(target, "__qualname__", "<")
    if getattr(sys.modules.get(home), getattr(target, "__name__", ""), None) is target:
        name = getattr(target, "__name__", name)  # torch makes its pools in a function
    if home.partition(".")[0] not in _KNOWN or "<" in name:
        raise _Unstorable
    return f"{home}.{name}"


def _lines(module: GraphModule) -> Iterator[Any]:
    """They hold no name of a variable, so like layers get the same."""
    places = {node: place for place, node in enumerate(module.graph.nodes)}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            if not isinstance(body := getattr(module, node.target, None), GraphModule):
                raise _Unstorable
            yield [*_lines(body)]
            continue
        example = node.meta.get("example_value")
        is_data = isinstance(example, (Tensor, *SYMBOLIC))
        yield node.op if node.op == "placeholder" else _name_of(node.target)
        yield _describe([node.args, node.kwargs, example if is_data else None], places)


def _key(stock: GraphModule, inputs: Sequence[Any], device: torch.device, known: str) -> str:
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if not all(
        type(x) in torch_private.PLAIN_TENSORS and x.layout == torch.strided for x in tensors
    ):
        raise _Unstorable
    owners: dict[int, int] = {}
    traits = [
        (
            isinstance(x, torch.nn.Parameter) or type(x).__name__,
            (x.is_leaf, x.is_inference(), x.is_neg(), x.is_conj(), x.dtype),
            owners.setdefault(torch_private.storage_of(x), place),
        )
        for place, x in enumerate(tensors)
    ]
    examples = (each.meta.get("example_value") for each in stock.graph.nodes)
    offsets = [str(x.storage_offset()) for x in examples if isinstance(x, Tensor)]
    modes = (
        [(torch.is_autocast_enabled(e), torch.get_autocast_dtype(e)) for e in ("cpu", "cuda")],
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_device()),
        (torch_private.library_switches(), torch_private.kernel_switches()),
        (
            torch.get_default_dtype(),
            "attention" in stock.code and torch_private.attention_switches(),
        ),
        device.type == "cuda" and torch.cuda.get_device_name(device),
    )
    return store.digest(_versions(), [*_lines(stock)], traits, offsets, modes, known)


class _Reference(NamedTuple):
    place: int


def _rows(graph: Graph, has_values: bool) -> list[Any]:
    places = {node: _Reference(place) for place, node in enumerate(graph.nodes)}
    dropped = {"origin"} if has_values else {"origin", "val"}
    return [
        (
            (node.op, None if "fusion" in node.meta else node.target, node.name),
            map_arg((node.args, dict(node.kwargs)), places.__getitem__),
            {name: each for name, each in node.meta.items() if name not in dropped},
        )
        for node in graph.nodes
    ]


def _graph(rows: list[Any]) -> Graph:
    graph, nodes = Graph(), list[Node]()

    def resolved(given: Any) -> Any:
        if isinstance(given, _Reference):
            return nodes[given.place]
        if isinstance(given, dict):
            return {name: resolved(each) for name, each in given.items()}
        if isinstance(given, list | tuple) and not hasattr(given, "_fields"):
            return ([*map(resolved, given)], tuple(map(resolved, given)))[isinstance(given, tuple)]
        return given

    for (op, target, name), arguments, notes in rows:
        args, kwargs = resolved(arguments)
        if op == "output":
            node = graphs.append_output(graph, *args)
        elif op == "call_function":
            node = graphs.append(graph, target or launcher(notes["fusion"]), args, kwargs, name)
        else:
            node = graph.create_node(op, target, name=name)
        node.meta = notes
        nodes.append(node)
    return graph


def _store(name: str, built: Built, guards: Sequence[Any]) -> None:
    parts = built._replace(
        forward=_rows(built.forward, False),  # type: ignore[arg-type]
        backward=built.backward and _rows(built.backward, False),  # type: ignore[arg-type]
        general=fakes.dumps(_rows(built.general(), True)),  # type: ignore[arg-type]
    )
    store.write_checked(name, zlib.compress(fakes.dumps((guards, fakes.dumps(parts))), 1))


def _load(content: bytes, shapes: fakes.Shapes) -> Built | None:
    """None if the sizes lie outside those for which it was built."""
    guards, rest = pickle.loads(zlib.decompress(content))
    if not shapes.assume(guards):
        return None
    parts: Any = shapes.loads(rest)
    built: Built = parts._replace(
        forward=_graph(parts.forward),
        backward=parts.backward and _graph(parts.backward),
        general=functools.cache(lambda: _graph(shapes.loads(parts.general))),
    )
    return built


def fetch(
    stock: GraphModule, inputs: Sequence[Any], device: torch.device, build: Callable[[], Built]
) -> Built:
    shapes = fakes.Shapes()
    try:
        name = f"graphs/{_key(stock, inputs, device, shapes.known())}.bin"
    except _Unstorable:
        return build()
    content = None if showing.is_on() else store.read_checked(name)
    if content and (built := _load(content, shapes)):
        return built
    built = build()
    try:
        _store(name, built, shapes.learned())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        log.once(f"a graph is not kept in the cache: {error}")
    return built
