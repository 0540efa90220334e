"""How the tests of the graph backend compile a function, and compare it with eager PyTorch."""

import contextlib
import copy
import logging

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from contract import gradient_for
from hybridops._base.family import family_of
from hybridops._graph.backend import compile_or_raise
from hybridops._graph.function import Compiled
from hybridops._graph.rewrites.cuts import Pieces
from hybridops._graph.rewrites.subclasses import Opened


def _strictly(graph, inputs):
    """Falling back is always right, and so would pass any test."""
    found = compile_or_raise(graph, inputs)
    assert isinstance(found, Compiled | Pieces | Opened), "the graph was left to PyTorch"
    return found


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": _strictly, "fullgraph": True} | options)


def families(launches):
    return [family_of(each.problem) for each in launches]


def fresh(value):
    """A copy with the same strides and the same need of a gradient, and without history."""

    def leaf(tensor):
        found = tensor.new_empty_strided(tensor.shape, tensor.stride())
        if 0 in tensor.stride():
            found = tensor.clone()
        return found.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, leaf, value)


def step(function, inputs, model=None, seed=1):
    """The outputs; the gradients of the inputs and the parameters; and what may have changed."""
    torch.manual_seed(seed)
    inputs = fresh(inputs)
    leaves = [*tree_leaves(inputs), *(model.parameters() if model else ())]
    leaves = [each for each in leaves if torch.is_tensor(each) and each.requires_grad]
    outputs = function(*inputs)
    roots = [each for each in tree_leaves(outputs) if torch.is_tensor(each) and each.requires_grad]
    incoming = [torch.empty_like(each).copy_(gradient_for(each)) for each in roots]
    with torch.autocast(roots[0].device.type if roots else "cpu", enabled=False):
        gradients = torch.autograd.grad(roots, leaves, incoming, allow_unused=True) if roots else ()
    return outputs, gradients, inputs, [*model.buffers()] if model else []


def layout_of(tensor):
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.shape, strides, tensor.requires_grad


def assert_same_layouts(found, expected):
    ours, due = (tree_map_only(torch.Tensor, layout_of, each) for each in (found, expected))
    assert ours == due, (ours, due)


def assert_as_eager(function, *inputs, tolerance=1e-4, **options):
    """For a function or a module. Values are compared by the norm of each tensor."""
    twin = copy.deepcopy(function)
    models = [each if isinstance(each, torch.nn.Module) else None for each in (function, twin)]
    expected = step(twin, inputs, models[1])
    found = step(compiled(function, **options), inputs, models[0])
    assert_same_layouts(found[0], expected[0])
    assert_near(found, expected, tolerance)


def assert_near(found, expected, tolerance):
    """A tensor that is mostly rounding, as the gradient of a cancelled bias is, counts for less."""
    pairs = [*zip(tree_leaves(found), tree_leaves(expected), strict=True)]
    for place, (ours, due) in enumerate(pairs):
        if not (torch.is_tensor(due) and due.is_floating_point() and due.isfinite().all()):
            torch.testing.assert_close(ours, due, equal_nan=True, atol=tolerance, rtol=tolerance)
            continue
        assert (ours.dtype, ours.shape) == (due.dtype, due.shape), place
        error, size = (ours.double() - due.double()).norm(), due.double().norm()
        assert error <= tolerance * (size + due.numel() ** 0.5), (place, error, size)


@contextlib.contextmanager
def shown():
    """What the logger shows meanwhile, by the title of each graph or kernel."""
    found, logger = {}, logging.getLogger("hybridops.graph")

    class Noting(logging.Handler):
        def emit(self, record):
            title, _, text = record.getMessage().partition(":\n")
            found[title] = text

    logger.addHandler(handler := Noting())
    logger.setLevel(logging.DEBUG)
    try:
        yield found
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)


def calls_in(text):
    """The names of the functions that a graph calls, but for those that only name a result."""
    names = (line.partition(" = ")[2].partition("(")[0] for line in text.splitlines())
    return [each for each in names if each not in ("", "getitem", "pin")]


FREE = {"view", "_unsafe_view", "t", "transpose", "permute", "unsqueeze", "squeeze", "expand"}
FREE |= {"slice", "split", "window", "allocate", "assembled"}


def work_of(function, *inputs, **options):
    """The calls of each direction that launch something. The results must be eager's."""
    with shown() as graphs:
        assert_as_eager(function, *inputs, **options)
    texts = (graphs.get(f"{each}, fused", "") for each in ("forward", "backward"))
    return [" ".join(each for each in calls_in(text) if each not in FREE) for text in texts]
