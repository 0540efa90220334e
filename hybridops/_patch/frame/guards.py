"""Runs the waiting ops before any code that could tell that they wait.

Each guard comes before a use of x, and gives x back.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from hybridops._base.rules import Call, Fork, Source
from hybridops._patch import purity, views
from hybridops._patch.frame.pending import Pending
from hybridops._patch.purity import class_of
from hybridops._runtime.torch_private import PLAIN_TENSORS

NEXT_OP = "the next op, {}, comes first"
_RETURNS = "{} returns"
_IMPURE = "{} might change its input, or read its statistics"


class Note(NamedTuple):
    """What became of a call. `fused` is None if PyTorch ran it. `reason` has a {} for `subject`."""

    module: Module
    op: str
    fused: tuple[str, ...] | None
    reason: str
    subject: object
    before: tuple[str, ...] = ()


class Notes(NamedTuple):
    calls: list[Note]
    # The modules of whose own code an op has absorbed a step.
    absorbed: list[Module]


class _Listener(threading.local):
    notes: Notes | None = None


listener = _Listener()


class Guards:
    def __init__(self, owner: Module, line: str) -> None:
        # In the order in which they began.
        self.waiting: tuple[Pending, ...] = ()
        self._owner, self._line = owner, line
        self._copies: list[views.Copy] = []
        self._has_sources = False
        self._is_traced = torch.compiler.is_compiling()
        self._notes = None if self._is_traced else listener.notes

    def flush(self, reason: str, subject: object = None, spared: object = None) -> None:
        """Runs the ops that wait."""
        if self._copies:
            self._reconcile()
        for each in self.waiting:
            if each is not spared and each.waits:
                self._run(each, reason, subject)

    def make_way(self, reason: str, subject: object = None, spared: object = None) -> None:
        """The same before code that a routine may be able to repeat."""
        self.flush(reason, subject, spared)

    def keep_order(self, subject: object, spared: object = None) -> None:
        """The same before an ordered op, which changes nothing but its own statistics."""
        if self._copies:
            self._reconcile()
        for each in self.waiting:
            if each is not spared and each.waits and not each.call.outlasts_norms:
                self._run(each, NEXT_OP, subject)

    def hearing(self, callee: Any) -> Any:
        """What to call in the place of unknown code, after `make_way`."""
        return callee

    def value(self, x: Any, reason: str, subject: object = None) -> Any:
        """What the original code would have in the place of x."""
        if class_of(x) is not Pending:
            return x
        if x.waits:
            self._run(x, reason, subject)
        x.shared = True
        return x.tensor

    def read_again(self, x: Any, reason: str, absent: tuple[str, ...] | None) -> Any:
        """The value of a variable that has further readers.

        An op may go on waiting, if no code can come to see its gradient, which will lack a part.
        That is so if the module's attributes that should be `absent` are None.
        """
        if class_of(x) is Pending and x.waits:
            may_wait = (absent is not None and not absent) or not torch.is_grad_enabled()
            if may_wait and x.as_source(is_shared=True) is not None:
                self._has_sources = True
                return x
            if not self._is_traced and purity.lacks(self._owner, absent) and x.waits_unseen():
                return x
            self._run_and_fork(x, reason, None)
        return self.value(x, reason)

    def needed(self, earlier: tuple[Pending, ...], x: Any, reason: str) -> Any:
        """The value of an expression, before which the `earlier` ops waited. It leaves no other."""
        x = self.value(x, reason)
        if self.waiting and not self._is_traced:
            for each in self.waiting:
                if each.waits and each not in earlier:
                    self._run(each, reason, None)
        return x

    def values(self, arguments: tuple[Any, ...], reason: str) -> tuple[Any, ...]:
        return tuple([self.value(each, reason) for each in arguments])

    def finish(self, result: Any) -> Any:
        self.make_way(_RETURNS, self._owner)
        return self.value(result, "")

    def close(self, result: Any) -> Any:
        """The method that opened the frame returns."""
        if self._has_sources:
            self._leave(self._owner, (), None, result)
        return self.finish(result)

    def peeking(self, x: Any, line: str) -> Any:
        """For a look at no more than the shape, the dtype or the device."""
        if class_of(x) is Pending and x.waits and (likeness := x.likeness()) is not None:
            return likeness
        return self.value(x, "its result is needed at {}", line)

    def reading(self, x: Any, name: str, line: str) -> Any:
        if self.waiting and not purity.is_plain_attribute(x, name):
            self.flush(_IMPURE, line)
        return x

    def looking_up(self, line: str, x: Any, name: str, *default: Any) -> tuple[Any, ...]:
        """The arguments of `getattr` or `hasattr`."""
        if class_of(name) is not str:
            self.flush(_IMPURE, line)
        return self.reading(x, name, line), name, *default

    def operand(self, x: Any, line: object) -> Any:
        if self._copies:
            self._reconcile()
        if self.waiting and not self._permits(x):
            self.flush(_IMPURE, line)
        return x

    def receiving(self, x: Any, line: str) -> Any:
        """For a method that is pure, if it is a tensor's."""
        if self.waiting and not purity.is_among(class_of(x), PLAIN_TENSORS):
            self.flush(_IMPURE, line)
        return self.operand(x, line)

    def changing(self, x: Any, line: object) -> Any:
        """For a change in place. One to the copy that stands for a view reaches further."""
        if self._copies or (self.waiting and (self._is_traced or not purity.is_plain(x))):
            self.flush(_IMPURE, line)
        for each in self.waiting:
            if each.waits and each.touches(x):
                self._run(each, "{} changes one of its tensors in place", line)
        return x

    def calling(self, function: Any, line: str) -> Any:
        if self.waiting and not purity.is_pure(function):
            self.flush(_IMPURE, line)
        return function

    def container(self, x: Any, line: str) -> Any:
        """For a test, a length, an index or an unpacking, which do not look into the items."""
        if self.waiting:
            return x if purity.is_transparent(type(x)) else self.operand(x, line)
        return self.operand(x, line) if self._copies else x

    def storing(self, x: Any, counts: bool, line: str) -> Any:
        """For an item that is added or assigned; or if it `counts`, increased by a constant."""
        if counts:
            is_plain = class_of(x) is list and all(class_of(each) is int for each in x)
        else:
            is_plain = purity.is_among(class_of(x), purity.STORES)
        if not is_plain:
            self.flush(_IMPURE, line)
        return x

    def iterating(self, x: Any, doubts: list[str], line: str) -> Any:
        """Leaves a doubt, if a loop over x may run the user's code at each turn."""
        if not purity.is_transparent(type(x)):
            doubts.append(line)
        self.turning(doubts)
        return x

    def turning(self, doubts: list[str]) -> None:
        if doubts:
            self.flush(_IMPURE, doubts[0])

    def view(self, x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_views() or self._is_traced:
            return getattr(x, name)(*args, **kwargs)
        try:
            return getattr(x, name)(*args, **kwargs)
        except RuntimeError:
            if not views.may_be_our_layout(x):
                raise
        self._copies.append(copy := views.Copy(x))
        return getattr(copy.tensor, name)(*args, **kwargs)

    def _release(self, pending: Pending) -> Call:
        held = self.waiting
        self.waiting = tuple([e for e in held if e is not pending]) if len(held) > 1 else ()
        return pending.release()

    def _hold(self, module: Module, call: Call) -> Pending:
        pending = Pending(module, call, self._line)
        self.waiting = (*self.waiting, pending)
        return pending

    def _hold_fork(self, fork: Fork) -> Pending:
        """Each keeps two tensors alive, so there is only one."""
        for each in self.waiting:
            if isinstance(each.call, Fork):
                self._release(each)
        return self._hold(self._owner, fork)

    def _fork_of(self, x: Any) -> Any:
        for each in self.waiting:
            if isinstance(each.call, Fork) and each.call.x is x:
                return each
        return None

    def _run(self, pending: Pending, reason: str, subject: object) -> None:
        pending.settle(self._noted(pending, reason, subject).run())
        if self._has_sources:
            self._run_due()

    def _run_and_fork(
        self, pending: Pending, reason: str, subject: object, is_unseen: bool = False
    ) -> None:
        tensor, fork = self._noted(pending, reason, subject).run_and_fork(is_unseen)
        pending.settle(tensor)
        pending.is_forked, pending.is_unseen = True, is_unseen
        if fork is not None:
            self._hold_fork(fork)
        self._run_due()

    def _run_due(self) -> None:
        for each in self.waiting:
            if each.waits and each.call.is_due():
                self._run(each, "what it reads is needed at {}", self._line)

    def _leave(self, owner: Module, earlier: tuple[Pending, ...], given: Any, result: Any) -> None:
        """A method that was `given` its input returns. No name is left for a source of its own."""
        if self._copies:
            self._reconcile()
        for each in self.waiting:
            if each is result or not each.waits:
                continue
            if isinstance(each.call, Fork) and each.call.x is given:
                continue  # the caller may have a use for it
            is_own = not any(each is one for one in earlier)
            if not isinstance(each.call, Source):
                if is_own or each is given:
                    self._run(each, _RETURNS, owner)
            elif is_own:
                self._release(each)

    def _noted(self, pending: Pending, reason: str, subject: object) -> Call:
        call = self._release(pending)
        if self._notes is not None and call.is_ours():
            self._notes.calls.append(
                Note(pending.module, call.op, call.fused, reason, subject, call.before)
            )
        return call

    def _permits(self, operand: Any) -> bool:
        """Whether arithmetic on the operand may run before the waiting ops do."""
        kind = type(operand)
        if kind is tuple or kind is list:
            return all(map(self._permits, operand))
        if kind is dict:
            return self._permits([*operand.items()])
        if operand is None or not purity.is_among(kind, PLAIN_TENSORS):
            if purity.is_among(kind, purity.SETS):
                return all(map(self._permits, operand))
            return operand is None or purity.is_among(kind, purity.INERT)
        return not [each for each in self.waiting if each.call.writes and each.writes(operand)]

    def _reconcile(self) -> None:
        self._copies = [each for each in self._copies if each.reconcile()]

    def _has_views(self) -> bool:
        return hasattr(class_of(self._owner), views.MARK)
