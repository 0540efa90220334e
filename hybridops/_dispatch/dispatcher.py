"""Decides what runs a call: the PyTorch composition, or which plan of which backend."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from hybridops._base import log, settings
from hybridops._base.plan import BackendError, Problem, Tunable
from hybridops._base.tensors import is_strided
from hybridops._runtime import backends, override, recording, replay, sharing
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Executable, Tensors
from hybridops._runtime.torch_private import constant, in_forward_mode, in_func_transform, is_fake
from hybridops.tune import collector, compiling, hints
from hybridops.tune.entry import describe
from hybridops.tune.search import PlanSearch, Search

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

NO_KERNEL = "no backend runs here"
_OFF = "tuning is off"

# Inputs of ever new sizes would otherwise fill the memory. A dropped winner is still on disk.
_MAX_CHOICES = 2048

_lock = threading.RLock()
# The problem, the setting, the device's index; whether in deterministic mode, and what is barred.
_Key = tuple[Tunable, str, int, tuple[bool, tuple[str, ...]]]
_chosen: dict[_Key, Any] = {}
# Guesses that stand in while timing is off, or forbidden by a graph capture.
_provisional: dict[_Key, Any] = {}
_precompiled: dict[_Key, None] = {}


def _key(problem: Tunable, setting: str, index: int) -> _Key:
    rules = torch.are_deterministic_algorithms_enabled(), sharing.barred(index)
    return problem, setting, index, rules


def _remember(choices: dict[_Key, Any], key: _Key, choice: object) -> None:
    with _lock:
        choices[key] = choice
        if len(choices) > _MAX_CHOICES:
            del choices[next(iter(choices))]


@constant
def _has_backend(setting: str, index: int) -> bool:
    return bool(backends.usable(setting, index))


def uncovered(x: torch.Tensor, name: str, setting: str) -> str | None:
    if not is_strided(x):
        return f"{name} is sparse or nested, and the kernels take strided tensors"
    if x.dtype not in DTYPES:
        return f"{name} is {x.dtype}, and the kernels take float32, bfloat16 and float16"
    if not x.is_cuda and not (x.is_cpu and setting == "triton" and settings.interpreting()):
        hint = " (with TRITON_INTERPRET=1 it runs CPU tensors)" if setting == "triton" else ""
        return f"{name} is on {x.device}, and the kernels need a CUDA device{hint}"
    if in_func_transform() or in_forward_mode():
        return "the kernels support neither torch.func transforms nor forward-mode autograd"
    return None


def kernel_setting(x: torch.Tensor, name: str = "x") -> str | None:
    """The backend setting to run kernels under, or None to run the PyTorch composition."""
    setting = override.backend()
    if setting == "torch":
        return None
    if cause := uncovered(x, name, setting):
        if setting == "auto":
            log.once(f"PyTorch's own ops run where {cause}")
            return None
        raise BackendError(f"the {setting} backend cannot run this call: {cause}")
    return setting if not x.is_cuda or _has_backend(setting, x.device.index) else None


def run(problem: Problem, setting: str, tensors: Tensors, scalars: Sequence[float] = ()) -> None:
    """Runs the problem on the device of the first tensor. Fake tensors need no launch."""
    first = tensors[0]
    assert first is not None
    if is_fake(first):
        return
    key = _key(problem, setting, first.get_device())
    (_chosen.get(key) or _choose(key))(tensors, scalars)


def precompile(problem: Problem, setting: str, index: int) -> None:
    """Starts to compile for a problem that will soon be run on this GPU."""
    key = _key(problem, setting, index)
    if key not in _precompiled:
        _remember(_precompiled, key, None)
        may_tune = not (key[3][0] or settings.interpreting() or _ban(index))
        if may_tune and compiling.spare_cores() and backends.runtime():
            PlanSearch(problem, setting, index).precompile()


def decide(problem: Tunable, setting: str, index: int, kind: type[Search[Any]]) -> Any:
    """The answer of another search than that for plans, under the same rules."""
    key = _key(problem, setting, index)
    return _chosen.get(key) or _settle(key, kind)


def winners() -> dict[Tunable, Candidate]:
    """What has run each problem so far, the latest last."""
    return {key[0]: found.candidate for key, found in (_provisional | _chosen).items()}


def forget() -> None:
    """Drops this process's choices. The disk cache stays."""
    _chosen.clear()
    _provisional.clear()
    _precompiled.clear()
    replay.forget()


def _capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def _choose(key: _Key) -> Executable:
    executable: Executable = _settle(key, PlanSearch)
    return executable


def _answer(search: Search[Any], untimed: bool, ban: str | None) -> tuple[Any, str, bool]:
    """The winner, how it was found, and whether it is final. A `ban` on timing may end."""
    if untimed:
        return search.guess(), "by the heuristic, as timing may not choose", True
    if recalled := search.recall(may_tune=not ban):
        return *recalled, not ban or recalled[1] != hints.SIMILAR
    if ban:
        return search.guess(), f"by the heuristic, as {ban}", False
    if not (found := search.tune("quick", hurried=True)):
        return search.guess(), "by the heuristic", True
    winner, *others = found.ranked()
    how = f"tuned, at {found.times[winner]:.1f} µs"
    how += f" against {found.times[others[0]]:.1f} for {others[0]}" if others else ""
    return search.load(winner), how, True


def _ban(index: int) -> str | None:
    if not settings.autotune() or collector.is_on():
        return _OFF
    return "a graph is being captured" if index >= 0 and _capturing(index) else None


def _settle(key: _Key, kind: type[Search[Any]]) -> Any:
    problem, setting, index, (deterministic, _) = key
    untimed = deterministic or index < 0 or (setting == "triton" and settings.interpreting())
    ban = _ban(index)
    # A tape may hold neither a search, nor a guess that lasts only as long as a capture.
    if (ban != _OFF or key not in _provisional) and (recorder := recording.current()):
        recorder.spoil(may_retry=True)
    if ban and (guess := _provisional.get(key)):
        return guess
    with _lock:
        if key in _chosen:
            return _chosen[key]
        search = kind(problem, setting, index)
        if not untimed:
            collector.note(search)
        found, how, final = _answer(search, untimed, ban)
        log.once(f"{describe(problem)} runs on {found.candidate}, {how}")
        _remember(_chosen if final else _provisional, key, found)
        return found
