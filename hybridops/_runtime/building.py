"""Builds files for the cache behind the program's back, in workers that one thread looks after.

Processes that share a cache folder also share the work: a file is built by the first to claim it.
"""

import atexit
import contextlib
import enum
import os
import threading
import time
from collections.abc import Container, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from multiprocessing import connection

from hybridops._base import settings, store
from hybridops._base.plan import BackendError, Recipe
from hybridops._runtime import cores
from hybridops._runtime.worker import Worker

# All in seconds. After so long without work, a worker ends and leaves its core to others.
_IDLE = 15.0
_POLL = 0.04
# How often a claim that has failed is tried again, and when its holder is taken to be stopped.
_RETRY, _STOPPED = 0.5, 120.0
# A call waits so long for a worker, which other programs may be crowding out.
_PATIENCE = 1.0
# What is for LATER starts once no call has had to wait for so long, on half of the cores.
_QUIET = 1.0
# Calls that wait within so long of each other count as one first step.
_SPELL = 10.0

# A fork also takes it. Halfway through a worker's start, the child would keep that one's pipes.
_lock = threading.RLock()


class Urgency(enum.IntEnum):
    NOW = 0
    SOON = 1
    LATER = 2


@dataclass
class _Job:
    recipe: Recipe
    urgency: Urgency
    claim: store.Claim
    done: futures.Future[None] = field(default_factory=futures.Future)
    is_taken: bool = False
    has_crashed: bool = False
    retry_at: float = 0.0


@dataclass
class _Post:
    """A worker, the core that it has claimed, and its job."""

    worker: Worker
    core: store.Claim | None
    job: _Job | None = None
    idle_since: float = field(default_factory=time.monotonic)


class _Supervisor:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._posts: list[_Post] = []
        self._is_running = self._has_ended = False
        self._hire_at = self._quiet_at = self._hurry_until = self._waited = 0.0
        self._cores = 1

    def submit(self, recipe: Recipe, urgency: Urgency) -> futures.Future[None]:
        with _lock:
            if (job := self._jobs.get(recipe.name)) is None:
                claim = store.Claim(os.path.basename(recipe.name), patience=_STOPPED)
                job = self._jobs[recipe.name] = _Job(recipe, urgency, claim)
            job.urgency = min(job.urgency, urgency)
            if self._has_ended or not self._keep_running():
                self._finish(job, "the program is ending")
            return job.done

    def _keep_running(self) -> bool:
        if not self._is_running:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name="hybridops-builder", daemon=True).start()
                self._is_running = True
        return self._is_running

    def defer(self, unwanted: Container[futures.Future[None]]) -> None:
        with _lock:
            for job in self._jobs.values():
                if job.done in unwanted:
                    job.urgency = Urgency.LATER

    def hurry(self) -> None:
        self._hurry_until = time.monotonic() + _QUIET

    def seconds_waited(self) -> float:
        return self._waited if time.monotonic() < self._quiet_at + _SPELL else 0.0

    def obtain(self, recipe: Recipe) -> bytes:
        began, waited = time.monotonic(), self.seconds_waited()
        self._quiet_at = began + _PATIENCE + _QUIET
        with _lock:
            job = self._jobs.get(recipe.name)
            if is_ours := job is not None and not job.is_taken:
                del self._jobs[recipe.name]
        try:
            if job and not is_ours:
                futures.wait([job.done], _PATIENCE)
            return store.build_once(recipe.name, recipe.build)
        finally:
            now = time.monotonic()
            self._quiet_at, self._waited = now + _QUIET, waited + now - began
            if job and is_ours:
                job.done.set_result(None)

    def _run(self) -> None:
        self._cores = len(cores.usable())
        while True:
            with _lock:
                if self._has_ended or not (self._jobs or self._posts):
                    self._is_running = False
                    return
            while self._start_one():
                pass
            with contextlib.suppress(OSError):  # the program's end has closed a connection
                ready = connection.wait([each.worker.connection for each in self._posts], _POLL)
                for post in tuple(self._posts):
                    if post.worker.connection in ready:
                        self._collect(post)
                    elif not post.job and time.monotonic() > post.idle_since + _IDLE:
                        self._dismiss(post)

    def _take(self) -> _Job | None:
        """The most urgent job that is due, and of those the oldest."""
        now = time.monotonic()
        # A busy neighbour slows the program's core down, whatever its priority.
        has_room = 2 * sum(bool(each.job) for each in self._posts) < self._cores
        is_due = now < self._hurry_until or (now >= self._quiet_at and has_room)
        limit = Urgency.LATER if is_due else Urgency.SOON
        with _lock:
            free = (job for job in self._jobs.values() if not job.is_taken and job.retry_at <= now)
            job = min(free, key=lambda each: each.urgency, default=None)
            if job is None or job.urgency > limit:
                return None
            job.is_taken = True
            return job

    def _put_back(self, job: _Job, delay: float = 0.0) -> None:
        job.claim.release()
        job.is_taken, job.retry_at = False, time.monotonic() + delay

    def _start_one(self) -> bool:
        post = next((each for each in self._posts if not each.job), None)
        if not (post or time.monotonic() >= self._hire_at) or not (job := self._take()):
            return False
        if not job.claim.take():
            self._put_back(job, _RETRY)
        elif store.read_checked(job.recipe.name) is not None:
            self._finish(job, None)
        else:
            self._assign(job, post)
        return True

    def _assign(self, job: _Job, post: _Post | None) -> None:
        try:
            post = post or self._hire()
        except Exception:  # no process can be started
            return self._build_here(job)
        if post is None:
            self._hire_at = time.monotonic() + _RETRY
            return self._put_back(job)
        post.job = job
        with contextlib.suppress(OSError):  # `_collect` will find it dead
            post.worker.connection.send((job.recipe.builder, job.recipe.arguments))

    def _build_here(self, job: _Job) -> None:
        built: bytes | str
        try:
            built = job.recipe.build()
        except BackendError as error:
            built = str(error)
        self._finish(job, built)

    def _hire(self) -> _Post | None:
        """A process may always have one worker, so that no other can hold it up."""
        core = cores.claim() if len(self._posts) < self._cores else None
        with _lock:
            if self._has_ended or (self._posts and not core):
                return None
            self._posts.append(_Post(Worker(), core))
            return self._posts[-1]

    def _collect(self, post: _Post) -> None:
        job, post.job, post.idle_since = post.job, None, time.monotonic()
        try:
            with _lock:  # or the program's end could close it halfway
                built = post.worker.connection.recv()
        except (EOFError, OSError):
            built = f"its compiler ended with status {self._dismiss(post)}"
            # It may have been killed from outside.
            if job and not job.has_crashed:
                job.has_crashed = True
                return self._put_back(job)
        if job and not self._has_ended:
            self._finish(job, built)

    def _finish(self, job: _Job, built: bytes | str | None) -> None:
        """`built` is the content, or what failed, or None if another process has stored it."""
        if isinstance(built, bytes):
            # A filter may turn the warning of a full disk into an error.
            with contextlib.suppress(Warning):
                store.write_checked(job.recipe.name, built)
        job.claim.release(for_good=True)
        with _lock:
            del self._jobs[job.recipe.name]
        if isinstance(built, str):
            job.done.set_exception(BackendError(built))
        else:
            job.done.set_result(None)

    def _dismiss(self, post: _Post) -> int:
        with _lock:
            if post in self._posts:
                self._posts.remove(post)
            if post.core:
                post.core.release()
            return post.worker.close()

    def end(self) -> None:
        with _lock:
            self._has_ended = True
            for post in self._posts:
                post.worker.kill()
            for post in tuple(self._posts):
                self._dismiss(post)

    def disown(self) -> None:
        for post in self._posts:
            post.worker.disown()


_supervisor = _Supervisor()
# In a forked child, its parent's. Freeing one would release the parent's claims.
_inherited: list[_Supervisor] = []


def _after_fork() -> None:
    global _lock, _supervisor
    _lock = threading.RLock()
    _supervisor.disown()
    _inherited.append(_supervisor)
    _supervisor = _Supervisor()


os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork,
)
atexit.register(lambda: _supervisor.end())


def _placed(recipe: Recipe) -> Recipe:
    """With its whole path, since the setting for the folder may change while a job waits."""
    return recipe._replace(name=str(settings.cache_dir() / recipe.name))


def submit(recipes: Iterable[Recipe], urgency: Urgency) -> list[futures.Future[None]]:
    """A future for each file, which is done once the cache has that file."""
    return [_supervisor.submit(_placed(each), urgency) for each in recipes]


def obtain(recipe: Recipe) -> bytes:
    """For a call that waits. Unless a worker has begun the file, this thread builds it."""
    content = store.read_checked(recipe.name)
    return _supervisor.obtain(_placed(recipe)) if content is None else content


def defer(unwanted: Container[futures.Future[None]]) -> None:
    """Nobody waits for these any longer."""
    _supervisor.defer(unwanted)


def hurry() -> None:
    """For the next second, what is for LATER starts at once, and on all cores."""
    _supervisor.hurry()


def seconds_waited() -> float:
    """How long calls have lately waited for compilers."""
    return _supervisor.seconds_waited()
