"""For one function, or for the forward of like modules: its captures, and what runs each call."""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from hybridops._base import log, settings
from hybridops._base.sizes import example_count
from hybridops._graph.tracing.quiet import quietly
from hybridops._patch import arguments, cases, checkpoints
from hybridops._patch.arguments import Description
from hybridops._runtime import override, torch_private
from hybridops.tune import isolation

if TYPE_CHECKING:
    from hybridops._graph.tracing.tracer import Trace

# How a thread runs the modules that are called now: none is captured; or each may be, even if it
# has no mark.
STOCK, PARTS = "stock", "parts"
_MAX_CAPTURES, _MAX_CASES, _MAX_BREAKS = 24, 256, 16
# A graph with fewer calls, and no tensor of so many elements, costs the host more than it saves.
_FEWEST_CALLS, _FEWEST_ELEMENTS = 8, 1 << 22
# Where all are that small, even the guards cost too much. So many calls then go without.
_REST = 32
_IN_BLOCKS = "its blocks are captured one by one, as it has many like ones"


class _Thread(threading.local):
    mode: str | None = None
    # The module whose forward is running.
    owner: nn.Module | None = None
    # For a report: each call's module, and its choice.
    notes: list[tuple[nn.Module | None, "Choice"]] | None = None


thread = _Thread()


@dataclass(eq=False)
class Choice:
    """What runs a call: the code of a trace, or else the stock code in this `mode`."""

    reason: str
    mode: str = STOCK
    trace: "Trace | None" = None
    # What the backend has made of the trace's graph.
    graphs: list[Any] = field(default_factory=list)
    # Why no earlier capture served.
    because: str = ""
    settings: tuple[Any, ...] = ()
    hits: int = 0
    # It measures this call.
    pace: Any = None

    def is_for(self, owner: nn.Module | None) -> bool:
        return self.trace is None or self.trace.is_for(owner)


_UNNOTED = Choice("its checkpoint has run it as stock")
_WATCHED = Choice("a mode that must see its ops is on, or the backend is torch")
SHARED_NORM = Choice("it talks to other ranks")


def note_shared_norm(module: nn.Module) -> None:
    if thread.notes is not None:
        thread.notes.append((module, SHARED_NORM))


def run_in(mode: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer, thread.mode = thread.mode, mode
    try:
        return function(*args, **kwargs)
    finally:
        thread.mode = outer


def _is_watched() -> bool:
    """Whether something is on that must see the stock code, or that no program supports."""
    return bool(torch_private.is_code_watched() or override.backend() == "torch")


def is_left_alone() -> bool:
    """A checkpoint must repeat its choices even if only one of its two runs is watched."""
    return thread.mode is STOCK or (_is_watched() and not torch_private.running_checkpoint())


def _settings() -> tuple[Any, ...]:
    """What a graph depends on, and Dynamo has no guard for."""
    kernels = (
        (setting := override.backend()) == "auto",
        setting == "triton" and settings.interpreting(),
    )
    return kernels, torch_private.library_switches(), torch_private.bucket_bytes_of_ddp()


def _has_kernels(tensors: Any) -> bool:
    is_interpreted = settings.interpreting() and override.backend() == "triton"
    return any(each.is_cuda or (is_interpreted and each.is_cpu) for each in tensors)


class _Call(NamedTuple):
    function: Any
    scope: dict[str, Any]
    given: Description
    outline: tuple[Any, ...]


class Site:
    """It lives as long as a module or a function that uses it, and its graphs go with it."""

    def __init__(
        self, code: CodeType, name: str, is_root: bool, breaks: int = 0, resumes: bool = False
    ) -> None:
        self._original, self._name, self._is_root, self._breaks = code, name, is_root, breaks
        # Dynamo keeps notes by a code's identity, and knows what follows a break by that.
        self._code = code if resumes else code.replace()
        self._binder = arguments.binder_for(code)
        self._captures: list[Choice] = []
        # For calls that have no capture and will get none.
        self._refusals: dict[tuple[Any, ...], list[Choice]] = collections.defaultdict(list)
        self._cases: dict[Any, cases.Case] = {}
        self._followers: dict[int, Site] = {}
        self._calls = self._cost = self._rests_until = 0
        self.is_deep = False

    def serves(self, function: FunctionType) -> bool:
        return function.__code__ is self._original

    def call_for(self, owner: nn.Module | None, *call: Any) -> Any:
        outer, thread.owner = thread.owner, owner
        try:
            return self.call(*call)
        finally:
            thread.owner = outer

    def call(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        if checkpoint := torch_private.running_checkpoint():
            function, choice = self._choose_in(checkpoint, function, args, kwargs)
        elif self._calls < self._rests_until and thread.notes is None:
            self._calls += 1
            return run_in(STOCK, function, args, kwargs)
        else:
            choice = self._choose(function, args, kwargs)
            if choice.hits and not any(each.mode is PARTS for each in (choice, *self._captures)):
                self._rests_until = self._calls + _REST
        if thread.notes is not None:
            thread.notes.append((thread.owner, choice))
        trace = choice.trace
        if trace and trace.code and choice.mode is PARTS:
            function = arguments.with_code(function, trace.code)
        elif trace and not (trace.code or choice.hits):
            return self._run_doubtful(choice, function, args, kwargs)
        elif choice.pace:
            return self._run_measured(choice.pace, function, args, kwargs)
        return run_in(choice.mode, function, args, kwargs)

    def _run_doubtful(self, choice: Any, function: FunctionType, args: Any, kwargs: Any) -> Any:
        """If the stock code raises too, the input was wrong, and the next may be captured."""
        try:
            return run_in(STOCK if choice.trace.is_error else PARTS, function, args, kwargs)
        except Exception:
            for each in self._refusals.values():
                each[:] = [other for other in each if other is not choice]
            raise

    def _run_measured(self, pace: Any, function: FunctionType, args: Any, kwargs: Any) -> Any:
        try:
            return run_in(STOCK, function, args, kwargs)
        finally:
            pace.stop()

    def _choose_in(
        self, checkpoint: torch_private.Checkpoint, function: FunctionType, args: Any, kwargs: Any
    ) -> tuple[FunctionType, Choice]:
        def sizes_for(choice: Choice) -> list[Any]:
            tensors = arguments.describe(args, kwargs).tensors if choice.trace else ()
            return [(each.shape, each.dtype) for each in tensors]

        key = id(thread.owner), self._breaks
        if checkpoint.recomputation is None:
            choice = _WATCHED if _is_watched() else self._choose(function, args, kwargs)
            checkpoints.note(checkpoint, key, (function.__code__, choice, sizes_for(choice)))
            return function, choice
        code, choice, earlier = checkpoints.recall(checkpoint, key) or (None, _UNNOTED, [])
        # With other inputs, the checkpoint raises its own error.
        is_same = code is function.__code__ and sizes_for(choice) == earlier
        return function, choice if is_same else _UNNOTED

    def _choose(self, function: FunctionType, args: Any, kwargs: Any) -> Choice:
        self._calls += 1
        owner = thread.owner
        if self._captures and (found := self._find(function, args, kwargs)):
            return found
        outline = arguments.outline_of(owner, args, kwargs)
        for choice in self._refusals.get(outline, ()):
            if choice.is_for(owner):
                choice.hits += 1
                return choice
        given = arguments.describe(args, kwargs)
        if obstacle := _obstacle(function, given):
            return Choice(obstacle)
        try:
            scope = arguments.scope_of(function, self._binder, args, kwargs)
        except TypeError:
            return Choice("its arguments do not fit")
        return self._miss(_Call(function, scope, given, outline))

    def _find(self, function: FunctionType, args: Any, kwargs: Any) -> Choice | None:
        try:
            return self._holding(arguments.scope_of(function, self._binder, args, kwargs))
        except TypeError:
            return None

    def _holding(self, scope: dict[str, Any]) -> Choice | None:
        now, owner = _settings(), thread.owner
        for choice in self._captures:
            trace: Any = choice.trace
            if choice.settings == now and choice.is_for(owner) and trace.holds(scope):
                choice.hits += 1
                return choice
        return None

    def _refuse(self, call: _Call, choice: Choice) -> Choice:
        if choice.reason:
            log.once(f"{self._name} runs its stock code, because {choice.reason}")
        if len(self._refusals) >= _MAX_CASES:
            self._refusals.clear()
        self._refusals[call.outline] = [*self._refusals[call.outline][-_MAX_CASES:], choice]
        return choice

    def _miss(self, call: _Call) -> Choice:
        if len(self._cases) >= _MAX_CASES:
            del self._cases[next(iter(self._cases))]
        case = self._cases.setdefault((call.outline, call.given.kind), cases.Case())
        case.miss(self._calls, call.given)
        if case.keeps_recurring() or len(self._captures) >= _MAX_CAPTURES:
            reason = f"it would be captured again and again: {self._why_none_holds(call)}"
            return self._refuse(call, Choice(reason, PARTS))
        case.is_split = case.is_split or cases.trains_a_head(thread.owner)
        is_open = self.is_deep and not (case.captures or case.is_split)
        if is_open and (choice := self._by_pace(call, case)):
            return choice
        if thread.notes is None and not case.is_due(self._cost):
            return Choice("such calls are rare so far")
        return self._capture(call, case)

    def _by_pace(self, call: _Call, case: cases.Case) -> Choice | None:
        """A deep model is captured as a whole only if the GPU waits for the host."""
        from hybridops._graph.cuda_graphs.pace import Pace

        index = max((each.get_device() for each in call.given.tensors), default=-1)
        if index < 0 or torch.are_deterministic_algorithms_enabled():
            return self._in_blocks(call, case)
        if case.pace:
            return None if case.pace.is_the_hosts() else self._in_blocks(call, case)
        if thread.notes is not None:
            return Choice(_IN_BLOCKS, PARTS)
        case.pace = Pace(index) if case.misses > 1 else None
        return Choice("its first calls tell whether the host sets the pace", pace=case.pace)

    def _in_blocks(self, call: _Call, case: cases.Case) -> Choice | None:
        """What lies around a language model's body is worth a graph of its own."""
        case.is_split = bool(cases.bodies_in(thread.owner))
        return None if case.is_split else self._refuse(call, Choice(_IN_BLOCKS, PARTS))

    def _why_none_holds(self, call: _Call) -> str:
        owner = thread.owner
        case = self._cases[call.outline, call.given.kind]
        if not (nearest := case.captures or self._captures):
            return ""
        last: Any = nearest[-1]
        if last.settings != _settings():
            return "one of torch's switches has changed"
        return last.trace.why_not(call.scope) if last.is_for(owner) else "its hooks have changed"

    def _capture(self, call: _Call, case: cases.Case) -> Choice:
        with quietly(self._name):
            from hybridops._graph.tracing import tracer  # this imports Dynamo, which takes seconds

            with tracer.lock:
                if found := self._holding(call.scope):  # another thread has made it
                    return found
                choice = Choice("", because=self._why_none_holds(call), settings=_settings())
                case.memory = case.memory or tracer.Memory()
                choice.trace = trace = tracer.trace(
                    self._code,
                    call.function,
                    call.scope,
                    thread.owner,
                    backend=functools.partial(self._compile, choice),
                    resumer=self._follower,
                    memory=case.memory,
                    earlier=case.other_tensors(call.given),
                    apart=cases.bodies_in(thread.owner) if case.is_split else (),
                )
                case.start_anew()
                choice.reason = trace.reason or choice.reason
                # Without a graph or a break, there is nothing inside it to gain from.
                if trace.code is None or trace.ends_early or choice.graphs:
                    choice.mode = PARTS
                if trace.code is None:
                    choice.graphs.clear()
                    return self._refuse(call, choice)
                case.captures.append(choice)
                self._captures = [*self._captures, choice]
        log.once(f"{self._name} is captured{choice.because and ' again, because '}{choice.because}")
        return choice

    def _compile(self, choice: Choice, graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        from hybridops._graph import backend

        calls = sum(each.op.startswith("call") for each in graph.graph.nodes)
        calls += _FEWEST_CALLS * len([*graph.children()])  # each is the body of a loop or a branch
        self._cost, tensors = max(self._cost, calls), [*backend.tensors_of(graph)]
        is_small = calls < _FEWEST_CALLS and all(
            each.is_cuda and example_count(each) < _FEWEST_ELEMENTS for each in tensors
        )
        if not tensors or (is_small and not self._is_root and override.backend() == "auto"):
            choice.reason = "it is too small to gain"
            return graph.forward  # type: ignore[no-any-return]
        choice.graphs[:] = [backend.compile_or_raise(graph, inputs, choice.settings[-1])]
        return choice.graphs[0]  # type: ignore[no-any-return]

    def _follower(self, code: CodeType, is_method: bool) -> Callable[[Any], Callable[..., Any]]:
        """For what follows a graph break, or for the method that it lies in."""
        if self._breaks >= _MAX_BREAKS:
            return lambda function: function
        fresh = Site(code, self._name, False, self._breaks + 1, resumes=not is_method)
        site = self._followers.setdefault(id(code), fresh)

        def run(owner: nn.Module | None, given: Any, /, *args: Any, **kwargs: Any) -> Any:
            function, *rest = arguments.unwrapped(given, args, kwargs)
            if function is None or not site.serves(function) or is_left_alone():
                return given(*args, **kwargs)
            return site.call_for(owner, function, *rest)

        if not is_method:
            return lambda function: lambda *args: site.call(function, args, {})
        # A checkpoint calls it again in backward, where no module is running.
        return lambda method: functools.partial(run, thread.owner, method)


def _obstacle(function: FunctionType, given: Description) -> str | None:
    owner = thread.owner
    held = () if owner is None else itertools.chain(owner.parameters(), owner.buffers())
    if owner is None and not given.tensors:  # it may find its tensors anywhere
        has_kernels = torch.cuda.is_initialized() or _has_kernels([torch.empty(0, device="cpu")])
    else:
        has_kernels = _has_kernels(itertools.chain(given.tensors, held))
    if not has_kernels:
        return "it has no tensor on a GPU"
    if torch_private.is_being_traced():
        return "another tracer is at work"
    if torch.cuda.is_initialized() and isolation.is_capturing():
        return "a CUDA graph is being captured"
    return None


_sites = weakref.WeakValueDictionary[Any, Site]()


def site_for(function: FunctionType, module: nn.Module | None, is_root: bool) -> Site:
    """Like modules share one, so that a repeated block is captured once."""
    name = function.__qualname__ if module is None else type(module).__name__
    structure = () if module is None else cases.structure_of(module)
    key = id(function.__code__), id(function.__globals__), is_root, structure
    if (site := _sites.get(key)) is None:
        site = _sites[key] = Site(function.__code__, name, is_root)
        site.is_deep = module is not None and cases.is_deep(module)
    return site
