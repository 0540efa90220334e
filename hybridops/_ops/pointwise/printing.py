"""Prints an expression's instructions, in the words that a backend gives for them."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from hybridops._ops.pointwise.expression import REDUCTIONS, ROUGH, Expression, computed_in
from hybridops._ops.pointwise.functions import FUNCTIONS
from hybridops._ops.pointwise.values import Primitive


class Dialect(NamedTuple):
    """`words` has the text of each instruction that is no primitive, and of a whole line."""

    backend: str
    types: Mapping[torch.dtype, str]
    words: Mapping[str, str]
    literal: Callable[[str, torch.dtype], str]


def _text_of(function: str, is_rough: bool, backend: str) -> str:
    row = FUNCTIONS[function]
    assert isinstance(row, Primitive)
    forms = row.rough if is_rough and row.rough else (row.cuda, row.triton)
    return forms[backend == "triton"]


def lines(expression: Expression, dialect: Dialect) -> Iterator[str]:
    """The value of instruction 3 is named v3."""
    reductions = [*expression.phases]
    for place, (function, dtype, arguments, detail) in enumerate(expression.instructions):
        if function == "literal":
            text = dialect.literal(detail, dtype)
        elif function in REDUCTIONS:
            text, detail = dialect.words["reduction"], str(reductions.index(place))
        else:
            text = dialect.words.get(function) or _text_of(
                function, detail == ROUGH, dialect.backend
            )
        names = (f"v{each}" for each in arguments)
        value = text.format(*names, number=detail, type=dialect.types[dtype])
        held = dialect.types[computed_in(dtype)]
        yield dialect.words["line"].format(name=f"v{place}", value=value, type=held)
