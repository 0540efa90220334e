"""Tells, in the words of the user's code, what each call of a forward program does."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from hybridops._base import graphs
from hybridops._graph.function import Compiled
from hybridops._patch.report_text import PatchSite
from hybridops._runtime.torch_private import share_memory

# A call that covers one of these has its name, by the first that it covers.
_OPS = {
    **{name: name for name in ("batch_norm", "group_norm", "instance_norm", "layer_norm")},
    **{name: name for name in ("rms_norm", "normalize", "softmax", "log_softmax", "max_pool2d")},
    "cross_entropy": "cross_entropy",
    "interpolate": "upsample_nearest",
}
_LIBRARIES = "conv", "linear", "matmul", "mm", "bmm", "addmm"
_SPELLINGS = {"iadd": "add", "imul": "mul", "isub": "sub", "itruediv": "div", "truediv": "div"}
_SPELLINGS |= dict.fromkeys(("to", "float", "half", "bfloat16", "type", "type_as"), "cast")


def _word(step: Node) -> str:
    name = str(getattr(step.target, "__name__", step.target)).partition(".")[0].strip("_")
    return _SPELLINGS.get(name, name)


def _computes(step: Node) -> bool:
    """For a call in Dynamo's graph. A view does not."""
    made = step.meta.get("example_value")
    if not (step.op.startswith("call") and isinstance(made, Tensor) and made.dim()):
        return False
    given = [each.meta.get("example_value") for each in step.all_input_nodes]
    name = str(getattr(step.target, "__name__", step.target))
    is_in_place = name.endswith("_") or name[0] + _word(step) == name or step.kwargs.get("inplace")
    is_view = any(isinstance(each, Tensor) and share_memory(each, made) for each in given)
    return bool(is_in_place) or not (is_view or name in ("getitem", "contiguous"))


@dataclass(eq=False)
class _Call:
    node: Node
    is_ours: bool
    # The calls of Dynamo's graph that it covers, and its words for them.
    steps: dict[Node, str] = field(default_factory=dict)


def _is_work(node: Node) -> bool:
    is_idle = graphs.is_view(node) or node.target is operator.getitem
    return node.op == "call_function" and not is_idle


def _calls_of(compiled: Compiled) -> list[_Call]:
    steps, calls = [*compiled.stock.graph.nodes], []
    for node in filter(_is_work, compiled.forward.graph.nodes):
        is_op = "setting" in node.kwargs and not node.name.startswith(("convolve", "turn"))
        call = _Call(node, is_op or node.name.startswith("folded"))
        for place, kind in node.meta.get("sources", [(node.meta.get("source"), None)]):
            if place is not None and _computes(step := steps[place]):
                is_part = kind and _word(step).startswith(_LIBRARIES)
                if not is_part or kind == "add":
                    call.steps[step] = "bias" if is_part else _word(step)
        calls.append(call)
    # A step of which no call is left has gone into the call beside it.
    doers = {step: call for call in calls for step in call.steps}
    for order, neighbours in (
        (steps, lambda e: e.all_input_nodes),
        (steps[::-1], lambda e: e.users),
    ):
        for step in (each for each in order if each not in doers and each.op.startswith("call")):
            if order is steps and _word(step).startswith(_LIBRARIES):
                continue
            near = [doers[each] for each in sorted(neighbours(step)) if each in doers]
            if near and (call := near[-1 if order is steps else 0]).is_ours:
                doers[step] = call
                if _computes(step):
                    call.steps[step] = _word(step)
    return calls


def _reason(last: Node, prefix: str) -> str:
    users = [*last.users]
    while len(users) == 1 and users[0].users and not _computes(users[0]):
        users = [*users[0].users]
    if len(users) != 1:
        return "its result has several readers"
    if users[0].op == "output":
        return "its result leaves the graph"
    return f"its result goes to {_word(users[0])} in {_name(users[0], prefix) or 'the model'}"


def _name(step: Node, prefix: str) -> str:
    return f"{prefix}.{step.meta.get('module', '')}".strip(".")


def _site(call: _Call, prefix: str) -> PatchSite:
    steps = sorted(call.steps)
    main = next((each for each in steps if call.steps[each] in _OPS), None)
    op: Any = main and _OPS[call.steps[main]]
    if "rule" in call.node.kwargs:
        op = main and call.steps[main]
    if "fusion" not in call.node.meta and call.steps[steps[0]].startswith("conv"):
        is_folded = call.node.name.startswith("folded")
        own = main or steps[0], op or call.steps[steps[0]]
        main, op = own if is_folded else (steps[0], f"depthwise_{call.steps[steps[0]]}")
    elif main is None and "fusion" not in call.node.meta:
        main, op = steps[0], call.steps[steps[0]]
    before = [call.steps[each] for each in steps if main and each < main]
    options = call.node.kwargs  # a pool knows the bias as its shift
    has_bias = options.get("shift" if "window" in options else "input_bias") is not None
    before += ["bias"] * (has_bias and not before)
    after = tuple(call.steps[each] for each in steps if main is None or main < each)
    names = [_name(each, prefix) for each in ([main] if main else steps)]
    name, reason = max(names, key=names.count), _reason(steps[-1], prefix)
    return PatchSite(name, op or "expression", True, after, reason, tuple(before))


def sites_of(compiled: Compiled, prefix: str) -> Iterator[PatchSite]:
    """`prefix` is the name of the module that was captured."""
    return (_site(each, prefix) for each in _calls_of(compiled) if each.is_ours and each.steps)


def eager_sites_of(part: object, prefix: str) -> Iterator[PatchSite]:
    """For a piece of a graph that is not compiled."""
    for step in part.graph.nodes if isinstance(part, GraphModule) else ():
        if op := step.meta.get("runs_eagerly"):
            yield PatchSite(_name(step, prefix), op, True, (), "it runs between two graphs")


def norms_in(compiled: Compiled, prefix: str) -> Iterator[str]:
    """The names of the modules whose norms are ours. One kernel may have several."""
    steps = (step for call in _calls_of(compiled) if call.is_ours for step in call.steps.items())
    return (_name(step, prefix) for step, word in steps if word.endswith("_norm"))


def left_in(compiled: Compiled) -> Iterator[str]:
    """The names of PyTorch's ops."""
    calls = (each.node for each in _calls_of(compiled) if not each.is_ours)
    kinds = ("convolution" if e.name.startswith("convolve") else graphs.kind_of(e) for e in calls)
    return (kind for kind in kinds if isinstance(kind, str))
