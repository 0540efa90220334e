"""Writes an expression of pairs out for both sides, so that one thread has a whole pair.

An operand whose sides lie apart becomes two. One whose sides are neighbours in memory becomes a
tensor of integers that are twice as wide, and so still travels in wide accesses.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from hybridops._base.plan import Step, widest_in
from hybridops._ops.pointwise.expression import FLOATS, Expression, Result
from hybridops._ops.pointwise.problem import PointwiseProblem
from hybridops._ops.pointwise.values import Builder, Value

Form = Literal["single", "apart", "packed"]
_WORDS = {2: torch.int32, 4: torch.int64}


class Place(NamedTuple):
    """Where the kernel finds an operand: in this one of the call's, and on this side."""

    operand: int
    form: Form = "single"
    side: int = 0


def _forms(problem: PointwiseProblem) -> Iterator[Form]:
    expression = problem.expression
    totals = [None] * expression.inputs + [each.total for each in expression.results]
    for place, (gap, dtype) in enumerate(zip(problem.gaps, expression.dtypes, strict=True)):
        is_plain = dtype in FLOATS and problem.aligned[place] and not totals[place]
        if gap == 1 and is_plain and not any(each % 2 for each in problem.strides[place]):
            yield "packed"
        else:
            yield "apart" if gap else "single"


@functools.lru_cache(maxsize=1024)
def for_both_sides(expression: Expression, forms: tuple[Form, ...]) -> Expression:
    builder, values, results = Builder({}), list[list[Value]](), list[Result]()
    for function, dtype, arguments, detail in expression.instructions:
        given = [values[each] for each in arguments]
        if function == "input" and forms[int(detail)] == "packed":
            word = builder.input(detail, _WORDS[dtype.itemsize])
            both = [builder.add("unpack", dtype, word, detail=side) for side in "01"]
        elif function == "input":
            sides = "01" if forms[int(detail)] == "apart" else "00"
            both = [builder.input((detail, side), dtype) for side in sides]
        elif function == "side":
            both = [given[0][int(detail)]] * 2
        elif function == "pair":
            both = [each[0] for each in given]
        else:
            both = [
                builder.add(function, dtype, *(each[side] for each in given), detail=detail)
                for side in (0, 1)
            ]
        values.append(both)
    for result, form in zip(expression.results, forms[expression.inputs :], strict=True):
        both = values[result.value]
        if form == "packed":
            wide, name = _WORDS[result.dtype.itemsize], str(result.dtype).removeprefix("torch.")
            results.append(Result(builder.add("pack", wide, *both, detail=name).place, wide))
        else:
            results += (result._replace(value=e.place) for e in both[: 1 + (form == "apart")])
    return builder.expression(results)


def _is_aligned(problem: PointwiseProblem, place: Place) -> bool:
    """For a second side, it is enough that its runs are."""
    most = 16 // problem.expression.dtypes[place.operand].itemsize
    strides = problem.strides[place.operand]
    inner = (len(problem.along) - 1, -1) if place.side else ()
    runs = (widest_in(problem.shape[axis], most) for axis in inner if strides[axis] == 1)
    return problem.aligned[place.operand] and not any(problem.gaps[place.operand] % n for n in runs)


def unrolled(problem: PointwiseProblem) -> tuple[PointwiseProblem, list[Place]]:
    """The same work without pairs, and where its operands are."""
    if not problem.gaps:
        return problem, [*map(Place, range(len(problem.strides)))]
    forms = tuple(_forms(problem))
    places = [Place(i, e, side) for i, e in enumerate(forms) for side in range(1 + (e == "apart"))]
    flat = problem._replace(
        expression=for_both_sides(problem.expression, forms),
        strides=tuple(
            tuple(each // (1 + (form == "packed")) for each in problem.strides[operand])
            for operand, form, _ in places
        ),
        aligned=tuple(_is_aligned(problem, each) for each in places),
        gaps=(),
    )
    return flat, places


def relocated(step: Step, problem: PointwiseProblem, places: list[Place]) -> Step:
    """A step of the unrolled problem, on the operands of the problem itself."""
    named = {f"tensors_{number}": each for number, each in enumerate(places)}
    arguments, shifted, words = dict(step.arguments), [], []
    for number in range(step.constants["operands"]):
        # Partial totals lie in a workspace.
        operand, form, side = named.get(str(arguments[f"tensors_{number}"]), Place(-1))
        if operand >= 0:
            arguments[f"tensors_{number}"] = f"tensors_{operand}"
        if problem.gaps:
            arguments[f"shifts_{number}"] = problem.gaps[operand] if side else 0
        shifted.append(side)
        words.append(int(form == "packed"))
    constants = step.constants | {"shifted": tuple(shifted), "packed": tuple(words)}
    return step._replace(arguments=arguments, constants=constants)
