"""The memory in which CUDA graphs work, and the graphs themselves.

A pool of torch's would stay reserved, and the program could run out of memory beside it. Ours is
the ordinary cache of a stream that nobody else uses. Torch's allocator gives it to no other stream,
but frees it when memory is short. So each replay first allocates all of it again, and the graphs
are lost if the addresses have changed.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from hybridops._runtime import backends, torch_private

# Torch's allocator keeps the blocks of up to this size apart from the others.
_SMALL = 1 << 20

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Lease:
    """Its holder alone may use the pool, until it lets go of this object."""

    def __init__(self, pool: "Pool") -> None:
        self.pool, self.addresses = pool, list[int]()

    def unpin(self) -> None:
        while self.addresses:
            torch_private.free_raw(self.addresses.pop())

    def __del__(self) -> None:
        self.unpin()
        self.pool.lock.release()


class Pool:
    """Graphs that share it overwrite each other's tensors, so it has one `Lease` at a time."""

    def __init__(self, index: int) -> None:
        self.index, self.lock, self.is_lost = index, threading.Lock(), False
        self._driver = backends.module("cuda", "host.driver")
        taken = {each.stream.cuda_stream for each in all_on(index)}
        streams = (self._driver.private_stream(index, (Pool, n)) for n in itertools.count())
        self._handle = next(each for each in streams if each not in taken)
        self.stream: torch.cuda.Stream = torch.cuda.ExternalStream(self._handle, index)
        # With a generator of their own, graphs on two streams share no state on the GPU.
        self.generator = torch.cuda.default_generators[index].clone_state()
        # Of the tensors that await a backward here. None until a forward has used it.
        self.saved_bytes: int | None = None
        # Of the results and the gradients that are copied out of it.
        self.made_bytes = 0
        self._sizes: Sequence[int] = ()
        self._addresses: list[int] = []
        self._identity: int | None = None
        self._fence, self._last_stream = torch.cuda.Event(), -1
        self._user: torch.cuda.Stream = self.stream
        _pools.add(self)

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def lease(self) -> Lease | None:
        """None if it is in use, or lost."""
        if self.is_lost or not self.lock.acquire(blocking=False):
            return None
        lease = Lease(self)
        self.is_lost = not (self._identity == self._identify() and self._pin(lease))
        return None if self.is_lost else lease

    def _identify(self) -> int | None:
        """Memory that was freed and allocated again often has the same address."""
        first = self._addresses[:1]
        return self._driver.allocation_of(self.index, *first) if first else None

    def _pin(self, lease: Lease) -> bool:
        allocate, pinned, stream = torch_private.allocate_raw, lease.addresses, self._handle
        with torch.cuda.device(self.index), contextlib.suppress(torch.OutOfMemoryError):
            for size in self._sizes:
                pinned.append(allocate(size, stream))
        return pinned == self._addresses

    def _survey(self, lease: Lease) -> None:
        """Pins whatever is free on the stream. Asking for the largest first gets every block."""
        wanted: list[tuple[int, int]] = []
        for segment in torch.cuda.memory_snapshot():
            start, is_small = segment["address"], segment["segment_type"] == "small"
            is_ours = (segment["device"], segment["stream"]) == (self.index, self._handle)
            for block in segment["blocks"] if is_ours else ():
                end = start + block["size"]
                if block["state"] == "inactive" and is_small:
                    wanted += ((min(_SMALL, end - at), at) for at in range(start, end, _SMALL))
                elif block["state"] == "inactive" and block["size"] > _SMALL:
                    wanted.append((block["size"], start))
                start = end
        self._sizes = sorted((size for size, _ in wanted), reverse=True)
        self._pin(lease)
        self._addresses = list(lease.addresses)
        self._identity = self._identify()
        if sorted(self._addresses) != sorted(address for _, address in wanted):
            raise RuntimeError("torch's allocator does not give the graph's memory out again")

    def _frees(self) -> int:
        return int(torch.cuda.memory_stats(self.index)["num_device_free"])

    @contextlib.contextmanager
    def growing(self, lease: Lease) -> Iterator[None]:
        """For captures. They must have dropped their tensors by the end."""
        before, self._last_stream = self._frees(), -1
        lease.unpin()
        try:
            with torch.cuda.stream(self.stream):
                yield
                # Torch may free cuBLAS's workspace for a stream along with any graph from there.
                # So let it go now, and it will be pinned with the rest.
                empty = CudaGraph(self, is_random=False)
                empty.begin()
                empty.end()
                del empty
            self._survey(lease)
        except BaseException:
            self.is_lost = True
            raise
        if self._frees() != before:
            self.is_lost = True
            raise torch.OutOfMemoryError("memory was freed during the capture")

    def __enter__(self) -> None:
        """The current stream waits for whatever used the pool last."""
        if (current := torch_private.raw_stream(self.index)) != self._last_stream:
            self._user, self._last_stream = torch.cuda.current_stream(self.index), current
            self._user.wait_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        """The allocator knows only the pool's own stream, and waits for that before it frees."""
        self._fence.record(self._user)
        self._fence.wait(self.stream)


def all_on(index: int) -> list[Pool]:
    return [each for each in tuple(_pools) if each.index == index and not each.is_lost]


def count_held(index: int) -> int:
    return sum(each.lock.locked() for each in all_on(index))


def empty_cache(spares_pools: bool = True) -> None:
    """Direct launches and a pool would otherwise each keep a step's memory.

    Freeing waits for the whole GPU, and so perhaps for a rank that waits for this one.
    """
    if not torch_private.uses_nccl():
        spared = [each.lease() for each in tuple(_pools) if spares_pools]
        torch.cuda.empty_cache()
        del spared


def lease_any(index: int, saved_bytes: int = 0) -> Lease:
    """For a capture that saves so much. If the pool is about to grow, the cache is emptied."""
    while not (lease := next(filter(None, map(Pool.lease, all_on(index))), None)):
        _added = Pool(index)
    if lease.pool.saved_bytes is None or lease.pool.saved_bytes < saved_bytes:
        empty_cache()
    return lease


class CudaGraph:
    """The pool's stream must be the current one from `begin` to `end`."""

    def __init__(self, pool: Pool, is_random: bool) -> None:
        self._stream, self._index, self._is_random = pool.stream.cuda_stream, pool.index, is_random
        self._usual, self._own = torch.cuda.default_generators[pool.index], pool.generator
        self._graph, self._open = torch.cuda.CUDAGraph(), contextlib.ExitStack()

    def begin(self) -> None:
        usual, private = self._usual, torch.cuda.graph_pool_handle()
        with contextlib.ExitStack() as at_once, torch.inference_mode(False):
            # Other threads cannot draw from a generator while a capture has it.
            stack = self._open if self._is_random else at_once
            stack.callback(usual.graphsafe_set_state, usual.graphsafe_get_state())
            usual.graphsafe_set_state(self._own)
            self._graph.capture_begin(private, capture_error_mode="relaxed")
            self._open.callback(self._graph.capture_end)
            self._open.enter_context(torch_private.bypassing_pool(self._index, private))

    def end(self) -> bool:
        """Whether there is anything to replay. It must be called after an error too."""
        driver = backends.module("cuda", "host.driver")
        with self._open:
            # Torch cleans up quietly only after a capture that is valid, and not empty.
            was_broken = driver.restart_broken_capture(self._stream)
            if is_empty := driver.is_capture_empty(self._stream):
                torch.zeros(1, device=self._index)
        if was_broken:
            raise RuntimeError("a call has waited for the GPU during the capture")
        return not is_empty

    def replay(self) -> None:
        if self._is_random:
            self._own.manual_seed(self._usual.initial_seed())
            self._own.set_offset(self._usual.get_offset())
        self._graph.replay()
        if self._is_random:
            self._usual.set_offset(self._own.get_offset())
