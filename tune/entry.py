"""What one tuning found, in the JSON that the cache, exported files and shipped tables hold."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridops._base.family import FAMILIES, family_of
from hybridops._base.plan import Tunable
from hybridops._runtime.backends import Candidate

LEVELS = ("quick", "thorough")
# The reason for passing over a candidate that a waiting call had no time for.
LATE = "not ready in time"

_SIZES = "batch", "channels", "spatial", "height", "width", "length", "rows", "columns", "depth"
_TELLING = (
    "groups",
    "channels_last",
    "frozen",
    "activation",
    "residual",
    "slope",
    "saves",
    "gradients",
)

Json = dict[str, Any]


@dataclass
class Findings:
    """The microseconds of the candidates that are right, and why the others were passed over."""

    times: dict[Candidate, float] = field(default_factory=dict)
    rejected: dict[Candidate, str] = field(default_factory=dict)

    def ranked(self) -> list[Candidate]:
        return sorted(self.times, key=self.times.__getitem__)

    def is_complete(self) -> bool:
        return LATE not in self.rejected.values()

    def of_backend(self, name: str) -> "Findings":
        return Findings(
            {each: time for each, time in self.times.items() if each.backend == name},
            {each: why for each, why in self.rejected.items() if each.backend == name},
        )


def _plain(fields: Mapping[str, Any]) -> Json:
    """As they will be read back: tuples as lists, and dtypes by name."""
    text = json.dumps(fields, default=lambda dtype: str(dtype).removeprefix("torch."))
    return dict(json.loads(text))


def without_defaults(family: str, fields: Json) -> Json:
    """So that a problem can gain a field, with a default, and keep its stored winners."""
    defaults = _defaults(FAMILIES[family].problem)
    return {name: v for name, v in fields.items() if name not in defaults or v != defaults[name]}


@functools.cache
def _defaults(kind: Any) -> Json:
    return _plain(kind._field_defaults)


def fields_of(problem: Tunable) -> Json:
    return without_defaults(family_of(problem), _plain(problem._asdict()))


def bucket_of(problem: Tunable) -> Json:
    return without_defaults(family_of(problem), _plain(problem._asdict() | problem.bucket()))


def record(candidate: Candidate) -> Json:
    return {"backend": candidate.backend, "config": candidate.config._asdict()}


def is_record(value: object) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("backend"), str)
        and isinstance(value.get("config"), dict)
    )


def _is_timing(value: Any) -> bool:
    return (
        is_record(value)
        and isinstance(value.get("microseconds"), int | float)
        and 0 < value["microseconds"] < 1e12
    )


def is_ranking(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(_is_timing, value))


def find(timing: Json, offered: Sequence[Candidate]) -> Candidate | None:
    """A configuration may have gained fields since the timing, and those have their defaults."""

    def is_meant(candidate: Candidate) -> bool:
        stored = _defaults(candidate.config.__class__) | timing["config"]
        return record(candidate) == {"backend": timing["backend"], "config": stored}

    return next(filter(is_meant, offered), None)


def _gap(ours: object, theirs: object) -> float:
    if type(ours) is int and type(theirs) is int and min(ours, theirs) >= 0:
        return abs(math.log(ours + 1) - math.log(theirs + 1))
    return 0.0 if ours == theirs else 0.5 if isinstance(ours, bool) else 2.0


def nearest(timing: Json, offered: Sequence[Candidate]) -> Candidate | None:
    """The most similar one of the same backend. Some values of a configuration follow the size."""

    def distance(candidate: Candidate) -> float:
        ours = candidate.config._asdict()
        return sum(_gap(value, timing["config"].get(name)) for name, value in ours.items())

    return min((c for c in offered if c.backend == timing["backend"]), key=distance, default=None)


def describe_fields(fields: Mapping[str, Any]) -> str:
    """Leaves out what is absent, off or zero."""

    def word(name: str, value: object) -> str:
        if name == "expression" and isinstance(value, list):  # the names of its functions
            return "+".join(dict.fromkeys(each[0] for each in value[0] if each[2])) or "copy"
        if isinstance(value, list):
            return f"{name}={json.dumps(value, separators=(',', ':'))}"
        return name if value is True else str(value) if name == "direction" else f"{name}={value}"

    shown = {name: v for name, v in fields.items() if (any(v) if isinstance(v, list) else v)}
    return " ".join(word(name, value) for name, value in shown.items())


def describe_briefly(problem: Tunable) -> str:
    """Enough to tell apart the problems of one workload."""
    fields = _plain(problem._asdict())
    sizes = getattr(problem, "shape", None) or [fields[name] for name in fields if name in _SIZES]
    options = describe_fields({n: v for n, v in fields.items() if n in _TELLING and v != "input"})
    words = family_of(problem), fields.get("direction"), "x".join(map(str, sizes)), fields["dtype"]
    return " ".join(filter(None, (*words, options)))


def describe(problem: Tunable) -> str:
    return f"{family_of(problem)} {describe_fields(_plain(problem._asdict()))}"
