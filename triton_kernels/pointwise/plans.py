"""The Triton backend's configurations and plans for expressions, and its text for one."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from hybridops._base.plan import Device, Plan, Step, power_of_two_above
from hybridops._ops.pointwise import printing, schedule
from hybridops._ops.pointwise.expression import DTYPES, ROUGH, Expression
from hybridops._ops.pointwise.problem import PointwiseProblem
from hybridops._ops.pointwise.schedule import PointwiseConfig
from hybridops._ops.pointwise.schedule import resized as resized

_TYPES = {each: str(each).replace("torch", "tl") for each in DTYPES} | {torch.bool: "tl.int1"}
_WORDS = {
    "input": "held(inputs[{number}], {type})",
    "scalar": "constant(scalars[{number}], tl.float32)",
    "cast": "cast({0}, {type})",
    "unpack": "unpack({0}, {number}, {type})",
    "pack": "pack({0}, {1}, tl.{number}, {type})",
    "reduction": "rows[{number}]",
    "line": "    {name} = {value}",
}


def _literal(text: str, dtype: torch.dtype) -> str:
    if text == "-0.0":
        return "negative(constant(0, {type}))"
    return f"constant({f'float({text!r})' if text[-1].isalpha() else text}, {{type}})"


def _tuple(values: Iterable[int]) -> str:
    return f"({''.join(f'v{each}, ' for each in values)})"


@functools.lru_cache(maxsize=1024)
def printed(expression: Expression) -> str:
    """It returns the results, and then what each reduction takes in."""
    terms = (expression.instructions[each].arguments[0] for each in expression.phases)
    return "\n".join(
        [
            "from hybridops.triton_kernels.pointwise.functions import *",
            "@triton.jit",
            "def evaluate(inputs, scalars, rows):",
            *printing.lines(expression, printing.Dialect("triton", _TYPES, _WORDS, _literal)),
            f"    return {_tuple([*(each.value for each in expression.results), *terms])}",
        ]
    )


# A row of up to so many patches for each thread is cut into as many tiles. Left to itself, Triton
# would spread it over all the threads that it can, and its reductions would then cost most.
_MAX_PARTS = 8


def _with_text(step: Step, expression: Expression) -> Step:
    span = step.constants["span"]
    parts = span if expression.phases and span <= _MAX_PARTS else 1
    products = (expression.instructions[each] for each in expression.having("mul"))
    own = {"parts": parts, "rounds_products": any(each.detail != ROUGH for each in products)}
    return step._replace(constants=step.constants | own, text=printed(expression))


def _fitted(span: int) -> int:
    return span if span <= _MAX_PARTS else power_of_two_above(span)


def configs(problem: PointwiseProblem, device: Device) -> list[PointwiseConfig]:
    found = schedule.configs(schedule.in_rows(problem), _fitted)
    best, expression = found[0], problem.expression
    if expression.phases and best.width * best.height == 1 and best.lanes <= 32:
        # Short rows of single elements need more loads on their way at once.
        more: dict[str, Any] = {"blocks": 8} if expression.has_totals else {"depth": 2}
        found += [each._replace(**more) for each in found]
    return list(dict.fromkeys(found))


def plan(problem: PointwiseProblem, config: PointwiseConfig, device: Device) -> Plan:
    return schedule.plan("triton", schedule.in_rows(problem), config, device, _with_text)
