"""Tunes behind a program's steps. Workers compile, and now and then a call yields a time slice.

In a slice, the tasks whose kernels are ready take their next steps.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, Generic, TypeVar

import torch

from hybridops._base import settings
from hybridops._runtime import building, torch_private
from hybridops._runtime.replaying import replay
from hybridops.tune import checkpoints, isolation
from hybridops.tune.search import Answer, Search
from hybridops.tune.task import Task

# All in seconds. A slice starts nothing after so long.
SLICE = 0.25
FIRST_TRIAL = 2.0
_POLL = 0.1
# The part of the wall time that slices may take.
SHARE = 0.1

_Key = TypeVar("_Key")


def _ranks() -> int:
    """Ranks wait for one another, so their slices add up, also those on other machines."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if distributed else 1


class Background(Generic[_Key]):
    """`adopt(key, answer)` puts an answer to use. With None, the problem has none left."""

    def __init__(self, adopt: Callable[[_Key, Answer | None], None]) -> None:
        self._adopt = adopt
        self._tasks: dict[_Key, Task] = {}
        # Answers that wait until no checkpoint can recompute a call with the one before.
        self._due: dict[_Key, Answer] = {}
        self.has_fallbacks = False
        self._look_at = self._try_at = 0.0
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._abandon)

    def __contains__(self, key: _Key) -> bool:
        return key in self._tasks

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    def add(self, key: _Key, search: Search[Any], first: Answer) -> None:
        if not self._tasks:
            self._try_at = max(self._try_at, time.monotonic() + FIRST_TRIAL)
        self._tasks[key] = Task(search, first, {each.bucket for _, each in self._open()})
        self.has_fallbacks |= first.is_fallback
        replay.watch(self.attend)
        checkpoints.note_call()

    def drop(self, key: _Key) -> None:
        self._due.pop(key, None)
        if task := self._tasks.pop(key, None):
            task.claim.release(for_good=True)
            if not self._tasks:
                self.has_fallbacks = False
                replay.watch(None)

    def clear(self) -> None:
        for key in tuple(self._tasks):
            self.drop(key)

    def _abandon(self) -> None:
        """A forked child cannot use its parent's GPU. It keeps the tasks only for their claims."""
        self._inherited, self._tasks, self._due = self._tasks, {}, {}
        self._lock = threading.Lock()

    def attend(self) -> None:
        """Comes before each call of an op, for as long as there are tasks."""
        if torch.compiler.is_compiling() or not self._tasks:
            return
        if torch_private.running_backward() != -1:
            return
        is_time = time.monotonic() >= self._look_at
        if (is_time or self._due or self.has_fallbacks) and self._lock.acquire(blocking=False):
            try:
                self._interrupt(is_time)
            finally:
                self._lock.release()
        checkpoints.note_call()

    def _interrupt(self, is_time: bool) -> None:
        if isolation.is_watched():
            return
        if self.has_fallbacks and isolation.is_capturing():
            # A graph would keep a fallback for ever.
            for key, task in self._open():
                if task.is_fallback:
                    self._due[key] = task.best_guess()
            self.has_fallbacks = False
        elif is_time:
            self._look_at = time.monotonic() + _POLL * (1 + len(self._tasks) // 100)
            if settings.tunes() and not settings.waits():
                self._take_slice()
        self._hand_over()

    def _open(self) -> list[tuple[_Key, Task]]:
        settled = {key for key, answer in tuple(self._due.items()) if answer.is_final}
        return [each for each in tuple(self._tasks.items()) if each[0] not in settled]

    def _ready(self) -> list[tuple[_Key, Task]]:
        """Fallbacks come first, and then the largest problems, which have most to gain."""
        tasks = self._open()
        first = {task.bucket: task for _, task in reversed(tasks)}
        due = ((key, task) for key, task in tasks if task.is_fallback or first[task.bucket] is task)
        ready = (each for each in due if each[1].compilation.is_done())
        return sorted(ready, key=lambda e: (not e[1].is_fallback, -e[1].scratch_bytes))

    def _take_slice(self) -> None:
        may_try = time.monotonic() >= self._try_at
        ready = [
            (key, task)
            for key, task in self._ready()
            if task.is_fallback or (may_try and not task.is_short_of_memory())
        ]
        indices = {task.search.index for _, task in ready}
        if not ready or not all(map(isolation.may_wait, indices)):
            return
        began = time.monotonic()
        try:
            for key, task in ready:
                if time.monotonic() > began + SLICE:
                    break
                self._advance(key, task, began + SLICE, insists=False)
            if all(task.is_short_of_memory() for _, task in self._open()):
                isolation.give_back()
        finally:
            now = time.monotonic()
            pause = (now - began) * (_ranks() / SHARE - 1)
            self._try_at = max(self._try_at, now) + pause

    def _advance(self, key: _Key, task: Task, until: float, insists: bool) -> None:
        try:
            answer = task.advance(until, insists)
        except RuntimeError:  # no candidate is right, or none is left that loads
            self.drop(key)
            self._adopt(key, None)
            raise
        if answer:
            self._due[key] = answer
            if answer.is_final:
                task.claim.release(for_good=True)
        self.has_fallbacks = any(each.runs_on_its_fallback for _, each in self._open())

    def _hand_over(self) -> None:
        if self._due and not checkpoints.may_recompute():
            while self._due:
                key, answer = self._due.popitem()
                self._adopt(key, answer)
                if answer.is_final:
                    self.drop(key)

    def finish(self, deadline: float) -> Iterator[int]:
        """Works without pauses, and tells now and then how many tasks are left."""
        if any(isolation.is_any_capturing(task.search.index) for _, task in self._open()):
            raise RuntimeError("tuning cannot finish while a CUDA graph is being captured")
        try:
            while True:
                yield len(left := self._open())
                if not left or time.monotonic() >= deadline:
                    return
                building.hurry()
                with self._lock:
                    if self._finish_some(deadline):
                        continue
                pending = {each for _, task in left for each in task.compilation.pending()}
                pause = min(_POLL, max(deadline - time.monotonic(), 0))
                if not futures.wait(pending, pause, futures.FIRST_COMPLETED).done and not pending:
                    time.sleep(pause)  # another process has claimed the rest
        finally:
            with self._lock:
                isolation.give_back()
                if torch_private.running_backward() == -1:
                    self._hand_over()

    def _finish_some(self, deadline: float) -> bool:
        for key, task in self._ready():
            if not isolation.has_room(task.search.index, task.scratch_bytes):
                torch.cuda.empty_cache()
            before = self._due.get(key)
            self._advance(key, task, deadline, insists=True)
            if self._due.get(key) is not before:
                return True
        return False
