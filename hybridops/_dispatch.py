"""Decides what runs a call: the PyTorch composition, or which plan of which backend."""

import functools
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch._subclasses import FakeTensor

from hybridops import _backends, _settings
from hybridops._backends import Candidate
from hybridops._executable import Executable, Tensors
from hybridops._plan import BackendError, Problem, Question, describe_device
from hybridops.tune import search

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_log = logging.getLogger("hybridops")
_lock = threading.RLock()
_Key = tuple[Question, str, int, bool]
_chosen: dict[_Key, Any] = {}
# Guesses that stand in while timing is off, or forbidden by a graph capture.
_provisional: dict[_Key, Any] = {}


class Search(Protocol):
    """The three ways to an answer, which has the winner as its `candidate`."""

    def recall(self) -> Any | None: ...
    def tune(self) -> Any | None: ...
    def guess(self) -> Any: ...


@functools.cache
def _usable(setting: str, index: int) -> tuple[str, ...]:
    """The backends that a setting may choose from on a device."""
    if index < 0:
        return ("triton",)
    names = tuple(_backends.PACKAGES) if setting == "auto" else (setting,)
    obstacles = {name: _backends.obstacle(name, describe_device(index)) for name in names}
    # A compiled kernel would always beat the interpreter, and timing that takes for ever.
    if setting == "auto" and _settings.interpreting() and not obstacles["cuda"]:
        return ("cuda",)
    usable = tuple(name for name in names if not obstacles[name])
    causes = [f"the {name} backend cannot run: {why}" for name, why in obstacles.items() if why]
    if causes and setting != "auto":
        raise BackendError(causes[0])
    if causes:
        instead = usable[0] if usable else "PyTorch's own ops"
        warnings.warn(f"hybridops goes on with {instead}; {'; '.join(causes)}", stacklevel=2)
    return usable


def _has_backend(setting: str, index: int) -> bool:
    return bool(_usable(setting, index))


# What torch.compiler.assume_constant_result sets; calling that would import all of Dynamo.
_has_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _uncovered(x: torch.Tensor, name: str, setting: str) -> str | None:
    if x.dtype not in DTYPES:
        return f"{name} is {x.dtype}, and the kernels take float32, bfloat16 and float16"
    if not x.is_cuda and not (x.is_cpu and setting == "triton" and _settings.interpreting()):
        hint = " (with TRITON_INTERPRET=1 it runs CPU tensors)" if setting == "triton" else ""
        return f"{name} is on {x.device}, and the kernels need a CUDA device{hint}"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "the kernels support neither torch.func transforms nor forward-mode autograd"
    return None


def kernel_setting(x: torch.Tensor, name: str = "x") -> str | None:
    """The backend setting to run kernels under, or None to run the PyTorch composition."""
    setting = _settings.backend()
    if setting == "torch":
        return None
    if cause := _uncovered(x, name, setting):
        if setting == "auto":
            return None
        raise BackendError(f"the {setting} backend cannot run this call: {cause}")
    return setting if not x.is_cuda or _has_backend(setting, x.device.index) else None


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is not torch.Tensor and isinstance(tensor, FakeTensor)


def run(problem: Problem, setting: str, tensors: Tensors, scalars: Sequence[float] = ()) -> None:
    """Runs the problem on the device of the first tensor. Fake tensors need no launch."""
    first = tensors[0]
    assert first is not None
    if is_fake(first):
        return
    key = problem, setting, first.get_device(), torch._C._get_deterministic_algorithms()
    (_chosen.get(key) or _choose(key))(tensors, scalars)


def decide(
    question: Question, setting: str, index: int, start_search: Callable[[Any, str, int], Search]
) -> Any:
    """The answer of another search than that for plans, under the same rules."""
    key = question, setting, index, torch._C._get_deterministic_algorithms()
    return _chosen.get(key) or _settle(key, start_search)


def winners() -> dict[Question, Candidate]:
    """What has run each problem so far, the latest last."""
    return {key[0]: found.candidate for key, found in (_provisional | _chosen).items()}


def forget() -> None:
    """Drops this process's choices. The disk cache stays."""
    _chosen.clear()
    _provisional.clear()


def _capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def _choose(key: _Key) -> Executable:
    executable: Executable = _settle(key, _search_plans)
    return executable


def _search_plans(problem: Problem, setting: str, index: int) -> Search:
    return search.PlanSearch(problem, _usable(setting, index), index)


def _settle(key: _Key, start_search: Callable[[Any, str, int], Search]) -> Any:
    question, setting, index, deterministic = key
    untimed = deterministic or index < 0 or (setting == "triton" and _settings.interpreting())
    may_time = _settings.autotune() and not untimed and not _capturing(index)
    if not may_time and key in _provisional:
        return _provisional[key]
    with _lock:
        if key in _chosen:
            return _chosen[key]
        searching = start_search(question, setting, index)
        found, how = None if untimed else searching.recall(), "from the cache"
        if found is None and may_time:
            found, how = searching.tune(), "tuned"
        table = _chosen if found or untimed or may_time else _provisional
        if found is None:
            found, how = searching.guess(), "by the heuristic"
        _log.info("%s runs on %s, %s", question, found.candidate, how)
        table[key] = found
        return found
