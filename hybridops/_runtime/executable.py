"""Turns a Plan into something to call."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hybridops._base import settings
from hybridops._base.plan import (
    Argument,
    BackendError,
    Kernel,
    Launch,
    Plan,
    Problem,
    describe_device,
    round_up,
    scalars_of,
    torch_device,
)
from hybridops._runtime import backends, sharing, torch_private
from hybridops._runtime.backends import Candidate
from hybridops._runtime.replaying import recording, replay
from hybridops._runtime.replaying.traced import value_of

Tensors = Sequence[torch.Tensor | None]

_WORKSPACE_ALIGNMENT = 256


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Copying to a 16-byte boundary costs less than narrow accesses would."""
    if tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Runnable(abc.ABC):
    """A candidate on one device. Call it with the problem's operands and scalars, in order."""

    candidate: Candidate
    device: torch.device
    # What launches it from Python, and then the same as a Runner of the host runtime.
    _launcher: Any = None
    _native: Any = None
    _bytes = 0
    _poisons = False

    @abc.abstractmethod
    def __call__(self, tensors: Tensors, scalars: Sequence[float]) -> None: ...

    def _launch(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        recording.thread.costly_steps += 1
        if self._launcher and not self._native and (runtime := replay.runtime()):
            self._native = self._launcher.native(runtime)
        if recorder := recording.current():
            native = (self._native, self._bytes) if self._native else None
            recorder.launch(self._enqueue, native, tensors, scalars)
        else:
            self._enqueue(tensors, scalars)

    def _enqueue(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        self.run_at([0 if tensor is None else tensor.data_ptr() for tensor in tensors], scalars)

    def run_at(self, addresses: Sequence[int], scalars: Sequence[float]) -> None:
        workspace = self.allocate_workspace() if self._bytes else None
        (self._native or self._launcher).run(
            addresses,
            scalars,
            0 if workspace is None else workspace.data_ptr(),
            torch_private.raw_stream(self.device.index),
        )

    def allocate_workspace(self) -> torch.Tensor:
        workspace = torch.empty(self._bytes, dtype=torch.uint8, device=self.device)
        return workspace.fill_(0xFF) if self._poisons else workspace

    @contextlib.contextmanager
    def poisoning(self) -> Iterator[None]:
        """Meanwhile, each workspace starts as NaN."""
        self._poisons = True
        try:
            yield
        finally:
            self._poisons = False


class Executable(Runnable):
    """A plan, with its kernels loaded."""

    def __init__(
        self, problem: Problem, candidate: Candidate, index: int, plan: Plan | None = None
    ) -> None:
        plan = plan or backends.plan(problem, candidate, describe_device(index))
        self._lay_out(problem, candidate, index, plan)
        self._load_all()

    def _lay_out(self, problem: Problem, candidate: Candidate, index: int, plan: Plan) -> None:
        self.problem, self.candidate, self.index, self.plan = problem, candidate, index, plan
        self.device = torch_device(index)
        self._names = [*problem.operands(), *scalars_of(problem)]

        self._wide = [
            place
            for place, operand in enumerate(problem.operands().values())
            if operand and operand.wide and operand.role == "input"
        ]

        # One allocation holds all workspaces, with those to be cleared at its start.
        self._places: dict[str, slice] = {}
        self._bytes = self._zeroed_words = 0
        for name, space in sorted(self.plan.workspaces.items(), key=lambda w: not w[1].zeroed):
            end = self._bytes + space.elements * space.dtype.itemsize
            self._places[name] = slice(self._bytes, end)
            self._bytes = round_up(end, _WORKSPACE_ALIGNMENT)
            if space.zeroed:
                self._zeroed_words = self._bytes // 4

    def _load_all(self) -> None:
        if not (self.candidate.backend == "triton" and settings.interpreting()):
            self._launcher = backends.module("cuda", "host.launcher").Launcher(
                list(map(self._load, self.plan.launches)),
                self._argument(self._zeroed_words),
                self._after_refusal(),
            )

    def _after_refusal(self) -> Callable[[Sequence[int], Sequence[float]], None]:
        return functools.partial(run_modestly, self.candidate.backend, self.index, self.problem)

    def _load(self, launch: Launch) -> Any:
        device, kernel = describe_device(self.index), launch.kernel
        binary = backends.binary(kernel, device.architecture)
        function = _function(kernel, self.index)
        shared_bytes = launch.shared_bytes + binary.shared_bytes
        resident = function.blocks_per_multiprocessor(kernel.threads, shared_bytes)
        if resident * device.multiprocessors < (launch.blocks if launch.cooperative else 1):
            raise BackendError(f"{launch.blocks} blocks of {kernel.name} do not fit {device.name}")
        size = value_of(launch.blocks), kernel.threads, shared_bytes
        if launch.cluster > 1 and launch.cluster > function.largest_cluster(*size):
            raise BackendError(f"a cluster of {launch.cluster} blocks does not fit {device.name}")
        arguments = list(map(self._argument, launch.arguments + (0,) * binary.null_parameters))
        loaded = backends.module("cuda", "host.launcher").Loaded
        blocks = self._argument(launch.blocks)
        return loaded(function, launch, shared_bytes, binary.starts_early, blocks, arguments)

    def _argument(self, value: str | int) -> Argument:
        if isinstance(value, int):
            return 0, value
        if value in self._places:
            return 1, self._places[value].start
        return 2 + self._names.index(value), 0

    def __call__(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        for place in self._wide:
            if (tensor := tensors[place]) is not None and tensor.data_ptr() % 16:
                tensors = [*tensors[:place], aligned(tensor), *tensors[place + 1 :]]
        self._launch(tensors, scalars)

    def _enqueue(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        (super()._enqueue if self._launcher else self._interpret)(tensors, scalars)

    def _interpret(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        interpreter, workspace = (
            backends.module("triton", "host.interpreter"),
            self.allocate_workspace(),
        )
        workspace[: 4 * self._zeroed_words].zero_()
        values: dict[str | int, object] = dict(zip(self._names, (*tensors, *scalars), strict=True))
        for name, place in self._places.items():
            values[name] = workspace[place].view(self.plan.workspaces[name].dtype)
        for launch in self.plan.launches:
            interpreter.launch(launch, [values.get(each, each) for each in launch.arguments])


class _ByPyTorch(NamedTuple):
    def __str__(self) -> str:
        return "ops"


class Composed(Runnable):
    """A family's fallback for its kernels."""

    def __init__(self, problem: Problem, run: Callable[..., None]) -> None:
        self.candidate, self._run = (
            Candidate("torch", _ByPyTorch()),
            functools.partial(run, problem),
        )

    def __call__(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        self._launch(tensors, scalars)

    def _enqueue(self, tensors: Tensors, scalars: Sequence[float]) -> None:
        self._run(tensors, scalars)


def run_modestly(
    backend: str, index: int, problem: Problem, addresses: Sequence[int], scalars: Sequence[float]
) -> None:
    """Runs a plan that suits any part of the GPU. This may be in the middle of a replay."""
    sharing.note_refusal(index)
    device = describe_device(index)
    offered = backends.candidates(problem, backend, device)
    modest = (c for c in offered if not sharing.kinds_in(backends.plan(problem, c, device)))
    Executable(problem, next(modest), index).run_at(addresses, scalars)


@functools.cache
def _function(kernel: Kernel, index: int) -> Any:
    binary = backends.binary(kernel, describe_device(index).architecture)
    return backends.module("cuda", "host.driver").Function(binary.cubin, kernel.name, index)
