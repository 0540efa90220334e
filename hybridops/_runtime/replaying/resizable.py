"""An Executable's plan for all the sizes that its kernels suit, as a step of a traced tape."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hybridops._base.plan import Argument, Plan, Problem, describe_device
from hybridops._runtime import backends
from hybridops._runtime.executable import Executable, Tensors, run_modestly
from hybridops._runtime.replaying import replay, traced
from hybridops._runtime.replaying.traced import Traced, Untraceable
from hybridops._runtime.replaying.tracing import Tracer

# In the place of a tensor's slot on a tape.
NO_TENSOR, _WORKSPACE = -1, -2


def _plan_like(example: Executable, problem: Problem) -> Plan:
    # Another bucket has a winner of its own.
    traced.fixed(problem._asdict() | problem.bucket())
    device = describe_device(example.index)
    if not (candidate := backends.resized(problem, example.candidate, device)):
        raise Untraceable
    plan = backends.plan(problem, candidate, device)
    launches = []
    for own, loaded in zip(plan.launches, example.plan.launches, strict=True):
        kernel, shared_bytes, cluster = traced.fixed((own.kernel, own.shared_bytes, own.cluster))
        if kernel != loaded.kernel:
            raise Untraceable
        launches.append(
            dataclasses.replace(own, kernel=kernel, shared_bytes=shared_bytes, cluster=cluster)
        )
    return Plan(tuple(launches), plan.workspaces)


def _at(numbers: Sequence[Traced], values: Sequence[float], tree: Any) -> Any:
    """With these values in the place of the numbers."""
    by_place = {each.place: int(value) for each, value in zip(numbers, values, strict=False)}
    return traced.mapped(lambda each: by_place[each.place], tree)


class Resizable(Executable):
    """For a problem with traced sizes, which the `example` has just run at their values.

    The tape passes each traced number, and each workspace's address, after the operands.
    """

    def __init__(self, example: Executable, problem: Problem) -> None:
        self._lay_out(problem, example.candidate, example.index, _plan_like(example, problem))
        self._numbers = traced.numbers_in((problem, self.plan, self._zeroed_words))
        self._operands = len(problem.operands())
        extras = [*(f"#{each.place}" for each in self._numbers), *self._places]
        self._names[self._operands : self._operands] = extras
        self._load_all()

    def _argument(self, value: Any) -> Argument:
        if isinstance(value, int):
            return 0, value
        return 2 + self._names.index(f"#{value.place}" if type(value) is Traced else value), 0

    def _after_refusal(self) -> Callable[[Sequence[int], Sequence[float]], None]:
        where, problem = (self.candidate.backend, self.index), self.problem
        numbers, count = self._numbers, self._operands
        return lambda words, scalars: run_modestly(
            *where, _at(numbers, words[count:], problem), words[:count], scalars
        )

    def add_to(self, tracer: Tracer, tensors: Tensors, scalars: Sequence[Any]) -> None:
        if any((x := tensors[place]) is not None and x.data_ptr() % 16 for place in self._wide):
            raise Untraceable
        if self._launcher:
            extras = [(NO_TENSOR, each) for each in self._numbers]
            extras += [(_WORKSPACE, each.start) for each in self._places.values()]
            runner = self._launcher.native(replay.runtime())
            tracer.launch_resizable(runner, tensors, extras, scalars, self._bytes)
            return

        def interpret(*given: Any) -> None:
            operands, values = given[: self._operands], given[self._operands :]
            problem, plan = _at(self._numbers, values, (self.problem, self.plan))
            sized = Executable(problem, self.candidate, self.index, plan)
            sized(operands, values[len(self._numbers) :])

        tracer.call(interpret, tensors, [*self._numbers, *scalars])
