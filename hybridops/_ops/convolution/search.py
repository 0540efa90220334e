"""What the searches among routes through cuDNN share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._base.plan import Operand
from hybridops._base.tensors import empty_in_layout
from hybridops._dispatch import dispatcher
from hybridops._ops.convolution import switches
from hybridops._ops.convolution.problem import ConvolutionProblem
from hybridops._ops.gemm.reference import TOLERANCE
from hybridops._runtime import override
from hybridops._runtime.backends import Candidate
from hybridops.tune import search, trial
from hybridops.tune.entry import Findings


class _Choice(NamedTuple):
    candidate: Candidate


class Contest(NamedTuple):
    """`run(route)` must give what is `due`. `fault(route)` may find more against it."""

    run: Callable[[Any], Tensor]
    due: Tensor
    fault: Callable[[Any], str | None] = lambda _: None


class RouteSearch(search.Search[ConvolutionProblem]):
    """Times each of the `routes` on scratch tensors, of about so many `elements` each."""

    def routes(self) -> Sequence[Any]:
        """The best guess first."""
        raise NotImplementedError

    def elements(self) -> Iterable[int]:
        raise NotImplementedError

    def contest(self, normal: Callable[..., Tensor]) -> Contest:
        """`normal(shape, channels_last=True)` makes a scratch tensor."""
        raise NotImplementedError

    def __init__(self, problem: ConvolutionProblem, setting: str, index: int) -> None:
        super().__init__(problem, setting, index)
        candidates = (Candidate("cudnn", each) for each in self.routes())
        self.backends, self.likely = [setting], self.harmless(candidates)

    @classmethod
    def decide(cls, problem: ConvolutionProblem, setting: str, x: Tensor) -> Any:
        """The route to take now."""
        return dispatcher.decide(problem, setting, x.get_device(), cls).candidate.config

    def load(self, candidate: Candidate) -> _Choice:
        return _Choice(candidate)

    def scratch_bytes(self) -> int:
        return trial.scratch_bytes(Operand(self.problem.dtype, each) for each in self.elements())

    def measure(self, level: str, hurried: bool, seed: int) -> Findings:
        generator = torch.Generator("cuda").manual_seed(seed)
        like = torch.empty(0, dtype=self.problem.dtype, device="cuda")

        def normal(shape: Sequence[int], channels_last: bool = True) -> Tensor:
            return empty_in_layout(like, shape, channels_last).normal_(generator=generator)

        with switches.set_to(*self.problem.switches), override.use_backend(self.setting):
            # An error here is one that the call itself is about to raise.
            run, due, other_fault = self.contest(normal)
            tolerance = max(trial.tolerance_for(like.dtype), TOLERANCE)
            expected = trial.Expectation(due.movedim(1, -1), tolerance)
            del due

            def fault(candidate: Candidate) -> str | None:
                is_right = expected.is_met_by(run(candidate.config).movedim(1, -1))
                return other_fault(candidate.config) or (None if is_right else trial.WRONG)

            calls = {each: functools.partial(run, each.config) for each in self.offered}
            return self.race(calls, fault, level, hurried)
