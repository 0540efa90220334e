"""Calls NVRTC. This imports no torch, so that a worker starts quickly."""

import functools
from typing import Any

from cuda.bindings import nvrtc


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return list(results)


@functools.cache
def version() -> str:
    return "NVRTC {}.{}".format(*_call(nvrtc.nvrtcVersion))


@functools.cache
def known_architectures() -> list[int]:
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    return list(known)


def build(source: str, headers: dict[bytes, bytes], options: list[bytes], form: str) -> bytes:
    """`form` is CUBIN or PTX."""
    contents, names = list(headers.values()), list(headers)
    create = nvrtc.nvrtcCreateProgram
    (program,) = _call(create, source.encode(), b"entry.cu", len(names), contents, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(*_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log[:-1].decode()}")
        image = bytes(*_call(getattr(nvrtc, f"nvrtcGet{form}Size"), program))
        _call(getattr(nvrtc, f"nvrtcGet{form}"), program, image)
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)
