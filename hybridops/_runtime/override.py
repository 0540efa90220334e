"""`use_backend`, and the backend setting that holds for a call."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hybridops._base import settings
from hybridops._runtime import torch_private


class _Override(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None
        # Whether the block was opened inside the backward pass that is running now.
        self.graph_task = -1


class _Span(NamedTuple):
    """The autograd nodes that one thread made inside one `use_backend` block."""

    nodes: range
    backend: str
    thread: threading.Thread


_override = _Override()
_spans: collections.deque[_Span] = collections.deque(maxlen=4096)


def current() -> str | None:
    """What takes the place of HYBRIDOPS_BACKEND for an op that is called now."""
    return (_spans_matter() and _recall()) or _override.backend


def backend() -> str:
    """The setting for an op that is called now."""
    return current() or settings.backend()


def _spans_matter() -> bool:
    """Whether this is a checkpoint's recomputation, outside any block that it opened itself."""
    if torch.compiler.is_compiling():
        return False
    task = torch_private.running_backward()
    return task != -1 and task != _override.graph_task


def _recall() -> str | None:
    """The setting under which the node that autograd is now running was made."""
    if (number := torch_private.running_node_number()) is None:
        return None
    # Nodes are numbered by thread, so a finished thread's spans would alias later nodes.
    spans = [span for span in tuple(_spans) if number in span.nodes and span.thread.is_alive()]
    if spans:
        return max(spans, key=lambda span: (span.nodes.start, -span.nodes.stop)).backend
    return settings.backend()


@contextlib.contextmanager
def _remembered(name: str) -> Iterator[None]:
    """Notes which nodes the block makes: a checkpoint recomputes them later, on another thread."""
    first, thread = torch_private.next_node_number(), threading.current_thread()
    still_open = _Span(range(first, 2**63), name, thread)
    _spans.append(still_open)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            _spans.remove(still_open)
        if nodes := range(first, torch_private.next_node_number()):
            _spans.append(_Span(nodes, name, thread))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `name`: auto, cuda, triton or torch.

    It overrides HYBRIDOPS_BACKEND, and also holds for the backward pass of what ran in the block,
    whenever that comes.
    """
    chosen = settings.choose("the backend", name, settings.BACKENDS)
    previous = _override.backend, _override.graph_task
    _override.backend = chosen
    try:
        if torch.compiler.is_compiling():
            yield
        else:
            _override.graph_task = torch_private.running_backward()
            # A block inside a checkpointed function is opened again by the recomputation.
            is_inside = torch_private.checkpoint_hooks()
            with contextlib.nullcontext() if is_inside else _remembered(chosen):
                yield
    finally:
        _override.backend, _override.graph_task = previous
