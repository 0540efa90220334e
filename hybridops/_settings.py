"""The environment variables, and `use_backend`."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hybridops._torch_private import constant

BACKENDS = ("auto", "cuda", "triton", "torch")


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


def _choose(setting: str, value: object, valid: tuple[str, ...]) -> str:
    choice = value.strip().lower() if isinstance(value, str) else value
    if choice not in valid:
        raise ValueError(f"{setting} is {value!r}; the valid values are {', '.join(valid)}")
    return str(choice)


def _read(variable: str, valid: tuple[str, ...]) -> str:
    """The first of the valid values is the default."""
    value = os.environ.get(variable, "")
    return _choose(variable, value, valid) if value.strip() else valid[0]


def autotune() -> bool:
    return _read("HYBRIDOPS_AUTOTUNE", ("1", "0")) == "1"


def cooperative() -> bool:
    return _read("HYBRIDOPS_COOPERATIVE", ("1", "0")) == "1"


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@constant
def allows_tf32(convolution: bool) -> bool:
    """Torch's switch for convolutions, or that for matrix products."""
    backends: Any = torch.backends
    switch = backends.cudnn.conv if convolution else backends.cuda.matmul
    return bool(switch.fp32_precision == "tf32")


def cache_dir() -> Path:
    if chosen := os.environ.get("HYBRIDOPS_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "hybridops")


def override() -> str | None:
    """What takes the place of HYBRIDOPS_BACKEND for an op that is called now."""
    return (_spans_matter() and _recall()) or _override.backend


def backend() -> str:
    """The setting for an op that is called now."""
    return override() or _read("HYBRIDOPS_BACKEND", BACKENDS)


def _spans_matter() -> bool:
    """Whether this is a checkpoint's recomputation, outside any block that it opened itself."""
    if torch.compiler.is_compiling():
        return False
    task = torch._C._current_graph_task_id()
    return task != -1 and task != _override.graph_task


def _recall() -> str | None:
    """The setting under which the node that autograd is now running was made."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    number = node._sequence_nr()
    # Nodes are numbered by thread, so a finished thread's spans would alias later nodes.
    spans = [span for span in tuple(_spans) if number in span.nodes and span.thread.is_alive()]
    if spans:
        return max(spans, key=lambda span: (span.nodes.start, -span.nodes.stop)).backend
    return _read("HYBRIDOPS_BACKEND", BACKENDS)


def _inside_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@contextlib.contextmanager
def _remembered(name: str) -> Iterator[None]:
    """Notes which nodes the block makes: a checkpoint recomputes them later, on another thread."""
    first, thread = torch._C._autograd._get_sequence_nr(), threading.current_thread()
    still_open = _Span(range(first, 2**63), name, thread)
    _spans.append(still_open)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            _spans.remove(still_open)
        if nodes := range(first, torch._C._autograd._get_sequence_nr()):
            _spans.append(_Span(nodes, name, thread))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `name`: auto, cuda, triton or torch.

    It overrides HYBRIDOPS_BACKEND, and also holds for the backward pass of what ran in the block,
    whenever that comes.
    """
    chosen = _choose("the backend", name, BACKENDS)
    previous = _override.backend, _override.graph_task
    _override.backend = chosen
    try:
        if torch.compiler.is_compiling():
            yield
        else:
            _override.graph_task = torch._C._current_graph_task_id()
            # A block inside a checkpointed function is opened again by the recomputation.
            with contextlib.nullcontext() if _inside_checkpoint() else _remembered(chosen):
                yield
    finally:
        _override.backend, _override.graph_task = previous
