"""One direction of a program, as CUDA graphs and the calls between them that none can hold."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hybridops._graph.cuda_graphs import pool
from hybridops._graph.cuda_graphs.copies import (
    Layout,
    NotCapturable,
    borrowed,
    view_maker,
    without_repeats,
)
from hybridops._graph.program import Program
from hybridops._runtime import torch_private
from hybridops._runtime.replaying.recording import tensors_in
from hybridops._runtime.torch_private import tree_map

# Another library's op may do anything, such as to count its calls.
_KNOWN = "aten", "prims", "hybridops"
# These call libraries that a failed capture can leave broken, or whose plans torch may drop. The
# last would keep a block from going back to the pool.
_DELICATE = re.compile(
    "linalg_(?!vector_norm|cross)|cholesky|lu_unpack|geqrf|ormqr|_solve|_fft_|sparse|ctc_loss|_rnn"
    "|record_stream"
)


class FailedCall(Exception):
    """Its argument is a function that could not be captured, but may run between two graphs."""


def _is_known(function: Any) -> bool:
    return getattr(function, "namespace", "aten") in _KNOWN


def _is_on_gpu(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    tensors = tensors_in((args, kwargs))
    is_ours = "setting" in kwargs
    device = kwargs.get("device") or (tensors[0].device if tensors else None)
    return is_ours or (getattr(device, "type", None) == "cuda" and all(e.is_cuda for e in tensors))


def _call_again(function: Any, arguments: Any, results: Sequence[Tensor]) -> None:
    if not (_is_known(function) or torch_private.may_mutate(function)):
        arguments = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, arguments)
    with torch.no_grad(), torch_private.without_autocast():
        found = tensors_in(function(*arguments[0], **arguments[1]))
        for result, x in zip(results, found, strict=True):
            if result.data_ptr() != x.data_ptr():
                without_repeats(result).copy_(
                    x.as_strided(without_repeats(result).shape, x.stride())
                )


class Captured:
    """An input that has no `buffer` must keep its address.

    Nothing runs during the capture, so one that fails has changed nothing. The functions that stay
    `outside` are not tried.
    """

    def __init__(self, home: pool.Pool, is_random: bool, outside: Collection[Any]) -> None:
        self._new_graph = functools.partial(pool.CudaGraph, home, is_random)
        self._outside = outside
        self._graph: pool.CudaGraph | None = None
        self._steps: list[Callable[[], None]] = []
        # By their dtypes and devices, so that one launch fills each group; then by their places.
        self._buffers: dict[Any, dict[int, Tensor]] = {}
        self._copied: set[int] = set()
        self._numbers: set[int] = set()

    def buffer(self, place: int, layout: Layout) -> Tensor:
        """Where each replay will copy the input at this place."""
        found = layout.allocate()
        alike = self._buffers.setdefault((found.dtype, found.device), {})
        alike[place] = borrowed(without_repeats(found))
        self._copied.add(torch_private.storage_of(found))
        return found

    def capture(
        self,
        program: Program,
        setting: str,
        symbols: Sequence[int],
        inputs: list[Any],
        numbers: Collection[int] = (),
    ) -> Any:
        """It empties the list. The inputs that are `numbers` are tensors with a constant value."""
        self._numbers = {id(inputs[place]) for place in numbers}
        try:
            with torch.no_grad(), torch_private.without_autocast():
                found = program.through(self._call)(setting, symbols, inputs)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._end_graph()
            raise
        self._end_graph()
        return found

    def _end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph and graph.end():
            self._steps.append(graph.replay)

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        is_number = name.startswith("_local_scalar_dense") and id(args[0]) in self._numbers
        if is_number or not (kwargs or tensors_in(args) or hasattr(function, "namespace")):
            return function(*args, **kwargs)
        if "c10d" in getattr(function, "namespace", ""):
            raise NotCapturable("it communicates with other ranks")
        if "as_strided" in name and torch_private.storage_of(args[0]) in self._copied:
            raise NotCapturable("it reads the memory around an input")
        is_left_out = function in self._outside or _DELICATE.search(name)
        if is_left_out or not (_is_known(function) and _is_on_gpu(args, kwargs)):
            return self._leave_out(function, args, kwargs)
        if self._graph is None:
            self._graph = self._new_graph()
            self._graph.begin()
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise FailedCall(function) from error

    def _leave_out(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Gives the tensors into which each replay will put the function's results."""
        self._end_graph()
        if kwargs.get("non_blocking"):
            raise NotCapturable("it copies to or from the host without waiting")
        try:
            forecast, fakes = torch_private.forecast(function, args, kwargs)
        except Exception as error:  # each op has errors of its own
            raise NotCapturable(f"the result of {function} depends on values") from error
        reals = tensors_in((args, kwargs))

        def place_for(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            for fake, real in zip(tensors_in(fakes), reals, strict=True):
                if torch_private.share_memory(x, fake):
                    return view_maker(x, fake)(real)
            return Layout.of(x).allocate()

        result = tree_map(place_for, forecast)
        kept = tree_map(borrowed, ((args, kwargs), tensors_in(result)))
        self._steps.append(functools.partial(_call_again, function, *kept))
        return result

    def replay(self, inputs: Sequence[Any]) -> None:
        for buffers in self._buffers.values():
            given = [without_repeats(inputs[place].detach()) for place in buffers]
            torch_private.copy_each([*buffers.values()], given)
        for step in self._steps:
            step()
