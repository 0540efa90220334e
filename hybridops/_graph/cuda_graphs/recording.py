"""The CUDA graphs of one call's forward and backward, and the pools that they work in.

A pool is held from forward to backward, so each of a model's blocks needs one. Backward's scratch
would then be there many times. But later blocks have finished theirs first, so in such a chain each
backward works in a pool that the next block's forward will take.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hybridops._graph.cuda_graphs import pool, threads
from hybridops._graph.cuda_graphs.captured import Captured
from hybridops._graph.cuda_graphs.copies import Layout, Results
from hybridops._graph.cuda_graphs.pool import Lease
from hybridops._graph.program import Program
from hybridops._runtime import override

# So many pools that are held make a chain.
_CHAIN = 3


class Call(NamedTuple):
    """The `moving` inputs change their addresses, and the `numbers` are floats in tensors."""

    program: Program
    setting: str
    symbols: Sequence[int]
    inputs: Sequence[Any]
    moving: frozenset[int]
    numbers: Collection[int]
    is_random: bool


class BackwardCall(NamedTuple):
    """Those that are equal can share a graph."""

    program: Program
    reads: frozenset[int]
    tangents: list[Layout | None]
    switches: tuple[Any, ...]


class Recording:
    """Raises if it cannot be captured. The functions `outside` run between the graphs."""

    def __init__(
        self, lease: Lease, call: Call, backward: BackwardCall | None, outside: Collection[Any]
    ) -> None:
        self.pool, self.moving, self._backward_call = lease.pool, call.moving, backward
        self._forward = Captured(self.pool, call.is_random, outside)
        is_chained = backward and pool.count_held(self.pool.index) >= _CHAIN
        later = pool.lease_any(self.pool.index) if is_chained else None
        self._later = later and later.pool
        self._backward = Captured(self._later or self.pool, False, outside)
        with self.pool.growing(lease):
            self._capture(call, later)

    def _capture(self, call: Call, later: Lease | None) -> None:
        saved = self._capture_forward(call)
        if backward := self._backward_call:
            capture = functools.partial(self._capture_backward, call, backward, saved)
            with later.pool.growing(later) if later else contextlib.nullcontext():
                threads.on_autograds_thread(self.pool.stream.device, capture)

    def _capture_forward(self, call: Call) -> list[Any]:
        """Gives the saved values that backward reads."""
        # `data` has a version counter of its own.
        inputs = [each.data if isinstance(each, Tensor) else each for each in call.inputs]
        for place in call.moving:
            inputs[place] = self._forward.buffer(place, Layout.of(inputs[place]))
        program = call.program, call.setting, call.symbols
        outputs, saved = self._forward.capture(*program, list(inputs), call.numbers)
        self._outputs, self._saved = Results(outputs, inputs), Results(saved, inputs)
        in_place = (place for place, base, _ in self._saved.of_inputs if base not in call.moving)
        self._addresses = {place: saved[place].data_ptr() for place in in_place}
        reads = self._backward_call.reads if self._backward_call else ()
        self._left = Results([None if i in reads else e for i, e in enumerate(saved)], inputs)
        return [each if place in reads else None for place, each in enumerate(saved)]

    def _capture_backward(self, call: Call, backward: BackwardCall, given: list[Any]) -> None:
        tangents = [e and self._backward.buffer(i, e) for i, e in enumerate(backward.tangents)]
        given += tangents
        with override.use_backend(call.setting):
            gradients = self._backward.capture(backward.program, call.setting, call.symbols, given)
        self._gradients = Results(gradients, tangents)

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and the saved values with None for those that stay in the pool."""
        with self.pool:
            self._forward.replay(inputs)
            return self._outputs.made(inputs), self._saved.given(inputs)

    def fits(self, call: BackwardCall | None, saved: dict[int, Any]) -> bool:
        """A parameter may have got other memory since forward."""
        if call is None or call != self._backward_call or self._addresses.keys() - saved.keys():
            return False
        return all(saved[i].data_ptr() == at for i, at in self._addresses.items())

    def take_saved(self, saved: dict[int, Any]) -> None:
        """Fills in what is in the pool, for a backward that is not replayed."""
        with self.pool:
            self._saved.copy_into(saved)

    def backward(
        self, saved: dict[int, Any], tangents: Sequence[Tensor | None]
    ) -> list[Any] | None:
        """It fills in only those saved values that it does not read. None if a pool is in use."""
        if self._later and not (_lease := self._later.lease()):
            return None
        with self.pool, self._later or contextlib.nullcontext():
            self._left.copy_into(saved)
            self._backward.replay(tangents)
            return self._gradients.made(tangents)
