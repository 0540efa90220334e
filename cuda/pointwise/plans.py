"""The CUDA backend's configurations and plans for expressions, and its text for one."""

import functools
import struct

import torch

from hybridops._base.plan import Device, Plan, Step
from hybridops._ops.pointwise import printing, schedule
from hybridops._ops.pointwise.expression import Expression
from hybridops._ops.pointwise.problem import PointwiseProblem
from hybridops._ops.pointwise.schedule import PointwiseConfig
from hybridops._ops.pointwise.schedule import resized as resized

_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}
_WORDS = {
    "input": "at.template input<{number}>()",
    "scalar": "at.scalar({number})",
    "cast": "cast<{type}>({0})",
    "unpack": "Run<{type}, 2>::from_word({0})[{number}]",
    "pack": "Run<{number}, 2>::word({0}, {1})",
    "reduction": "at.template reduction<{number}>({0})",
    "line": "  const {type} {name} = {value};",
}


def _literal(text: str, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"{int(text) % 2**64}ull" if int(text) < -(2**31) else text
    if text.lstrip("-") in ("inf", "nan"):
        return f"__uint_as_float(0x{struct.pack('>f', float(text)).hex()})"
    return f"{text}f"


@functools.lru_cache(maxsize=1024)
def printed(expression: Expression) -> str:
    results = enumerate(expression.results, expression.inputs)
    return "\n".join(
        [
            f"using Types = List<{', '.join(_TYPES[each] for each in expression.dtypes)}>;",
            "template <class Element>",
            "__forceinline__ __device__ static void evaluate(const Element& at) {",
            *printing.lines(expression, printing.Dialect("cuda", _TYPES, _WORDS, _literal)),
            *(f"  at.template result<{place}>(v{each.value});" for place, each in results),
            "}",
        ]
    )


def _with_text(step: Step, expression: Expression) -> Step:
    text = printed(expression)
    own = {"admits_late": True, "has_angles": "at.angle(" in text}
    return step._replace(constants=step.constants | own, text=text)


def configs(problem: PointwiseProblem, device: Device) -> list[PointwiseConfig]:
    return [*dict.fromkeys(schedule.staged_configs(problem)), *schedule.configs(problem)]


def plan(problem: PointwiseProblem, config: PointwiseConfig, device: Device) -> Plan:
    return schedule.plan("cuda", problem, config, device, _with_text)
