"""What a GatedProblem's kernels should write."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hybridops._base.activations import activate, backpropagate
from hybridops._ops.gated.problem import GatedProblem


def expected(problem: GatedProblem, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shape, halves = (problem.runs, problem.length), problem.halves
    if halves:
        value, gate = given["value"].view(problem.runs, -1).float().chunk(2, 1)[::halves]
    else:
        value, gate = (
            given[n].as_strided(shape, (problem.pitch, 1)).float() for n in ("value", "gate")
        )
    opened = activate(gate, problem.activation)
    if problem.direction == "forward":
        return {"y": value * opened}
    gradient = given["grad_y"].view(shape).float()
    both = gradient * opened, backpropagate(gate, gradient * value, problem.activation)
    if halves:
        return {"grad_value": torch.cat(both[::halves], 1)}
    return {"grad_value": both[0], "grad_gate": both[1]}
