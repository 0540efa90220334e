"""A frame that runs a module's routine in the place of its code, once there is one."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from hybridops._base.rules import Fork, Source
from hybridops._patch.frame.calls import Frame
from hybridops._patch.frame.pending import Pending, waits
from hybridops._patch.routine import memory
from hybridops._patch.routine.entering import Entering
from hybridops._patch.routine.findings import Findings
from hybridops._patch.routine.listening import Listener
from hybridops._patch.routine.memory import Ending, Routine, Verdict
from hybridops._runtime import override, replay, torch_private
from hybridops._runtime.torch_private import share_memory, submodules

# In tensors, each two of which are asked whether they share memory.
_MAX_GIVEN = 16


class _Call(NamedTuple):
    """`run(frame)` runs the module's own code: its `body`, or else its layers in turn."""

    module: Module
    body: Any
    run: Callable[[Frame], Any]
    # Its first argument, if that comes from a frame and so may be pending; and all the others.
    x: Any
    others: tuple[Any, ...]


class _State(NamedTuple):
    """A module's signature, its tensors, and what else it holds, as `Findings` takes that."""

    signature: int
    owned: Sequence[Tensor]
    others: Sequence[object]
    callables: Sequence[object]


def _describe(call: _Call, *parts: Any) -> Any:
    runtime: Any = replay.runtime()
    settings = id(call.body), override.current(), torch_private.switches()
    return runtime.describe(settings, parts, *call.others)


def _contents(call: _Call) -> tuple[list[object], list[Tensor]]:
    """What tells of a change to a list or a dict of the module's or of the caller's.

    It has the identities of tensors, which hold as long as those are kept.
    """
    runtime: Any = replay.runtime()
    text, owned, *_ = runtime.describe_module(call.module, Module)
    signature, given = _describe(call, call.x if type(call.x) in (list, tuple) else None)
    return [text, signature, *map(id, (*owned, *given))], [*owned, *given]


def _is_debugged() -> bool:
    """A debugger must find the user's lines."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    return sys.gettrace() is not None


def _can_wait(pending: Pending, x: Any) -> bool:
    """Whether it is the input, or a sum that the input's op will compute, or only a fork."""
    if pending is x or type(pending.call) is Fork:
        return True
    return waits(x) and isinstance(pending.call, Source) and pending.call.taker is x.call


class Repeating(Frame):
    def run(self, module: Module, body: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """The call of `body` that opens this frame."""
        if self._is_traced or not self._may_repeat(module):
            return body(module, *args, _hybridops_frame=self, **kwargs)

        def run(frame: Frame) -> Any:
            return body(module, *args, _hybridops_frame=frame, **kwargs)

        return self._repeat(_Call(module, body, run, None, (args, kwargs)))

    def in_turn(self, layers: Any, x: Any, is_spent: bool) -> Any:
        if self._is_traced or not self._may_repeat(layers):
            return super().in_turn(layers, x, is_spent)

        def run(frame: Frame) -> Any:
            return Frame.in_turn(frame, layers, x, is_spent)

        return self._repeat(_Call(layers, None, run, x, (is_spent,)))

    def _forward_of(self, module: Any) -> Any:
        body = module._hybridops_forward
        if self._is_traced or not self._may_repeat(module):
            return body
        return functools.partial(self._run_inside, body)

    def _run_inside(
        self, body: Any, x: Any, /, *args: Any, _hybridops_frame: Any, **kwargs: Any
    ) -> Any:
        def run(frame: Frame) -> Any:
            return body(x, *args, _hybridops_frame=frame, **kwargs)

        return self._repeat(_Call(body.__self__, body.__func__, run, x, (args, kwargs)))

    def _may_repeat(self, module: Module) -> bool:
        if calls := memory.resting.get(id(module)):
            memory.resting[id(module)] = calls - 1
            return False
        if not (submodules(module) and replay.runtime()) or self._notes is not None:
            return False
        return not (self._copies or _is_debugged() or torch_private.is_watched())

    def _repeat(self, call: _Call) -> Any:
        runtime: Any = replay.runtime()
        if not all(_can_wait(each, call.x) for each in self.waiting):
            return self._go_without(call)
        text, *held = runtime.describe_module(call.module, Module)
        if text is None:
            return self._go_without(call)
        state = _State(hash(text), *held)
        if not waits(call.x):
            return self._repeat_from_tensors(call, state, is_hurried=False)

        # An input that waits may run first, if the call would do no more than run it.
        key = state.signature, _describe(call, *call.x.traits())[0]
        ending = memory.recall(key) if key[1] else Verdict.NEVER
        if ending is Verdict.WATCH:
            return self._learn_ending(call, state, key)
        if isinstance(ending, Verdict):
            return call.run(self) if ending is Verdict.WAIT else self._go_without(call)
        self._end(call.x, ending, state)
        return self._repeat_from_tensors(call, state, is_hurried=True)

    def _repeat_from_tensors(self, call: _Call, state: _State, is_hurried: bool) -> Any:
        if not all(type(each.call) is Fork for each in self.waiting):
            return self._go_without(call)
        pending = call.x if type(call.x) is Pending else None
        fork: Any = self.waiting[0] if self.waiting else None
        stand_ins = fork and (fork.call.x, fork.call.narrow, fork.call.wide)
        inputs = (pending.tensor, pending.shared) if pending else (call.x,)
        signature, given = _describe(call, stand_ins, *inputs)
        if signature is None or len(given) > _MAX_GIVEN:
            return self._go_without(call)
        key = state.signature, signature, *self._relations(given)
        parameters = call.module, pending, fork, *state.owned, *given
        if type(found := memory.recall(key, is_hurried)) is Routine:
            return self._follow(found, parameters)
        if found is Verdict.WAIT:
            return call.run(self)
        if found is Verdict.NEVER or not set(map(id, state.owned)).isdisjoint(map(id, given)):
            return self._go_without(call)
        findings = Findings(Listener(parameters, state.owned), state.others, state.callables)
        frame, before = Entering(call.module, findings), _contents(call)
        result = frame.watch(self, call.run, call.body)
        findings.require(result is not call.x and _contents(call)[0] == before[0])
        memory.note(key, frame.routine_for(call.module, result) or Verdict.NEVER)
        return result

    def _relations(self, given: Sequence[Tensor]) -> list[object]:
        """What a frame asks of its tensors, and no signature tells."""
        kept = set(map(id, self._kept))
        shared = itertools.starmap(share_memory, itertools.combinations(given, 2))
        return [*map(type, given), *map(kept.__contains__, map(id, given)), *shared]

    def _go_without(self, call: _Call) -> Any:
        memory.rest(call.module)
        return call.run(self)

    def _learn_ending(self, call: _Call, state: _State, key: object) -> Any:
        x, uses, owned = call.x, call.x.uses, state.owned
        listener = Listener((*owned, *x.call.reads, *_describe(call, x.call.x)[1]), owned)
        findings = Findings(listener, state.others, state.callables)
        result = Entering(call.module, findings, until=x).watch(self, call.run, call.body)
        wish, weight = x.granted or (None, None)
        place = next((i for i, each in enumerate(owned) if each is weight), None)
        is_alone = x.uses == uses and hasattr(x, "tensor") and (wish is None or place is not None)
        ending = Ending(x.is_forked, x.is_unseen, wish, place or 0, findings.premises)
        memory.note(key, ending if is_alone and listener.is_sure else Verdict.NEVER)
        return result

    def _end(self, x: Pending, ending: Ending, state: _State) -> None:
        if ending.wish is not None:
            x.grant(ending.wish, state.owned[ending.weight])
        if ending.is_forked:
            self._run_and_fork(x, "", None, ending.is_unseen)
        else:
            self._run(x, "", None)

    def _follow(self, routine: Routine, parameters: Sequence[Any]) -> Any:
        counters: list[Tensor] = []
        try:
            result, self.waiting, has_sources = routine.function(counters.append, *parameters)
        finally:
            if counters:
                torch_private.add_to_each(counters, 1)
        self._has_sources |= has_sources
        for each in self.waiting:
            each.count_changes()
        return result
