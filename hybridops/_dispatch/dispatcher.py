"""Decides what runs a call: the PyTorch composition, or which plan of which backend."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import torch

from hybridops._base import log, settings
from hybridops._base.plan import BackendError, Problem, Tunable
from hybridops._base.tensors import is_strided
from hybridops._dispatch import precompile
from hybridops._runtime import backends, host, override, sharing
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Executable, Tensors
from hybridops._runtime.replaying import recording, replay
from hybridops._runtime.replaying.resizable import Resizable
from hybridops._runtime.replaying.traced import Untraceable, mapped, value_of
from hybridops._runtime.replaying.tracing import Tracer
from hybridops._runtime.torch_private import constant, in_forward_mode, in_func_transform, is_fake
from hybridops.tune import collector, isolation
from hybridops.tune.background import Background
from hybridops.tune.entry import describe
from hybridops.tune.plan_search import PlanSearch
from hybridops.tune.search import Answer, Search

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_OFF = "as tuning is off"

# Inputs of ever new sizes would otherwise fill the memory. A dropped winner is still on disk.
_MAX_CHOICES = 2048
# So many sizes in one bucket are no longer those of a model's layers.
_SIZES_THAT_CHANGE = 3

_lock = threading.RLock()
# The problem, the setting, the device's index; whether in deterministic mode, and what is barred.
_Key = tuple[Tunable, str, int, tuple[bool, tuple[str, ...]]]
_chosen: dict[_Key, Any] = {}
# What runs until the background has a winner, or while timing is off or forbidden.
_provisional: dict[_Key, Any] = {}
_sizes_in_bucket = collections.Counter[int]()


def _key(problem: Tunable, setting: str, index: int) -> _Key:
    rules = torch.are_deterministic_algorithms_enabled(), sharing.barred(index)
    return problem, setting, index, rules


def _remember(choices: dict[_Key, Any], key: _Key, choice: object) -> None:
    with _lock:
        choices[key] = choice
        if len(choices) > _MAX_CHOICES:
            del choices[oldest := next(iter(choices))]
            if choices is _provisional:
                background.drop(oldest)
                replay.settle(oldest, is_replaced=True)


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


def covers(x: torch.Tensor, setting: str | None = None) -> bool:
    """Whether a kernel would run. Unlike `kernel_setting`, this neither raises nor logs."""
    setting = setting or override.backend()
    if setting == "torch" or uncovered(x, "x", setting):
        return False
    return not x.is_cuda or _has_backend(setting, x.device.index)


def run(problem: Problem, setting: str, tensors: Tensors, scalars: Sequence[float] = ()) -> None:
    """Runs the problem on the device of the first tensor. Fake tensors need no launch."""
    first = tensors[0]
    assert first is not None
    index = first.get_device()
    if is_fake(first):
        return precompile.announce(problem, index)
    if type(tracer := recording.thread.recorder) is Tracer:
        example = _example(tracer, problem, setting, index, "plan")
        return Resizable(example, problem).add_to(tracer, tensors, scalars)
    precompile.look_ahead(problem, setting, index)
    key = _key(problem, setting, index)
    (_chosen.get(key) or _choose(key))(tensors, scalars)


def _example(tracer: Tracer, problem: Tunable, setting: str, index: int, needs: str) -> Any:
    """What has just run the problem at the values of its sizes. It `needs` this attribute."""
    key = _key(mapped(value_of, problem), setting, index)
    if not hasattr(example := _chosen.get(key) or _provisional.get(key), needs):
        tracer.spoil(may_retry=True)
        raise Untraceable
    tracer.guesses += [key] * (key not in _chosen)
    return example


def run_found(problem: Tunable, setting: str, kind: type[Search[Any]], tensors: Any) -> None:
    """The same as `run`, with the answer of a library's search."""
    index = tensors[0].get_device()
    if type(tracer := recording.thread.recorder) is Tracer:
        _example(tracer, problem, setting, index, "add_to").add_to(tracer, problem, tensors)
    else:
        decide(problem, setting, index, kind)(tensors)


def decide(problem: Tunable, setting: str, index: int, kind: type[Search[Any]]) -> Any:
    """The answer of another search than that for plans, under the same rules."""
    if type(recording.thread.recorder) is Tracer:
        raise Untraceable
    key = _key(problem, setting, index)
    return _chosen.get(key) or _settle(key, kind)


def winners() -> dict[Tunable, Candidate]:
    """What has run each problem so far, the latest last."""
    return {key[0]: found.candidate for key, found in (_provisional | _chosen).items()}


def forget() -> None:
    """Drops this process's choices. The disk cache stays."""
    _chosen.clear()
    _provisional.clear()
    _sizes_in_bucket.clear()
    precompile.forget()
    background.clear()
    replay.forget()


def _choose(key: _Key) -> Executable:
    executable: Executable = _settle(key, PlanSearch)
    return executable


def _ban(index: int) -> str | None:
    """Why there can be no trial now."""
    if not settings.tunes() or collector.is_on():
        return _OFF
    return "as a graph is being captured" if index >= 0 and isolation.is_capturing(index) else None


def _answer(search: Search[Any], untimed: bool, ban: str | None) -> Answer:
    if untimed:
        return Answer(search.guess(), "by the heuristic, as timing may not choose")
    if ban:
        return search.untried(ban)
    if not settings.waits():
        return search.fallback() or search.untried()
    if recalled := search.recall(may_tune=True):
        return Answer(*recalled)
    found = search.tune("quick", hurried=True)
    return search.answer(found) if found else Answer(search.guess(), "by the heuristic")


def _adopt(key: _Key, answer: Answer | None) -> None:
    with _lock:
        before = _provisional.pop(key, None)
        if answer:
            log.once(f"{describe(key[0])} runs on {answer.loaded.candidate}, {answer.how}")
            _remember(_chosen if answer.is_final else _provisional, key, answer.loaded)
        is_same = answer and before and answer.loaded.candidate == before.candidate
        if before and not (is_same and key in _provisional):
            replay.settle(key, is_replaced=not is_same)


background = Background[_Key](_adopt)


def _count_in_bucket(problem: Tunable) -> None:
    if len(_sizes_in_bucket) > _MAX_CHOICES:
        _sizes_in_bucket.clear()
    _sizes_in_bucket[bucket := hash(repr(problem._asdict() | problem.bucket()))] += 1
    recording.thread.resizes += _sizes_in_bucket[bucket] >= _SIZES_THAT_CHANGE


def _settle(key: _Key, kind: type[Search[Any]]) -> Any:
    problem, setting, index, (deterministic, _) = key
    background.attend()
    guess = _provisional.get(key)
    if guess and (recorder := recording.current()):
        recorder.guesses.append(key)
    elif not guess:
        _count_in_bucket(problem)
    if guess and key in background and not settings.waits():
        return guess
    ban = _ban(index)
    # A tape may hold neither a search, nor a guess that lasts only as long as a capture.
    if (ban != _OFF or not guess) and (recorder := recording.current()):
        recorder.spoil(may_retry=True)
    if ban and guess:
        return guess
    interprets = index < 0 or (setting == "triton" and settings.interpreting())
    if not interprets:
        host.begin(settings.waits())
    untimed = deterministic or interprets

    def search_and_adopt() -> Any:
        with _lock:
            if found := _chosen.get(key) or (not guess and _provisional.get(key)):
                return found
            search = kind(problem, setting, index)
            if not untimed:
                collector.note(search)
            answer = _answer(search, untimed, ban)
            background.drop(key)
            _adopt(key, answer)
            if not answer.is_final and ban != _OFF:
                background.add(key, search, answer)
            return answer.loaded

    may_try = settings.waits() and not (untimed or ban)
    return isolation.outside_any_pool(index, search_and_adopt) if may_try else search_and_adopt()
