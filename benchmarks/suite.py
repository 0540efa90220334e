"""Times and checks whole models in one run: eager, patched and compiled, from their first step on.

python benchmarks/suite.py --jobs 8 --json models.json
python benchmarks/suite.py --draw 16 --seed 1   # models that nobody has tuned for

A model has one process for eager and patched, and one for torch.compile. Their caches are empty.
Those of `--jobs` models take their first steps at once, and then each is timed alone. torch.compile
runs in its default mode and with its CUDA graphs, and the faster of the two counts.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Any

import torch

import contender
import drawn
import models
import zoo

CONTENDERS = "eager", "patched", "compiled"
_FORKS = multiprocessing.get_context("forkserver")


class Process:
    """It runs the functions of contender.py."""

    def __init__(self, *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, _FORKS, contender.enter, arguments)
        self._pid, self.submit = self._pool.submit(os.getpid), self._pool.submit

    def close(self) -> None:
        """One that has compiled would take seconds to exit."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid.result(), signal.SIGKILL)
        self._pool.shutdown(wait=False)


class Side:
    """By the model's name, the processes of one contender. One that fails is dropped."""

    def __init__(self, title: str, processes: dict[str, Process]) -> None:
        self._title, self._processes = title, processes

    def submit(self, function: Callable[[], Any]) -> dict[str, Future[Any]]:
        return {name: each.submit(function) for name, each in self._processes.items()}

    def results(self, futures: Mapping[str, Future[Any]], seconds: Any = None) -> dict[str, Any]:
        late = wait(futures.values(), seconds).not_done
        for name, each in futures.items():
            if error := TimeoutError() if each in late else each.exception():
                print(f"{name} fails ({self._title}): {error!r:.300}", flush=True)
                self._processes.pop(name).close()
        return {name: each.result() for name, each in futures.items() if name in self._processes}

    def in_turn(self, function: Callable[[], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, each in [*self._processes.items()]:
            found |= self.results({name: each.submit(function)})
        return found


def _start(
    choices: Sequence[Sequence[str]], stack: contextlib.ExitStack
) -> tuple[Side, Side, dict[str, float]]:
    """The processes, which hold their models; and the seconds of eager's first step."""
    cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    turns, places = _FORKS.Semaphore(contender.AT_ONCE), range(2 * len(choices))
    started = [Process(os.path.join(cache, str(place)), turns) for place in places]
    for each in started:
        stack.callback(each.close)
    tried = {started.pop(): names for names in choices}
    running = {each.submit(contender.first_that_runs, names): each for each, names in tried.items()}
    ours, peers, built, first = {}, {}, {}, {}
    for each in (each for each in as_completed(running) if not each.exception()):
        name, seconds = each.result()
        first[name] = seconds
        ours[name], peers[name] = running[each], started.pop()
        built[name] = peers[name].submit(contender.build, name)
    sides = Side("patched", ours), Side("compiled", peers)
    sides[1].results(built)
    return *sides, first


def measure(
    choices: Sequence[Sequence[str]], tuned: Sequence[str] | None, patience: float
) -> dict[str, Any]:
    """The figures by model and contender, for the first of each choice that stock can run."""
    with contextlib.ExitStack() as stack:
        ours, peers, first = _start(choices, stack)
        firsts, walls = {"eager": first}, {"eager": ours.in_turn(contender.wall_milliseconds)}
        compiling = peers.submit(contender.compile_with_both_modes)
        patching = ours.submit(functools.partial(contender.patch, tuned))
        wait([*compiling.values(), *patching.values()], patience)
        firsts["patched"] = {n: first[n] + e for n, e in ours.results(patching, 0).items()}
        firsts["compiled"] = peers.results(compiling, 0)
        ours.in_turn(contender.settle)
        walls["patched"] = ours.in_turn(contender.wall_milliseconds)
        walls["compiled"] = peers.in_turn(contender.wall_milliseconds)
        replayed = peers.in_turn(contender.replayed_milliseconds)
        wait([f for side in (ours, peers) for f in side.submit(contender.load_profiler).values()])
        devices = {"patched": ours.in_turn(contender.on_the_device)}
        devices["compiled"] = peers.in_turn(contender.on_the_device)
        errors = ours.in_turn(contender.errors)
        devices["eager"] = ours.in_turn(contender.on_the_device)
    rows: dict[str, Any] = {name: {} for name in sorted(walls["eager"])}
    for name, way in itertools.product(rows, CONTENDERS):
        if name in walls[way]:
            times = {"wall_ms": walls[way][name], "first_s": firsts[way][name]}
            rows[name][way] = {"device_ms": math.nan} | times | devices[way].get(name, {})
    for name, row in rows.items():
        row.get("patched", {}).update(errors.get(name, {"output_error": math.inf}))
        if "compiled" in row:
            modes = {"default": walls["compiled"][name]}
            modes["reduce-overhead"] = replayed.get(name, math.inf)
            row["compiled"] |= {"wall_ms": min(modes.values()), "mode": min(modes, key=modes.get)}
    return rows


def _is_wrong(row: dict[str, Any]) -> bool:
    figures = row.get("patched", {"output_error": math.inf})
    return any(figures.get(f"{e}_error", 0) > models.MOST_ERROR for e in ("output", "gradient"))


def summary(rows: dict[str, Any]) -> str:
    """A table in Markdown: wall ms / kernel ms (first step). Then the gains, and any faults."""
    lines = [f"| model | {' | '.join(CONTENDERS)} |", "|---" * (1 + len(CONTENDERS)) + "|"]
    cell = "{wall_ms:.1f} / {device_ms:.1f} ({first_s:.1f} s)"
    for name, row in rows.items():
        cells = (cell.format(**row[c]) if c in row else "fails" for c in CONTENDERS)
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    lines.append("")
    for peer in ("eager", "compiled"):
        both = {name: row for name, row in rows.items() if {peer, "patched"} <= row.keys()}
        if gains := {
            n: row[peer]["wall_ms"] / row["patched"]["wall_ms"] for n, row in both.items()
        }:
            mean, least = statistics.geometric_mean(gains.values()), min(gains, key=gains.get)
            lines.append(
                f"Patched is {mean:.2f} times as fast as {peer}, and at least {gains[least]:.2f}, "
                f"on {least}."
            )
    wrong = [name for name, row in rows.items() if _is_wrong(row)]
    return "\n".join([*lines, f"Patched is wrong on {', '.join(wrong) or 'none'}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = f"by default all of {', '.join(zoo.CASES)}; or KIND/NAME/MODE, as a draw prints them"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--draw", type=int, default=0, metavar="COUNT", help="add drawn models")
    parser.add_argument("--seed", type=int, default=0, help="that of the draw")
    parser.add_argument("--jobs", type=int, default=1, help="how many models start at once")
    parser.add_argument("--patience", type=float, metavar="SECONDS", help="for those first steps")
    parser.add_argument("--json", type=Path, help="write the figures, after each group of models")
    parser.add_argument("--tune", nargs="*", help="only these models are tuned")
    options = parser.parse_args()
    given = (*options.names, *(options.tune or ()))
    if unknown := [e for e in given if not (e in zoo.CASES or drawn.is_name(e))]:
        parser.error(f"there is no model named {unknown[0]}")
    if options.jobs < 1 or options.draw < 0:
        parser.error("--jobs must be at least 1, and --draw at least 0")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    multiprocessing.set_forkserver_preload(["__main__", "torch._dynamo"])
    choices = [[e] for e in dict.fromkeys(options.names or ([] if options.draw else zoo.CASES))]
    choices += itertools.islice(drawn.draw(options.seed), options.draw)
    rows: dict[str, Any] = {}
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "models": rows}
    report |= {"jobs": options.jobs, "tuned": "all" if options.tune is None else options.tune}
    for place in range(0, len(choices), options.jobs):
        group = choices[place : place + options.jobs]
        rows |= measure(group, options.tune, options.patience)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    print(report["gpu"], summary(rows), sep="\n\n")
    sys.exit(any(map(_is_wrong, rows.values())))


if __name__ == "__main__":
    main()
