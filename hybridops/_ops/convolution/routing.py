"""Gives the channels-last convolutions that no other pattern has taken their final form.

y = convolution(line, w)              y = squeeze(convolution(unsqueeze(line), unsqueeze(w)))
z = convolution(rgb, copy(v))   ->    z = reshaped.convolve(rgb, v)
"""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate

from hybridops._base import graphs, sizes
from hybridops._base.graphs import aten, insert, kind_of, only_user, result, value
from hybridops._base.patterns import Call, Found, Pattern
from hybridops._ops.convolution import awkward, reshaped
from hybridops._ops.convolution.calls import WANTED, geometry_of, operands_of, stop_wanting
from hybridops._ops.convolution.problem import Geometry, Job
from hybridops._ops.layout.op import arranged


def _is_a_line(found: Found) -> bool:
    return bool(found.root.meta.get("is_turned")) and value(found.root.args[0]).dim() == 3


def _as_image(found: Found) -> None:
    """PyTorch would make the operands of a 1-D convolution contiguous.

    One that spreads its input out stands upright, because cuDNN has no fast kernel for a wide one.
    """
    line, geometry, operands = found.root, geometry_of(found.root), operands_of(found.root)
    is_forward, (bias, *rest) = len(operands) == 2, line.args[len(operands) :]
    dim = 2 + (geometry.transposed == is_forward and not sizes.is_one(geometry.stride[0]))

    def lifted(like: Any) -> Any:
        return like if like is None or like.dim() < 3 else like.unsqueeze(dim)

    tensors = [insert(line, aten.unsqueeze.default, each, dim) for each in operands]
    arguments = *tensors, bias, *geometry.as_image(dim), *rest[6:]
    image = insert(line, line.target, *arguments, like=map_aggregate(value(line), lifted))
    image.meta["is_turned"] = True
    for old in [line] if is_forward else [*line.users]:
        new = image if is_forward else result(image, old.args[1])
        if value(new) is not None and value(new).dim() > 1:
            new = insert(old, aten.squeeze.dim, new, dim)
        old.replace_all_uses_with(new)
        graphs.erase_unused(old)


def _weight_of(node: Node) -> Any:
    """As it was before any copy into channels-last that nothing else needs."""
    weight = operands_of(node)[-1]
    return weight.args[0] if kind_of(weight) is graphs.copy and only_user(weight) else weight


def _job_of(node: Node) -> Job:
    """A bias is added by a kernel that takes any strides."""
    if kind_of(node) != "convolution":
        return "weight gradient"
    return "result with gaps" if kind_of(only_user(node)) == "add" else "result"


def _has_routes(found: Found) -> bool:
    node, geometry = found.root, geometry_of(found.root)
    is_wanted = node.args[2] is None if kind_of(node) == "convolution" else node.args[WANTED][1]
    if not (is_wanted and node.meta.get("is_turned")) or geometry.transposed:
        return False
    x, weight = value(operands_of(node)[-2]), value(_weight_of(node))
    numbers = *weight.shape, geometry.groups, *(n for each in geometry[:3] for n in each)
    if geometry.groups != 1 or any(type(each) is not int for each in numbers):
        return False
    problem = reshaped.describe(
        x, weight.shape, geometry, not weight.is_contiguous(), _job_of(node)
    )
    return len(reshaped.routes(problem._replace(shape=tuple(map(sizes.example, x.shape))))) > 1


def _route(found: Found) -> None:
    node, geometry = found.root, tuple(geometry_of(found.root))
    arguments, options = (node.args[0], _weight_of(node), geometry), {"job": _job_of(node)}
    made = insert(node, reshaped.convolve, *arguments, like=value(node), setting="auto", **options)
    node.replace_all_uses_with(made)
    graphs.erase_unused(node)


def _route_gradient(found: Found) -> None:
    node, old = found.root, result(found.root, 1)
    arguments = *node.args[:2], tuple(geometry_of(node)), [*value(old).shape]
    made = insert(node, reshaped.weight_gradient, *arguments, like=value(old), setting="auto")
    old.replace_all_uses_with(made)
    stop_wanting(node, old)


def _jobs(node: Node) -> tuple[Geometry, list[tuple[Node, list[Any]]]]:
    """As a convolution that is not transposed: its geometry; and each tensor that the call makes,
    beside x, the weight and the result with None in the place of that one.
    """
    geometry, (*gradient, x, weight) = geometry_of(node), operands_of(node)
    if gradient:
        wanted: Any = node.args[WANTED]
        made = [(place, result(node, place)) for place in (0, 1) if wanted[place]]
    else:
        made = [(2, node)] * (node.args[2] is None)
    given, order = (
        (x, weight, *(gradient or [node])),
        (2, 1, 0) if geometry.transposed else range(3),
    )
    jobs = [(old, [None if i == place else given[i] for i in order]) for place, old in made]
    return geometry._replace(transposed=False, output_padding=(0,) * len(geometry.stride)), jobs


def _awkward_job(found: Found) -> tuple[Node, list[Any], Geometry] | None:
    """The first for which there are other routes."""
    x, weight = map(value, operands_of(node := found.root)[-2:])
    own = geometry_of(node)
    numbers = (
        *weight.shape,
        own.groups,
        *(n for each in (*own[:3], own.output_padding) for n in each),
    )
    if not (node.meta.get("is_turned") and x.dim() > 3 and all(type(e) is int for e in numbers)):
        return None
    # So much would give the plain one another result.
    if any(a >= b for a, b in zip(own.output_padding, own.stride, strict=True)):
        return None
    geometry, jobs = _jobs(node)
    for old, tensors in jobs:
        shapes = [[*map(sizes.example, value(each or old).shape)] for each in tensors]
        problem = awkward.describe(shapes, geometry, x.dtype, awkward.JOBS[tensors.index(None)])
        if len(awkward.routes(problem)) > 1:
            return old, tensors, geometry
    return None


def _route_awkward(found: Found) -> None:
    job: Any = _awkward_job(found)
    node, (old, tensors, geometry) = found.root, job
    arguments = tensors, [*value(old).shape], tuple(geometry)
    made = insert(node, awkward.convolve_awkward, *arguments, like=value(old), setting="auto")
    old.replace_all_uses_with(made)
    if old is node:
        graphs.erase_unused(node)
    else:
        stop_wanting(node, old)


def _reads_a_tangent(found: Found) -> bool:
    return bool(found.root.meta.get("is_turned")) and found.gradient.op == "placeholder"


def _arrange_tangent(found: Found) -> None:
    """It may come in the other layout, and PyTorch's own copy for that is slow."""
    like = value(found.gradient)
    made = insert(found.root, arranged, found.gradient, True, like=like, setting="auto")
    found.root.update_arg(0, made)


_BACKWARD, _EITHER = Call("convolution_backward", "gradient"), Call(tuple(graphs.CONVOLUTIONS))
PATTERNS = (
    Pattern("tangent", _BACKWARD, _reads_a_tangent, _arrange_tangent, stage=3),
    Pattern("line", _EITHER, _is_a_line, _as_image, stage=3),
    Pattern("route", Call("convolution"), _has_routes, _route, stage=3),
    Pattern("route back", _BACKWARD, _has_routes, _route_gradient, stage=3),
    Pattern("awkward", _EITHER, _awkward_job, _route_awkward, stage=3),
)
