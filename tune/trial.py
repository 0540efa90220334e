"""Checks candidates against the reference, and times those that are right, on scratch tensors."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hybridops._base.family import FAMILIES, family_of
from hybridops._base.plan import BackendError, Operand, Problem, scalars_of
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Runnable
from hybridops.tune.entry import LATE, Findings
from hybridops.tune.timing import FLUSH_BYTES, Timer

WRONG = "it does not match the reference"

# For each level: the repeats for every candidate, and then the rounds and the repeats for those
# within _SHORTLIST of their backend's best.
_REPEATS = {"quick": (3, 1, 9), "thorough": (7, 3, 15)}
_SHORTLIST = 1.08
_SCALAR = 0.1
_REFERENCE_COPIES = 4
_FLOAT32_TOLERANCE = 5e-4
# Comparing in pieces needs little memory.
_PIECE = 1 << 25


class ContextLost(BackendError):
    """A fault has ended the CUDA context, and with it all further work of this process."""

    def __init__(self, message: str, candidate: Candidate | None = None) -> None:
        super().__init__(message)
        self.candidate = candidate


def _scratch(operand: Operand, generator: torch.Generator) -> Tensor:
    """Inputs are random, because zeros hide faults and run faster than real data."""
    tensor = torch.empty(operand.elements, dtype=operand.dtype, device=generator.device)
    if not tensor.is_floating_point():
        return tensor.random_(generator=generator)
    if operand.wide:
        return tensor.normal_(generator=generator)
    return tensor.uniform_(0.5, 1.5, generator=generator)


def tolerance_for(*dtypes: torch.dtype) -> float:
    """A few roundings in the coarsest of them."""
    steps = (3 * torch.finfo(each).eps for each in dtypes if each.is_floating_point)
    return max([_FLOAT32_TOLERANCE, *steps])


def scratch_bytes(operands: Iterable[Operand | None]) -> int:
    """About what a trial needs: its operands, what it expects, and the reference's copies."""
    given = [each for each in operands if each]
    copies = _REFERENCE_COPIES * 4 * max(each.elements for each in given)
    return 2 * sum(each.elements * each.dtype.itemsize for each in given) + copies + FLUSH_BYTES


class Expectation:
    """Every element must be close, for its own size or the tensor's. Inputs are about 1.

    A share of `outliers` need not be, unless they are NaN, as those are that nothing has written.
    """

    def __init__(self, values: Tensor, tolerance: float, outliers: float = 0.0) -> None:
        self._spared = int(outliers * values.numel())
        self._values, self._relative, self._absolute = values.reshape(-1), 0.0, 0.0
        if values.is_floating_point():
            sample = self._values[:_PIECE].float().nan_to_num(0, 0, 0)
            typical = float(sample.norm()) / max(len(sample), 1) ** 0.5
            self._relative, self._absolute = tolerance, tolerance * max(typical, 1.0)

    def is_met_by(self, found: Tensor) -> bool:
        pairs = zip(found.reshape(-1).split(_PIECE), self._values.split(_PIECE), strict=True)
        misses = unwritten = found.new_zeros((), dtype=torch.int64)
        for ours, due in pairs:
            is_wrong = ~ours.isclose(due, self._relative, self._absolute, equal_nan=True)
            misses, unwritten = misses + is_wrong.sum(), unwritten | (is_wrong & ours.isnan()).any()
        return bool((misses <= self._spared) & (unwritten == 0))


class Bench:
    """Scratch operands for a problem, and what a right candidate makes of them."""

    def __init__(self, problem: Problem, device: torch.device, seed: int = 0) -> None:
        family = FAMILIES[family_of(problem)]
        assert family.expected
        operands = {name: each for name, each in problem.operands().items() if each}
        generator = torch.Generator(device).manual_seed(seed)
        inputs = {
            n: _scratch(each, generator) for n, each in operands.items() if each.role != "output"
        }
        with device:
            results = family.expected(
                problem, inputs, **dict.fromkeys(scalars_of(problem), _SCALAR)
            )
        tolerance = tolerance_for(*(each.dtype for each in operands.values()))
        tolerance = max(tolerance, family.tolerance)
        self._expected = {
            name: Expectation(results.pop(name).to(each.dtype), tolerance, family.outliers)
            for name, each in operands.items()
            if each.role != "input"
        }
        del results
        self.outputs = {
            name: torch.empty(operands[name].elements, dtype=operands[name].dtype, device=device)
            for name in self._expected
        }
        self._before = {name: inputs[name] for name in self.outputs if name in inputs}
        self._tensors = [(inputs | self.outputs).get(name) for name in problem.operands()]
        self._scalars = [_SCALAR] * len(scalars_of(problem))

    def call(self, runnable: Runnable) -> Callable[[], object]:
        return functools.partial(runnable, self._tensors, self._scalars)

    def restore(self) -> None:
        """Puts back what a call changes in place."""
        for name, values in self._before.items():
            self.outputs[name].copy_(values)

    def fault(self, runnable: Runnable) -> str | None:
        """Poison leaves nothing of an earlier candidate's work for this one to pass with."""
        for output in self.outputs.values():
            output.view(torch.uint8).fill_(0xFF)  # as a float, that is NaN
        self.restore()
        with runnable.poisoning():
            self.call(runnable)()
        wrong = [n for n, each in self.outputs.items() if not self._expected[n].is_met_by(each)]
        return f"{WRONG} in {', '.join(wrong)}" if wrong else None


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


@contextlib.contextmanager
def _on_trial(candidate: Candidate) -> Iterator[None]:
    """After most errors the GPU goes on. After a stray access, every call fails."""
    try:
        yield
    except ContextLost:
        raise
    except RuntimeError:
        try:
            _wait_for_the_gpu()
        except RuntimeError as lasting:
            raise ContextLost(str(lasting).partition("\n")[0], candidate) from lasting
        raise


def race(
    calls: Mapping[Candidate, Callable[[], object]],
    fault: Callable[[Candidate], str | None],
    level: str,
    deadline: float | None,
    earlier: Findings,
) -> Findings:
    """Times those without a fault that `earlier` lacks. Past the deadline, one more will do."""

    def overdue() -> bool:
        has_one = len(found.times) > len(earlier.times)
        return deadline is not None and has_one and time.monotonic() > deadline

    def microseconds(candidate: Candidate, repeats: int) -> float:
        with _on_trial(candidate):
            return timer.device_microseconds(calls[candidate], repeats)

    _wait_for_the_gpu()  # so that no candidate is blamed for the fault of earlier work
    timer, (brief, rounds, long) = Timer(), _REPEATS[level]
    faults = {each: why for each, why in earlier.rejected.items() if why != LATE}
    found = Findings(dict(earlier.times), faults)
    for candidate in [each for each in calls if each not in found.times and each not in faults]:
        try:
            with _on_trial(candidate):
                why = LATE if overdue() else fault(candidate)
            if why:
                found.rejected[candidate] = why
            else:
                found.times[candidate] = microseconds(candidate, brief)
        except (torch.OutOfMemoryError, ContextLost):
            raise
        except RuntimeError as error:
            found.rejected[candidate] = f"it does not launch: {error}"

    def best_of(backend: str) -> float:
        return min(found.of_backend(backend).times.values())

    close: Sequence[Candidate] = [
        each for each, rough in found.times.items() if rough <= _SHORTLIST * best_of(each.backend)
    ]
    if found.is_complete():
        # Taking turns spreads a drift of the clock over all of them.
        turns = [[microseconds(each, long) for each in close] for _ in range(rounds)]
        found.times |= zip(close, map(statistics.median, zip(*turns, strict=True)), strict=True)
    return found
