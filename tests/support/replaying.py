"""Has the graph backend use CUDA graphs whatever the pace, and lists their replays.

Without a GPU, each call stays between the graphs. That leaves all but the pools to be tested.
"""

import contextlib
import threading
import types
import weakref

import torch

from hybridops._graph.cuda_graphs import captured, launcher, pool
from hybridops._graph.cuda_graphs.recording import Recording
from hybridops.tune import isolation


class HostsPace:
    host_seconds = 1.0

    def __init__(self, index):
        pass

    def stop(self):
        pass

    def is_the_hosts(self):
        return True


class CpuPool(contextlib.nullcontext):
    is_lost, index, size, stream = False, 0, 0, types.SimpleNamespace(device="cpu")
    lease, saved_bytes = pool.Pool.lease, None

    def __init__(self, index):
        super().__init__()
        pool._pools.add(self)
        self.lock, self._identity = threading.Lock(), None
        self._identify, self._pin = lambda: None, lambda _: True
        self.growing = lambda _: contextlib.nullcontext()


def _without_a_gpu(monkeypatch):
    def possible(
        self, program, inputs, mutated, index, is_random, usual=launcher.Launcher.__init__
    ):
        usual(self, program, inputs, mutated, 0, is_random)

    monkeypatch.setattr(launcher.Launcher, "__init__", possible)
    monkeypatch.setattr(captured, "_is_on_gpu", lambda *_: False)
    monkeypatch.setattr(pool, "Pool", CpuPool)
    monkeypatch.setattr(pool, "_pools", weakref.WeakSet())
    monkeypatch.setattr(pool, "empty_cache", lambda **_: None)
    monkeypatch.setattr(isolation, "is_capturing", lambda *_: False)
    monkeypatch.setattr(isolation, "may_wait", lambda _: True)
    for name in ("_are_copies_cheap", "_is_affordable"):
        monkeypatch.setattr(launcher.Launcher, name, lambda *_: True)


def list_replays(monkeypatch):
    found = []

    def listing(name):
        usual = getattr(Recording, name)

        def listed(*arguments):
            if (results := usual(*arguments)) is not None:
                found.append(name)
            return results

        return listed

    for name in ("forward", "backward"):
        monkeypatch.setattr(Recording, name, listing(name))
    return found


def force_replays(monkeypatch):
    monkeypatch.delenv("HYBRIDOPS_GRAPHS", raising=False)
    monkeypatch.setattr(launcher, "Pace", HostsPace)
    monkeypatch.setattr(launcher, "_FEWEST_CALLS", 0)
    if not torch.cuda.is_available():
        _without_a_gpu(monkeypatch)
    return list_replays(monkeypatch)
