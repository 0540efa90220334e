"""Decides which calls are recorded or traced, and keeps their tapes."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from hybridops._base import log
from hybridops._runtime import torch_private
from hybridops._runtime.replaying import recording
from hybridops._runtime.replaying.recording import Recorder, Tensors
from hybridops._runtime.replaying.tracing import Tracer

# A number that changes with every call, such as a momentum, would otherwise fill the memory.
MAX_SIGNATURES = 4096
# A form is traced once the dispatcher sees its sizes change, or it has come with so many. That
# ends once it has so many tapes, or has failed so often.
_MANY_SIZES, _MAX_TAPES, _MAX_FAILURES = 32, 64, 4


class Call(NamedTuple):
    """As the runtime describes it. The `form` is the signature without the `numbers`."""

    signature: bytes | None
    tensors: Tensors
    form: bytes
    numbers: Sequence[float]


# The tapes that hold each guess.
_holders: dict[object, list[Any]] = {}


class Library:
    """The runtime's table of tapes, and what is known of the calls that have none."""

    def __init__(self, runtime: ModuleType, records_at_once: bool) -> None:
        self.runtime, self.table, self._at_once = runtime, runtime.Table(), records_at_once
        self._worth_recording: dict[bytes, bool] = {}
        self._sizes = collections.Counter[bytes]()
        # Of each form whose sizes change.
        self._failures: dict[bytes, int] = {}

    def clear(self) -> None:
        self.table.clear()
        self._worth_recording.clear()
        self._sizes.clear()
        self._failures.clear()
        if not self._at_once:  # with the tapes of forward go those of backward
            _holders.clear()

    def run(self, call: Call, function: Callable[..., Any], *given: Any) -> Any:
        """If something is `given`, it has all the call's tensors and numbers."""
        signature, thread = call.signature, recording.thread
        # Dynamo, while it watches frames, would compile the recorder.
        if signature is None or torch_private.dynamo_callback():
            return function(*given)
        if len(self._worth_recording) >= MAX_SIGNATURES:
            self.clear()
        is_new = signature not in self._worth_recording
        costly_steps, resizes = thread.costly_steps, thread.resizes
        if self._worth_recording.get(signature, self._at_once and call.form not in self._failures):
            result = self._record(call, functools.partial(function, *given))
        else:
            result = function(*given)
            self._worth_recording.setdefault(signature, thread.costly_steps > costly_steps)
        self._sizes[call.form] += is_new
        if given and (thread.resizes > resizes or self._sizes[call.form] > _MANY_SIZES):
            self._failures.setdefault(call.form, 0)
        if is_new and self._trace(call, function, given):
            self._worth_recording.pop(signature, None)
        elif is_new and self._worth_recording.get(signature):
            # It stays with the plan that it has begun with.
            self.table.add(signature, None, False)
        return result

    def _record(self, call: Call, run: Callable[[], Any]) -> Any:
        assert call.signature
        with contextlib.closing(Recorder(self.runtime, call.tensors)) as recorder:
            with recorder.watching():
                result = run()
            count = self._add(recorder, result, call.signature)
        # A call that has a tape comes back here only once that has been retired.
        self._worth_recording[call.signature] = recorder.may_retry or count > 0
        return result

    def _add(self, recorder: Recorder, result: Any, key: bytes) -> int:
        """Gives the number of tapes under the key, or 0 if the recorder has none."""
        if not (tape := recorder.tape(result)):
            return 0
        for guess in recorder.guesses:
            _holders.setdefault(guess, []).append(tape)
        return int(self.table.add(key, tape, isinstance(recorder, Tracer)))

    def _trace(self, call: Call, function: Callable[..., Any], given: Any) -> bool:
        if (failures := self._failures.get(call.form, _MAX_FAILURES)) >= _MAX_FAILURES:
            return False
        if torch.are_deterministic_algorithms_enabled():  # a size's plan must not depend on others
            return False
        with contextlib.closing(Tracer(self.runtime, call.tensors, call.numbers)) as tracer:
            try:
                opened = [tracer.opened(each) for each in given]
                with tracer.watching():
                    result = function(*opened)
                count = self._add(tracer, result, call.form)
            except Exception as error:  # anything may refuse a traced number
                log.once(f"a call gets a tape for each size: {error!r}", logging.DEBUG)
                count = 0
        failures += not (count or tracer.may_retry)
        self._failures[call.form] = failures if count < _MAX_TAPES else _MAX_FAILURES
        return count > 0


def release(guess: object) -> list[Any]:
    """The tapes that hold it."""
    return _holders.pop(guess, [])
