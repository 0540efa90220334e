"""One op with its shape and options, as flags or a line of a workload file give them."""

import functools
import inspect
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

import hybridops
from hybridops._base.activations import ACTIVATIONS, name_of
from hybridops._base.workload import COMMON_OPTIONS, FACTORS, Option, Workload
from hybridops._ops.registry import FAMILIES, OPS
from hybridops.tune import workloads

FORMAT = 1
_MAX_FILE_BYTES = 1 << 20
_MAX_LINE_LETTERS = 1000
_MAX_ELEMENTS = 1 << 40
_MAX_DIMENSIONS = 8

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "f32", "float"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], torch.float16),
}
_LAYOUTS = {
    **dict.fromkeys(["contiguous", "nchw"], "contiguous"),
    **dict.fromkeys(["channels_last", "nhwc"], "channels_last"),
}
_ANSWERS = dict.fromkeys(["yes", "true", "1"], True) | dict.fromkeys(["no", "false", "0"], False)


def _one_of(choices: Mapping[str, object]) -> Callable[[str], object]:
    def choose(text: str) -> object:
        if (name := re.sub(r"[-\s]+", "_", text).removeprefix("torch.")) not in choices:
            raise ValueError(f"the valid values are {', '.join(choices)}")
        return choices[name]

    return choose


def _count(text: str, least: int = 1) -> int:
    # A leading zero would be the rest of a number like 1,024.
    if not re.fullmatch(r"0|[1-9][0-9]{0,8}", text) or int(text) < least:
        raise ValueError(f"it must be a whole number from {least} to 999999999, in plain digits")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    inner = text.strip("()[], ").replace("\N{MULTIPLICATION SIGN}", "x")
    separator = "x" if "x" in inner else "," if "," in inner else None
    try:
        sizes = tuple(_count(each.strip()) for each in inner.split(separator))
    except ValueError:
        sizes = ()
    if not sizes:
        raise ValueError("it must be sizes of at least 1 in plain digits, such as 16x320x64x64")
    if len(sizes) > _MAX_DIMENSIONS or math.prod(sizes) > _MAX_ELEMENTS:
        raise ValueError(f"the limits are {_MAX_DIMENSIONS} dimensions and 2^40 elements")
    return sizes


def _padding(text: str) -> str | int:
    return text if text.isalpha() else _count(text, least=0)


def _axis(text: str) -> int:
    return -_count(text[1:]) if text.startswith("-") else _count(text, least=0)


def _activation(text: str) -> object:
    if text.endswith(")"):
        return name_of(text.replace(" ", ""))
    return _one_of({"none": None} | {each: each for each in ACTIVATIONS})(text)


_READERS: dict[object, Callable[[str], object]] = {bool: _one_of(_ANSWERS), int: _count}
_FACTOR = Option(_one_of({each: each for each in FACTORS}), f"one for each {', '.join(FACTORS)}")
# Those that several ops have, and then each family's own.
OPTIONS = {
    "shape": Option(_shape, "of the input, such as 16x320x64x64"),
    "dtype": Option(_one_of(_DTYPES), "float32, bfloat16 or float16"),
    "layout": Option(_one_of(_LAYOUTS), "contiguous or channels_last"),
    "parameters": Option(_one_of(_DTYPES), "the dtype of the weights and biases"),
    "backward": Option(bool, "yes or no"),
    "gradient": Option(_one_of(_LAYOUTS), "its layout, if not the output's"),
    "mode": Option(_one_of({"train": "train", "eval": "eval"}), "train or eval"),
    "activation": Option(_activation, "its name"),
    "residual": Option(bool, "yes or no"),
    "groups": Option(int, "GroupNorm's"),
    "kernel_size": Option(int, "of the pool or the convolution"),
    "stride": Option(int, "of the pool or the convolution"),
    "padding": Option(_padding, "a number; for a convolution also same, valid or causal"),
    "dilation": Option(int, "of the convolution"),
    "outputs": Option(int, "the output channels or features"),
    "dim": Option(_axis, "the axis that is normalised or halved"),
    **dict.fromkeys(["weight", "bias"], Option(bool, "yes or no")),
    **dict.fromkeys(["scale", "shift"], _FACTOR),
    "input_bias": Option(_one_of(_ANSWERS | {"plane": "plane"}), "yes, no, or plane for a norm"),
} | {name: each for family in FAMILIES.values() for name, each in family.options.items()}


def _options_of(op: str) -> tuple[list[str], list[str]]:
    """The required ones, and the others. They are the keywords of its builder."""
    _, *own = inspect.signature(OPS[op]).parameters.values()
    required = [each.name for each in own if each.default is each.empty]
    optional = [each.name for each in own if each.name not in required]
    return [COMMON_OPTIONS[0], *required], [*COMMON_OPTIONS[1:], *optional]


def _written(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value).lower().removeprefix("torch.")


def _normal(text: str) -> str:
    """Normalising a line, and splitting it, take time that grows with the square of its length."""
    text = " ".join(text.split())
    if len(text) > _MAX_LINE_LETTERS:
        raise ValueError(f"it is longer than the limit of {_MAX_LINE_LETTERS} characters")
    return unicodedata.normalize("NFKC", text).lower().strip()


def parse(op: str, given: Iterable[tuple[str, str]]) -> Workload:
    """Raises a ValueError for whatever the op itself would refuse, too."""
    if (name := _normal(op).replace("-", "_").removeprefix("hybridops.")) not in OPS:
        raise ValueError(f"{op!r} is not an op; they are {', '.join(OPS)}")
    (required, optional), options = _options_of(name), {}
    for key, text in given:
        if key not in required + optional:
            raise ValueError(
                f"{name} has no option {key!r}; it has {', '.join(required + optional)}"
            )
        if key in options:
            raise ValueError(f"{key} is given twice")
        try:
            kind = OPTIONS[key].kind
            options[key] = _READERS.get(kind, kind)(_normal(text).strip(" \t,;'\""))
        except ValueError as error:
            raise ValueError(f"{key} is {text.strip()!r}; {error}") from None
    if missing := [key for key in required if key not in options]:
        raise ValueError(f"{name} needs {' and '.join(missing)}")
    ordered = tuple((key, options[key]) for key in OPTIONS if key in options)
    line = " ".join([name, *(f"{key}={_written(value)}" for key, value in ordered)])
    workload = Workload(line, OPS[name], ordered)
    try:
        with hybridops.use_backend("torch"):
            instance = workload.build("meta")
            instance.ours(instance.x)
    except (RuntimeError, TypeError) as error:
        raise ValueError(str(error)) from error
    return workload


def parse_line(line: str) -> list[Workload]:
    head, *rest = re.split(r"([a-z][a-z_-]*)\s*=", line)
    pairs = [(key.replace("-", "_"), text) for key, text in zip(rest[::2], rest[1::2], strict=True)]
    if not head and pairs[0][0] == "format" and len(pairs) == 1:
        if pairs[0][1].strip() != str(FORMAT):
            raise ValueError(f"this release reads format {FORMAT}, not {pairs[0][1].strip()}")
        return []
    words = re.findall(r"[^\s,;:]+", head)
    if len(words) != 1:
        raise ValueError(
            "a line is a workload's name, or an op and then options such as shape=8x64"
        )
    if not pairs and words[0].replace("-", "_") not in OPS:
        return [*workloads.select(words)]
    return [parse(words[0], pairs)]


def read(file: Path) -> list[Workload]:
    with file.open("rb") as stream:
        content = stream.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{file} is larger than the limit of 1 MiB")
    # Only a comment has any use for a letter outside ASCII.
    text = content.decode(json.detect_encoding(content), errors="replace")
    found, parse_once = [], functools.cache(parse_line)
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        try:
            if content_of_line := _normal(line.partition("#")[0].strip("\ufeff\x1a")):
                found += parse_once(content_of_line)
        except ValueError as error:
            raise ValueError(f"{file}, line {number}: {error}") from error
    if not found:
        raise ValueError(f"{file} names no workload")
    return found
