"""What a ScaleShiftProblem's kernels should write, by PyTorch's ops."""

from collections.abc import Mapping

from torch import Tensor

from hybridops._base.activations import activate, backpropagate, clear_of_kinks, gate, is_open
from hybridops._ops.common import masks
from hybridops._ops.norm.reference import incoming
from hybridops._ops.scale_shift.problem import ScaleShiftProblem


def expected(
    problem: ScaleShiftProblem,
    given: Mapping[str, Tensor],
    factor: float = 1.0,
    offset: float = 0.0,
    gain: float = 1.0,
) -> dict[str, Tensor]:
    def shape(samples: bool, channels: bool, positions: bool = False) -> tuple[int, ...]:
        inner = problem.channels if channels else 1, problem.spatial if positions else 1
        return problem.batch if samples else 1, *inner[:: -1 if problem.channels_last else 1]

    def small(name: str, default: float) -> Tensor | float:
        if name not in given:
            return default
        like = problem.factors[name.removeprefix("residual_")]
        return given[name].float().view(shape(*like[1:]))

    def before_activation() -> Tensor:
        value = given["x"].view(whole).float() * scale
        value += small("shift", 0.0) + offset
        if "residual" in given:
            value += given["residual"].view(whole).float() * weight
        return value.mul_(gain)

    # Small numbers would leave results that are all within the tolerance.
    for name in given.keys() & {"x", "residual", "grad_y"}:
        given[name].div_(gain if name == "residual" else factor * gain)
    whole, activation = shape(True, True, True), problem.activation
    scale, weight = small("scale", 1.0) * factor, small("residual_scale", 1.0)
    if problem.recomputes:
        moved = given["x"].view(whole)
        step = moved.new_zeros(whole)
        clear_of_kinks(step, before_activation(), activation)
        moved.add_(step, alpha=1 / (factor * gain))
        del step
    if problem.direction == "forward":
        value = before_activation()
        found = (
            {"mask": masks.packed(is_open(value, activation))} if problem.slope == "mask" else {}
        )
        return found | {"y": activate(value, activation)}

    gradient = incoming(problem.as_norm(), given["grad_y"]).view(whole)
    if problem.slope == "mask":
        gradient = gate(masks.unpacked(given["mask"], gradient), gradient, activation)
    elif activation:
        value = before_activation() if problem.recomputes else given["x"].view(whole)
        gradient = backpropagate(value, gradient, activation)
    gradient *= gain
    found = {"grad_x": gradient * scale, "grad_residual": gradient * weight}
    for name, each in problem.summed.items():
        terms = gradient * given["x"].view(whole) * factor if name == "scale" else gradient
        found[f"grad_{name}"] = terms.sum_to_size(shape(*each[1:]))
    return found
