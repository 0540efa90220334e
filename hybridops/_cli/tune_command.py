"""`hybridops tune`: its flags, its progress bar and its table."""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from rich import progress

from hybridops._base import settings, store
from hybridops._base.plan import BackendError
from hybridops._base.workload import Workload
from hybridops._cli import terminal
from hybridops._cli.terminal import counted
from hybridops._ops.registry import OPS
from hybridops._runtime import override
from hybridops.tune import script, spec, workloads
from hybridops.tune.collector import Job
from hybridops.tune.entry import LEVELS, describe

# Each is one step of the progress bar: a name, and a way to its problems.
_Step = tuple[str, Callable[[], Iterable[Job]]]
_FIGURES = ("µs", "its µs", "of floor")


def _seconds(text: str) -> float:
    word = text.strip().lower()
    unit = {"s": 1, "m": 60, "h": 3600}.get(word[-1:])
    try:
        seconds = float(word[:-1]) * unit if unit else float(word)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 90s, 5m or 1h")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def word(text: str) -> str:
        return text.strip().lower()

    parser.set_defaults(run=run)
    parser.epilog = "`hybridops tune -- python train.py` runs a program, and tunes what it met."
    parser.add_argument(
        "workloads", nargs="*", help="built-in names, patterns such as 'bn-*', or paths"
    )
    parser.add_argument("--file", type=Path, action="append", default=[], help="a workload file")
    parser.add_argument("--level", type=word, choices=LEVELS, default=LEVELS[0])
    parser.add_argument(
        "--budget", type=_seconds, default=math.inf, metavar="TIME", help="such as 90s or 5m"
    )
    parser.add_argument(
        "--backend", type=word, choices=settings.BACKENDS[:3], help="default: HYBRIDOPS_BACKEND"
    )
    parser.add_argument("--list", action="store_true", help="only check and list the workloads")
    one = parser.add_argument_group("one op and shape")
    one.add_argument("--op", help=", ".join(OPS))
    for name, (kind, meaning) in spec.OPTIONS.items():
        bare = {"nargs": "?", "const": "yes"} if kind is bool else {}
        one.add_argument(f"--{name.replace('_', '-')}", help=meaning, **bare)  # type: ignore[arg-type]


def _is_file(word: str) -> bool:
    return "." in word or "/" in word


def _sources(options: argparse.Namespace) -> list[Workload]:
    given = [(name, text) for name in spec.OPTIONS if (text := getattr(options, name)) is not None]
    if given and options.op is None:
        raise ValueError(f"--{given[0][0].replace('_', '-')} needs --op")
    found: list[Workload] = []
    for word in options.workloads:
        found += spec.read(Path(word)) if _is_file(word) else workloads.select([word])
    found += [each for file in options.file for each in spec.read(file)]
    found += [] if options.op is None else [spec.parse(options.op, given)]
    if options.program is None:
        return list(dict.fromkeys(found or workloads.WORKLOADS))
    if found or options.list or not options.program:
        raise ValueError("`--` takes a program, and no workload, --file, --op or --list before it")
    return []


def _cells(outcome: script.Outcome) -> list[str]:
    best = [cell for each, time in outcome.best for cell in (str(each), f"{time:.1f}")]
    share = f"{outcome.floor / outcome.best[0][1]:.0%}" if outcome.floor else ""
    return [outcome.problem, *best, *[""] * (4 - len(best)), share]


class _Run:
    """What has been done so far, which an interruption leaves whole."""

    def __init__(self, level: str, budget: float) -> None:
        self._level, self._deadline = level, time.monotonic() + budget
        self.done: dict[Job, tuple[str, script.Outcome]] = {}
        self.failures = 0

    def _fail(self, name: str, error: Exception) -> None:
        short = isinstance(error, torch.OutOfMemoryError)
        terminal.complain(f"{name}: {'it does not fit in free GPU memory' if short else error}")
        self.failures += 1

    def take(self, name: str, jobs: Callable[[], Iterable[Job]]) -> bool:
        """Whether the budget lasted. The first problem that needs tuning always gets it."""
        try:
            for job in jobs():
                worked = any(outcome.fresh for _, outcome in self.done.values())
                if worked and time.monotonic() > self._deadline:
                    return False
                try:
                    if job not in self.done:
                        self.done[job] = name, script.finish(job, self._level)
                except BackendError as error:
                    self._fail(describe(job.problem), error)
        except RuntimeError as error:
            self._fail(name, error)
        return True


def _work(steps: Sequence[_Step], level: str, budget: float) -> int:
    console, work, status = terminal.console(), _Run(level, budget), 0
    label = progress.TextColumn("{task.description}", markup=False)
    bar = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    ending, left = "", len(steps)
    try:
        with progress.Progress(label, *bar, console=console) as shown:
            task = shown.add_task("", total=len(steps))
            for name, jobs in steps:
                shown.update(task, description=name[:40])
                if not work.take(name, jobs):
                    ending = "The budget is spent."
                    break
                shown.advance(task)
                left -= 1
    except KeyboardInterrupt:
        ending, status = "Interrupted.", 130

    rows = []
    for name, group in itertools.groupby(work.done.values(), key=lambda each: each[0]):
        rows += [[f"{name}:"], *(_cells(outcome) for _, outcome in group)]
    columns = "problem", "winner", "µs", "runner-up", *_FIGURES[1:]
    console.print(terminal.table(columns, _FIGURES, rows))
    fresh = sum(outcome.fresh for _, outcome in work.done.values())
    console.print(
        f"{torch.cuda.get_device_name()}, {level} level: {counted(fresh, 'problem')} tuned, "
        f"{len(work.done) - fresh} already in {settings.cache_dir()}."
    )
    if ending:
        console.print(
            f"{ending} The same command goes on with the remaining {left} of {len(steps)}."
        )
    if store.has_unwritten():
        raise OSError(f"{settings.cache_dir()} did not take every result")
    return status or int(work.failures > 0)


def run(options: argparse.Namespace) -> int:
    sources = _sources(options)
    if options.list:
        print(*(source.name for source in sources), sep="\n")
        return 0
    if (setting := options.backend or override.backend()) == "torch":
        raise ValueError("HYBRIDOPS_BACKEND is torch, which has nothing to tune")
    if not torch.cuda.is_available():
        raise BackendError("tuning needs an NVIDIA GPU, and torch finds none")
    if settings.interpreting():
        raise ValueError("TRITON_INTERPRET is set, and Triton's interpreter cannot be tuned")
    store.check_writable()
    if sources:
        steps: list[_Step] = [(s.name, partial(script.jobs_of, s, setting)) for s in sources]
        return _work(steps, options.level, options.budget)

    jobs, status = script.record_program(options.program, setting)
    if status:
        terminal.complain(f"the program ended with status {status}")
    if not jobs:
        terminal.complain("the program met no problem that can be tuned")
        return 1
    steps = [(options.program[0], partial(list, [job])) for job in jobs]
    return _work(steps, options.level, options.budget) or int(status != 0)
