"""The tuner: right before fast, buckets, shipped tables, and what it tells."""

import collections
import contextlib
import dataclasses
import json
import logging
import random
import threading
import typing
from typing import NamedTuple

import pytest
import torch

import hybridops
import make_table
from hybridops._base import log
from hybridops._base.plan import BackendError, describe_device
from hybridops._dispatch import dispatcher
from hybridops._ops.depthwise.problem import DepthwiseProblem
from hybridops._ops.registry import FAMILIES
from hybridops._runtime import backends
from hybridops._runtime.backends import Candidate
from hybridops._runtime.executable import Executable
from hybridops.tune import (
    bench,
    cache,
    entry,
    hints,
    search,
    spec,
    timing,
    trial,
)
from hybridops.tune.plan_search import PlanSearch
from norm_cases import check_case
from parity import DEVICE, GPUS, INDEX, assert_values, sample, tensor
from problems import PROBLEM, norm_problems, offered

H100 = GPUS[1]

CHECKED = [
    "batch_norm shape=4x8x4x4 activation=relu6 residual=yes layout=nhwc dtype=bf16",
    "batch_norm shape=5x3x7 activation=leaky_relu residual=yes mode=eval backward=yes",
    "batch_norm shape=16x8x7 activation=hardswish dtype=fp16",
    "group_norm shape=2x12x5x5 groups=3 activation=gelu residual=yes layout=nhwc",
    "batch_norm_max_pool2d shape=2x4x9x9 activation=silu kernel_size=3 stride=2 padding=1",
    "batch_norm_pool_group_norm shape=2x8x6x6 groups=2 activation=relu layout=nhwc dtype=bf16",
    "depthwise_conv1d shape=2x4x37 kernel_size=3 dilation=2 input_bias=yes activation=relu",
    "depthwise_conv1d shape=2x8x20 kernel_size=2 padding=causal layout=nhwc dtype=fp16",
    "linear shape=6x16 outputs=8 activation=relu",
    "pointwise_conv1d shape=2x8x16 outputs=8 residual=yes",
    "reparameterize shape=9x40 halves=yes dtype=bf16",
    "bernoulli_nll shape=3x784",
    "vae-small",
    *(line for family in FAMILIES.values() for line in family.samples),
]


@pytest.mark.parametrize("line", CHECKED)
@pytest.mark.parametrize("name", [pytest.param("cuda", marks=pytest.mark.gpu), "triton"])
def test_right_kernels_pass_and_one_wrong_value_fails(name, line):
    (source,) = spec.parse_line(line)
    instance = (source if "=" in line else source.shrunk()).build(DEVICE)
    with hybridops.use_backend(name):
        bench.as_call(instance.ours, instance, backward=True)()
    ran = dispatcher._chosen | dispatcher._provisional
    assert ran
    for (problem, *_), runnable in ran.items():
        scratch = trial.Bench(problem, runnable.device)
        assert scratch.fault(runnable) is None, problem
        for output, values in scratch.outputs.items():
            values[-1] += 1 + values.abs().max() / 2 if values.is_floating_point() else 1
            assert not scratch._expected[output].is_met_by(values), (problem, output)


class Broken(NamedTuple):
    fault: str


@pytest.fixture
def broken(monkeypatch, tuning):
    """Offers a sound candidate, and then the faults that are added to the list. These are fast."""
    faults, plan = [], backends.plan
    device = describe_device(INDEX)
    sound = next(c for c in backends.candidates(PROBLEM, "triton", device) if not c.config.teams)

    def faulty_plan(problem, candidate, device):
        made, fault = plan(problem, sound, device), getattr(candidate.config, "fault", None)
        *first, last = made.launches
        kernel = last.kernel._replace(constants=())
        names = (each.name for each in kernel.parameters)
        arguments = dict(zip(names, last.arguments, strict=True))
        arguments["positions"] -= 1
        launches = {
            None: made.launches,
            "stops short": (*first, dataclasses.replace(last, arguments=tuple(arguments.values()))),
            "trusts the workspace": made.launches[1:],
            "does not compile": (dataclasses.replace(last, kernel=kernel),),
            "does not launch": (dataclasses.replace(last, blocks=0),),
        }
        return dataclasses.replace(made, launches=launches[fault])

    class Clock:
        def device_microseconds(self, call, repeats):
            return 1.0 if isinstance(call.func.candidate.config, Broken) else 100.0

    def candidates(*_):
        return [sound, *(Candidate("triton", Broken(each)) for each in faults)]

    monkeypatch.setattr(backends, "candidates", candidates)
    monkeypatch.setattr(backends, "plan", faulty_plan)
    monkeypatch.setattr(trial, "Timer", Clock)
    return faults


@pytest.fixture
def told(caplog, monkeypatch):
    monkeypatch.setattr(log, "_told", set())
    caplog.set_level(logging.INFO, "hybridops")
    return caplog


def test_a_wrong_and_very_fast_candidate_never_wins(broken, told, backend_faults):
    broken += ["stops short", "trusts the workspace"]
    broken += ["does not compile", "does not launch"] * (DEVICE == "cuda")
    searching = PlanSearch(PROBLEM, "triton", INDEX)
    assert searching.tune("quick", hurried=True).ranked() == searching.offered[:1]
    reasons = {each["config"]["fault"]: each["reason"] for each in searching.stored()["rejected"]}
    assert sorted(reasons) == sorted(broken)
    for fault, reason in reasons.items():
        assert (fault if fault.startswith("does") else "does not match the reference") in reason
    assert [each.levelname for each in told.records].count("WARNING") == 2
    assert searching.recall(may_tune=True)[0].candidate == searching.offered[0]
    backend_faults.clear()  # one was meant not to compile


def test_a_trial_poisons_the_workspace(monkeypatch):
    def noting(tensors, scalars):
        seen.append(executable.allocate_workspace())

    offered = backends.candidates(PROBLEM, "triton", describe_device(INDEX))
    executable, seen = (
        Executable(PROBLEM, next(c for c in offered if not c.config.teams), INDEX),
        [],
    )
    monkeypatch.setattr(executable, "_enqueue", noting)
    assert trial.Bench(PROBLEM, executable.device).fault(executable)
    assert seen[0].view(torch.float32).isnan().all()


def test_with_none_but_wrong_candidates_nothing_runs(broken):
    broken.append("stops short")
    searching = PlanSearch(PROBLEM, "triton", INDEX)
    searching.likely = searching.offered[1:]
    with pytest.raises(
        BackendError, match=r"no candidate passed.*does not match the reference in y"
    ):
        searching.tune("quick", hurried=True)
    assert searching.stored() is None


@pytest.mark.gpu
def test_the_fastest_of_both_backends_wins(tuning, launches, monkeypatch):
    x = sample((32, 64, 28, 28))
    hybridops.group_norm(x, 8)
    ran = launches[-1]
    stored = PlanSearch(ran.problem, "auto", 0).stored()
    assert {each["backend"] for each in stored["timed"]} == {"cuda", "triton"}
    assert stored["winner"] == entry.record(ran.candidate)
    assert not stored["rejected"]

    # With tuning off, the stored winner still comes before the heuristic.
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "0")
    monkeypatch.setattr(PlanSearch, "guess", None)
    dispatcher.forget()
    hybridops.group_norm(x, 8)
    assert launches[-1].candidate == ran.candidate


@pytest.mark.gpu
def test_tuning_repeats_no_side_effect(tuning):
    norm, x = hybridops.nn.BatchNorm1d(1, device="cuda"), tensor([[0], [2]], grad=True)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with hybridops.use_backend("cuda"), torch.autocast("cuda"):
        torch.utils.checkpoint.checkpoint(torch.sin, norm(x), use_reentrant=False).sum().backward()
    assert all(PlanSearch(each, "cuda", 0).stored() for each in dispatcher.winners())
    assert_values(torch.cat([x.flatten(), norm.running_mean, norm.running_var]), [0, 2, 0.1, 1.1])
    assert norm.num_batches_tracked == 1
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@pytest.mark.gpu
def test_two_cold_threads(tuning):
    x, results = sample((4, 16, 8, 8)), []
    threads = [
        threading.Thread(target=lambda: results.append(hybridops.group_norm(x, 4)))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [torch.nn.functional.group_norm(x, 4)] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("short", [timing.Timer, trial.Bench])
def test_no_scratch_memory_leaves_the_heuristic(tuning, monkeypatch, told, short):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(short, "__init__", exhausted)
    with hybridops.use_backend("cuda"):
        check_case((4, 16, 8, 8), activation="relu")
    assert told.text.count("too little free memory") == told.text.count("by the heuristic") == 2


def lengths():
    draw = random.Random(0)
    return [draw.randint(200, 4000) for _ in range(1000)]


@pytest.mark.gpu
@pytest.mark.long
def test_a_thousand_lengths_need_few_tunings(tuning, monkeypatch):
    tunings, tune = collections.Counter(), search.Search.tune

    def counted(self, *arguments, **options):
        tunings[self.problem.direction] += 1
        return tune(self, *arguments, **options)

    monkeypatch.setattr(search.Search, "tune", counted)
    weight, worst = torch.randn(16, 1, 3, device="cuda"), torch.zeros((), device="cuda")
    for length in lengths():
        x, results = torch.randn(4, 16, length, device="cuda", requires_grad=True), []
        for name in ("cuda", "torch"):
            with hybridops.use_backend(name):
                y = hybridops.depthwise_conv1d(x, weight)
            results.append(torch.stack([y.detach(), *torch.autograd.grad(y, x, x.detach())]))
        worst = worst.maximum((results[0] - results[1]).abs().max())
    assert worst < 1e-4
    assert tunings == {"forward": 10, "backward": 10}


def depthwise_problems(batch, length):
    for direction in ("forward", "backward"):
        sizes, dtypes = (batch, 64, length, False, 9, 1, 4, 4), [torch.bfloat16] * 3
        yield DepthwiseProblem(direction, *sizes, *dtypes, None, "silu")


@pytest.mark.parametrize(
    ("problems", "sizes", "most"),
    [
        (lambda n: depthwise_problems(8, n), lengths()[:300], 32),
        (lambda n: depthwise_problems(n, 1000), range(1, 300), 32),
        (lambda n: norm_problems((32, 64, n), torch.bfloat16), range(171, 224, 2), 30),
        (lambda n: norm_problems((n, 64, 28, 28), layout="channels_last"), range(65, 257), 60),
    ],
)
def test_sizes_share_kernels(problems, sizes, most):
    """The count is of all candidates of both backends, in both directions."""
    plans = (backends.plan(p, c, H100) for n in sizes for p in problems(n) for c in offered(p))
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= most


def store(problem, candidate, level="quick"):
    searching = PlanSearch(problem, "triton", INDEX)
    searching.save(entry.Findings({candidate: 1.0}), level)


def recalled(problem, may_tune=False):
    return PlanSearch(problem, "triton", INDEX).recall(may_tune)


@pytest.fixture
def unloaded(monkeypatch, tuning):
    """Searches give candidates, and compile nothing."""
    monkeypatch.setattr(PlanSearch, "load", lambda _, candidate: candidate)
    return lambda problem: backends.candidates(problem, "triton", describe_device(INDEX))


def test_an_exact_entry_comes_before_its_bucket(unloaded):
    first, second, third = (PROBLEM._replace(spatial=n) for n in (576, 640, 1000))
    store(first, unloaded(first)[0])
    split = next(each for each in unloaded(second) if not each.config.teams)
    store(second, split)
    assert recalled(first) == (unloaded(first)[0], "from the cache")
    candidate, how = recalled(third)
    assert (candidate.config.teams, how) == (0, "as tuned for a similar size")
    assert candidate in unloaded(third)
    for change in ({"spatial": 1028}, {"spatial": 999}, {"channels": 15}, {"dtype": torch.half}):
        assert recalled(first._replace(**change)) is None


@pytest.fixture
def shipped(unloaded, monkeypatch, tmp_path):
    """A device, and the winner that its table has for the problem."""
    device, winner = describe_device(INDEX), unloaded(PROBLEM)[-1]
    monkeypatch.setenv("HYBRIDOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hints, "FOLDER", tmp_path)
    monkeypatch.setattr(hints, "_table", hints._table.__wrapped__)
    store(PROBLEM, winner, "thorough")
    hints.file_of(device.name).write_text(make_table.table(device))
    return device, winner


def test_a_table_outlives_the_kernels_that_it_was_made_with(shipped, monkeypatch):
    device, winner = shipped
    monkeypatch.setattr(cache, "_kernel_digest", lambda _: "a later release")
    assert recalled(PROBLEM, may_tune=True) == (winner, "from the shipped table")
    similar = PROBLEM._replace(spatial=640)
    assert recalled(similar, may_tune=True) is None
    assert recalled(similar)[1] == hints.SIMILAR
    for other in ({"name": "another card"}, {"multiprocessors": 60}):
        assert not hints.load(PROBLEM, device._replace(**other))
    monkeypatch.setattr(backends, "candidates", lambda *_: [Candidate("triton", Broken("new"))])
    assert recalled(PROBLEM, may_tune=True) is None


def test_a_problem_and_a_configuration_can_gain_a_field(shipped, monkeypatch):
    def grown(kind):
        defaults = [*kind._field_defaults.values(), False]
        base = collections.namedtuple(kind.__name__, [*kind._fields, "new"], defaults=defaults)
        members = {name: each for name, each in vars(kind).items() if name not in vars(base)}
        return type(kind.__name__, (base,), members)

    device, winner = shipped

    later = grown(type(PROBLEM))(*PROBLEM)
    monkeypatch.setitem(
        FAMILIES, "norm", dataclasses.replace(FAMILIES["norm"], problem=type(later))
    )
    candidate = winner._replace(config=grown(type(winner.config))(*winner.config))
    assert entry.find(hints.load(later, device)[0], [candidate]) == candidate
    assert hints.load_bucket(later, device)
    assert cache.load(later, ["triton"], device)
    assert not hints.load(later._replace(new=True), device)


def restored(kind, fields):
    def value(each, annotation):
        if isinstance(each, str) and "float" in each:
            return getattr(torch, each)
        if isinstance(each, list):
            parts = [value(part, None) for part in each]
            named = (e for e in (annotation, *typing.get_args(annotation)) if hasattr(e, "_fields"))
            return next((e(*parts) for e in named), tuple(parts))
        return each

    annotations = typing.get_type_hints(kind)
    return kind(**{name: value(each, annotations[name]) for name, each in fields.items()})


@pytest.mark.parametrize("file", sorted(hints.FOLDER.glob("*.json")), ids=lambda file: file.stem)
def test_shipped_hints_are_among_todays_candidates(file):
    table = json.loads(file.read_text())
    device = H100._replace(name=table["gpu"], l2_bytes=table["l2_bytes"])
    assert hints.file_of(device.name) == file
    families = [(FAMILIES[each["family"]], each["problem"]) for each in table["hints"]]
    problems = [restored(f.problem, fields) for f, fields in families if not f.is_library]
    assert len(problems) > 50
    for problem in problems:
        today = offered(problem, device) + backends.extra_candidates(problem, "cuda", device)
        assert entry.find(hints.load(problem, device)[0], today), problem
        assert hints.load_bucket(problem, device)


def test_each_choice_and_each_fallback_is_told_once(told):
    for _ in range(2):
        dispatcher.forget()
        hybridops.group_norm(sample((2, 4, 4)).double(), 2)
        with hybridops.use_backend("triton"):
            hybridops.group_norm(sample((2, 4, 4)), 2)
    fallback, choice = told.messages
    assert fallback.startswith("PyTorch's own ops run where x is torch.float64")
    assert choice.startswith("norm forward batch=2 channels=4 spatial=4 groups=2 dtype=float32")
    assert "runs on triton" in choice
    assert "by the heuristic, as" in choice


@pytest.mark.gpu
def test_a_guess_inside_a_capture_gives_way_to_tuning(tuning, told):
    x = sample((4, 16, 8, 8))
    for context in (torch.cuda.graph(torch.cuda.CUDAGraph()), contextlib.nullcontext()):
        with hybridops.use_backend("cuda"), context:
            hybridops.group_norm(x, 4)
    guessed, tuned = told.messages
    assert guessed.endswith("as a graph is being captured")
    assert ", tuned, at " in tuned
