"""Decides, call by call, whether a graph's programs are launched directly or replayed."""

import operator
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridops._base import log, settings
from hybridops._dispatch.dispatcher import background
from hybridops._graph.cuda_graphs import pool, threads
from hybridops._graph.cuda_graphs.captured import FailedCall
from hybridops._graph.cuda_graphs.copies import Layout, NotCapturable
from hybridops._graph.cuda_graphs.pace import Pace
from hybridops._graph.cuda_graphs.recording import BackwardCall, Call, Recording
from hybridops._graph.program import Program
from hybridops._runtime import sharing, torch_private
from hybridops._runtime.replaying import replay
from hybridops.tune import isolation

# A replay costs the host about as much as so many calls.
_FEWEST_CALLS = 6
# The first two calls of a case are slow, because they write tapes.
_FIRST_MEASURED = 3
_MAX_CASES, _MAX_RECORDINGS = 128, 4
# While winners still change, a capture is used for so many times as long as it took.
_LIFETIME = 50
# Any GPU copies as many bytes in a second.
_COPY_RATE = 200e9
# Graphs may add this share to the program's peak memory, and so many bytes.
_GROWTH, _ALLOWANCE = 0.2, 192 << 20

# One call at a time chooses or captures. Any other is launched directly meanwhile.
_choosing = threading.Lock()


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda x: [x[i] for i in places]


def _bytes_of(values: Iterable[Any]) -> int:
    return sum(each.nbytes for each in values if isinstance(each, Tensor))


def _bytes_made(values: Iterable[Any], inputs: Iterable[Any]) -> int:
    """Of the memory that they hold, and that no input has."""
    held = {torch_private.storage_of(e): e for e in values if isinstance(e, Tensor)}
    given = {torch_private.storage_of(e) for e in inputs if isinstance(e, Tensor)}
    return sum(held[each].untyped_storage().nbytes() for each in held.keys() - given)


def _switches(index: int) -> tuple[Any, ...]:
    return *torch_private.kernel_switches(), sharing.barred(index)


def _is_ordinary_call(index: int) -> bool:
    """A checkpoint must get the saved tensors, and a tracer or a capture must see the work."""
    is_seen = torch_private.saved_tensor_hooks() or isolation.is_watched()
    return not (is_seen or isolation.is_capturing(index))


@dataclass(eq=False)
class _Case:
    """The calls that could share a CUDA graph."""

    epoch: int
    addresses: Sequence[int]
    calls: int = 0
    # When it is next measured, or captured.
    due: int = _FIRST_MEASURED
    pace: Pace | None = None
    # The host's time for a call, once the GPU is known to wait for that.
    host_seconds: float = 0
    warm_threads: set[int] = field(default_factory=set)
    saved_on_host: Collection[int] = ()
    # Of the results and the gradients, and of what forward saves.
    made_bytes: int = 0
    saved_bytes: int = 0
    # The latest backward, and whether a graph could do it.
    backward: BackwardCall | None = None
    is_replayable: bool = True
    recordings: list[Recording] = field(default_factory=list)
    expiry: float = 0

    def put_off(self) -> None:
        self.due = 2 * self.calls


class Ticket(NamedTuple):
    """What a forward leaves for its backward. After a replay, that is the hold on its pool."""

    case: _Case
    gpu: int
    recording: Recording | None = None
    lease: pool.Lease | None = None
    pace: Pace | None = None

    def backward(
        self, program: Program, reads: frozenset[int], saved: dict[int, Any], tangents: Any
    ) -> list[Any] | None:
        """The gradients, if it can replay. Otherwise it moves all that was saved into `saved`."""
        case, recording, call = self.case, self.recording, None
        if not (torch_private.keeps_graph() or isolation.is_capturing(self.gpu)):
            layouts = [None if each is None else Layout.of(each) for each in tangents]
            call = BackwardCall(program, reads, layouts, _switches(self.gpu))
        case.backward, case.is_replayable = call, call is not None
        if recording is None:
            return None
        if recording.fits(call, saved) and (found := recording.backward(saved, tangents)):
            return found
        recording.take_saved(saved)
        for place in case.saved_on_host:  # attention keeps its seed on the GPU only in a capture
            saved[place] = saved[place].cpu()
        case.recordings = []
        case.put_off()
        return None


class Launcher:
    """For a forward program, on the GPU with this index. It changes the `mutated` inputs in place.

    Those and the parameters are used where they lie, so their addresses tell the cases apart. So is
    any other input, until it is seen to move.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        mutated: Collection[int],
        index: int,
        is_random: bool,
    ) -> None:
        self._program, self._index, self._is_random = program, index, is_random
        self._is_possible = index >= 0 and program.calls >= _FEWEST_CALLS
        tensors = {place: x for place, x in enumerate(inputs) if isinstance(x, Tensor)}
        fixed = [i for i, x in tensors.items() if i in mutated or isinstance(x, nn.Parameter)]
        # This is how Dynamo passes a float that has changed.
        self._numbers = [
            place
            for place, x in tensors.items()
            if x.is_cpu and x.dtype == torch.float64 and not x.dim() and place not in fixed
        ]
        self._loose = sorted(tensors.keys() - {*fixed, *self._numbers})
        self._fixed_of, self._loose_of = _picker(fixed), _picker(self._loose)
        self._plain_of = _picker([place for place in range(len(inputs)) if place not in tensors])
        self._cases: dict[Any, _Case] = {}
        self._moving: set[int] = set()
        self._outside: set[Any] = set()
        self._has_run = False

    def awaits_kernels(self) -> bool:
        """Once a first run has asked for the kernels, stock's ops are faster than their fallbacks.

        A checkpoint's recomputation must save what its forward saved, so that cannot change over.
        """
        if not (background.has_fallbacks and self._has_run and _is_ordinary_call(self._index)):
            return False
        background.attend()
        return background.has_fallbacks and not self.has_recordings()

    def has_recordings(self) -> bool:
        return any(each.recordings for each in tuple(self._cases.values()))

    def _case_of(self, setting: str, symbols: Sequence[int], inputs: Sequence[Any]) -> _Case:
        key = (
            setting,
            _switches(self._index),
            torch.is_inference_mode_enabled(),
            *symbols,
            *self._plain_of(inputs),
            *(repr(inputs[place].item()) for place in self._numbers),
            *map(Tensor.data_ptr, self._fixed_of(inputs)),
        )
        addresses = [*map(Tensor.data_ptr, self._loose_of(inputs))]
        case = self._cases.pop(key, None)
        if case and case.epoch != replay.epoch and not self._outlasts_winners(case):
            case = None
        if case is None:
            case = _Case(replay.epoch, addresses)
            if len(self._cases) >= _MAX_CASES:
                del self._cases[next(iter(self._cases))]
        self._cases[key] = case
        if addresses != case.addresses:
            pairs = zip(self._loose, addresses, case.addresses, strict=True)
            moved = {place for place, now, before in pairs if now != before}
            self._moving |= moved
            case.recordings = [each for each in case.recordings if moved <= each.moving]
            case.addresses = addresses
        return case

    def _outlasts_winners(self, case: _Case) -> bool:
        """An earlier winner is still right, and a capture for each new one would cost too much."""
        if case.recordings and background.has_tasks and time.monotonic() < case.expiry:
            return True
        if case.recordings and isolation.may_wait(self._index) and threads.others_are_idle():
            case.recordings = []
            pool.empty_cache(spares_pools=False)  # as all their graphs are out of date
        return False

    def forward(
        self,
        setting: str,
        symbols: Sequence[int],
        inputs: Sequence[Any],
        directly: Callable[[], tuple[Any, Any]],
    ) -> tuple[Any, Any, Ticket | None]:
        """The outputs and the saved values. Those that a replay leaves in its pool are None."""
        ticket, self._has_run = None, True
        if settings.graphs() and self._is_possible and _is_ordinary_call(self._index):
            background.attend()
            if _choosing.acquire(blocking=False):
                try:
                    ticket = self._choose(setting, symbols, inputs)
                finally:
                    _choosing.release()
        if ticket is None:
            return *directly(), None
        if ticket.recording:
            return *ticket.recording.forward(inputs), ticket
        case = ticket.case
        is_measured = case.calls >= case.due and not (case.pace or case.host_seconds)
        pace = Pace(self._index) if is_measured and not torch_private.is_profiling() else None
        outputs, saved = directly()
        if pace:
            pace.stop()
            case.pace = pace
            case.saved_on_host = [i for i, x in enumerate(saved) if getattr(x, "is_cpu", False)]
            # Gradients are as large as their inputs.
            wanting = (x for x in inputs if saved and getattr(x, "requires_grad", False))
            case.made_bytes = _bytes_of([*outputs, *wanting])
            case.saved_bytes = _bytes_made(saved, inputs)
        case.warm_threads.add(threading.get_ident())
        return outputs, saved, ticket._replace(pace=pace) if pace else ticket

    def _choose(self, setting: str, symbols: Sequence[int], inputs: Sequence[Any]) -> Ticket:
        case = self._case_of(setting, symbols, inputs)
        case.calls += 1
        ticket = self._free_recording(case)
        if ticket is None and self._should_capture(case):
            details = frozenset(self._moving), self._numbers, self._is_random
            ticket = self._capture(case, Call(self._program, setting, symbols, inputs, *details))
        return ticket or Ticket(case, self._index)

    def _free_recording(self, case: _Case) -> Ticket | None:
        for recording in case.recordings:
            if lease := recording.pool.lease():
                return Ticket(case, self._index, recording, lease)
            if recording.pool.is_lost:
                case.recordings = [each for each in case.recordings if each is not recording]
                case.put_off()
        return None

    def _should_capture(self, case: _Case) -> bool:
        if (pace := case.pace) and (is_the_hosts := pace.is_the_hosts()) is not None:
            case.pace, case.host_seconds = None, pace.host_seconds * is_the_hosts
            if not is_the_hosts:
                case.put_off()
        return (
            case.host_seconds > 0
            and case.calls >= case.due
            and case.is_replayable
            and len(case.recordings) < _MAX_RECORDINGS
            and threading.get_ident() in case.warm_threads
            and not background.has_fallbacks
            and isolation.may_wait(self._index)
            and threads.others_are_idle()
        )

    def _capture(self, case: _Case, call: Call) -> Ticket | None:
        if case.backward and case.backward.switches != _switches(self._index):
            return None
        if not self._are_copies_cheap(case, call):
            log.once("a graph is launched directly, because a replay would copy too much")
            case.put_off()
            return None
        began = time.monotonic()
        try:
            lease = pool.lease_any(self._index, case.saved_bytes)
            recording = Recording(lease, call, case.backward, self._outside)
        except FailedCall as failure:
            log.once(f"{failure.args[0]} runs between CUDA graphs: {failure.__cause__}")
            self._outside.add(failure.args[0])
            return None
        except NotCapturable as reason:
            log.once(f"a graph is launched without CUDA graphs, because {reason}")
            self._is_possible = False
            return None
        except RuntimeError as error:
            log.once(f"a CUDA graph could not be captured: {error}")
            case.put_off()
            return None
        if not self._is_affordable(case, recording.pool):
            log.once("a CUDA graph is not kept, because it takes too much memory")
            case.put_off()
            del recording, lease
            pool.empty_cache()
            return None
        log.once(f"a CUDA graph replays {self._program.calls} calls")
        case.recordings = [*case.recordings, recording]
        case.expiry = (now := time.monotonic()) + _LIFETIME * (now - began)
        return Ticket(case, self._index, recording, lease)

    def _allowance(self) -> float:
        return _GROWTH * torch.cuda.max_memory_allocated(self._index) + _ALLOWANCE

    def _are_copies_cheap(self, case: _Case, call: Call) -> bool:
        copied = case.made_bytes + _bytes_of(call.inputs[place] for place in call.moving)
        return copied <= _COPY_RATE * case.host_seconds and case.made_bytes <= self._allowance()

    def _is_affordable(self, case: _Case, home: pool.Pool) -> bool:
        """Direct launches share the memory that is not saved, but each pool has its own. Nor can
        the gradients take the place of what a pool has saved.
        """
        home.saved_bytes = max(home.saved_bytes or 0, case.saved_bytes)
        home.made_bytes = max(home.made_bytes, case.made_bytes)
        pools = pool.all_on(self._index)
        scratch = {e: max(e.size - max((e.saved_bytes or 0) - e.made_bytes, 0), 0) for e in pools}
        usual = max(size for each, size in scratch.items() if each.saved_bytes is not None)
        is_modest = sum(scratch.values()) - usual <= self._allowance()
        return is_modest and isolation.has_room(self._index, case.made_bytes + home.size // 8)
