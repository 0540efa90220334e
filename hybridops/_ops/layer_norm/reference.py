"""What a LayerNormProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._base.activations import activate, backpropagate, near_kinks
from hybridops._ops.layer_norm.problem import SMALL, LayerNormProblem

# The axes are the samples, the rows before the length, the length, and the rows after it.
_LENGTH, _ROWS = 2, (1, 3)


def _statistics(total: Tensor, kind: str, eps: float) -> tuple[Tensor, Tensor]:
    if kind == "layer":
        variance, mean = torch.var_mean(total, _LENGTH, correction=0, keepdim=True)
        return mean, (variance + eps).rsqrt()
    length = torch.linalg.vector_norm(total, dim=_LENGTH, keepdim=True)
    if kind == "unit":
        return (length >= eps).float(), 1 / length.clamp(min=eps)
    return torch.zeros_like(length), (length.square() / total.shape[_LENGTH] + eps).rsqrt()


def expected(
    problem: LayerNormProblem, given: Mapping[str, Tensor], eps: float = 0.1, factor: float = 1.0
) -> dict[str, Tensor]:
    def whole(name: str) -> Tensor:
        if problem.crossed and name == "grad_y":
            return given[name].view(problem.samples, -1, problem.inner, problem.length).mT
        return given[name].view(problem.samples, -1, problem.length, problem.inner)

    input_bias, weight, bias, scale, shift = (
        given[name].float().view(-1, 1, problem.length, 1) if name in given else float(i % 2)
        for i, name in enumerate(SMALL)
    )
    total, found = whole("x").float() * (factor if "residual" in given else 1) + input_bias, {}
    if "residual" in given:
        found["total"] = total.add_(whole("residual")).to(problem.total)
        total = found["total"].float()
    first, inverse = _statistics(total, problem.kind, eps)
    found["statistics"] = torch.stack([first, inverse], -1)
    normal = (total - first if problem.kind == "layer" else total) * inverse
    del total
    before = (normal * weight + bias) * scale + shift
    if problem.direction == "forward":
        return found | {"y": activate(before.mT if problem.crossed else before, problem.activation)}

    given["statistics"].copy_(found["statistics"].flatten())
    gradient = whole("grad_y").masked_fill_(near_kinks(before, problem.activation), 0).float()
    gradient = backpropagate(before, gradient, problem.activation)
    del before
    plain, projected = gradient.sum(_ROWS, True), (gradient * normal).sum(_ROWS, True)
    gradient = gradient * (weight * scale)
    tilt = (gradient * normal).mean(_LENGTH, True)
    if problem.kind == "layer":
        gradient -= gradient.mean(_LENGTH, True)
    gradient -= normal * (tilt * problem.length * first if problem.kind == "unit" else tilt)
    gradient *= inverse
    if problem.flows:
        gradient += whole("grad_total")
    return {
        "grad_x": gradient * factor,
        "grad_residual": gradient,
        "grad_input_bias": gradient.sum((0, *_ROWS)),
        "grad_weight": (projected * scale).sum(0),
        "grad_bias": (plain * scale).sum(0),
        "grad_scale": projected * weight + plain * bias,
        "grad_shift": plain,
    }
