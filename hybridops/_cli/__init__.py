"""The `hybridops` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import hybridops
from hybridops._base import settings, store
from hybridops._base.plan import BackendError
from hybridops._cli import cache_command, demo, doctor, terminal, tune_command
from hybridops._runtime import host, override
from hybridops.tune import bench, workloads

# Wall time is noisier than device time, and includes the gaps between launches.
_WALL_MARGIN = 1.1


def _run_demo(_: argparse.Namespace) -> int:
    console, setting = terminal.console(), override.backend()
    settings.autotune()
    if torch.cuda.is_available():
        console.print(f"{torch.cuda.get_device_name()}, backend {setting}. A first run tunes.")
    elif setting in ("auto", "triton"):
        os.environ["TRITON_INTERPRET"], setting = "1", "triton"
        console.print(
            "No GPU: the Triton kernels run in the interpreter, at a small size, untimed."
        )
    with hybridops.use_backend(setting), console.status("Running"):
        results = demo.run()
    rows = [result.cells() for result in results]
    console.print(terminal.table(demo.LABELS + demo.FIGURES, demo.FIGURES, rows))
    if wrong := [result.workload.name for result in results if not result.matches]:
        console.print(f"These do not match PyTorch: {', '.join(wrong)}")
        return 1
    console.print("Every output and gradient matches PyTorch.")
    return 0


def _bench_cells(row: dict[str, Any], ours: str) -> list[str]:
    device, floor = row["device_us"], row["floor_us"]
    times = [
        f"{time:.1f}" + (f" ({wall:.0f})" if wall > _WALL_MARGIN * time else "")
        for time, wall in zip(device.values(), row["wall_us"].values(), strict=True)
    ]
    best_peer = min(time for name, time in device.items() if name in bench.PEERS)
    ratios = f"{device[ours] / floor:.2f}" if floor else "", f"{best_peer / device[ours]:.2f}"
    return [row["workload"], row["pass"], f"{floor:.1f}" if floor else "", *times, *ratios]


def _run_bench(options: argparse.Namespace) -> int:
    chosen = workloads.select(options.workloads)
    if options.list:
        for workload in chosen:
            pairs = (f"{name}={value}" for name, value in workload.options.items())
            print(f"{workload.name:<16}{' '.join(pairs).replace('torch.', '')}")
        return 0
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise ValueError(f"--json must name a file in a folder that exists, not {options.json}")
    backends = list(dict.fromkeys(options.backend or [override.backend()]))
    if not torch.cuda.is_available():
        raise BackendError("the benchmark needs an NVIDIA GPU, and torch finds none")
    peers = ["eager", *["compile"] * options.compile, *["max-autotune"] * options.max_autotune]

    report: dict[str, Any] = bench.environment() | {"rows": []}
    console, status = terminal.console(), 0
    for workload in chosen:
        try:
            with console.status(workload.name):
                report["rows"] += bench.measure(workload, backends + peers)
        except torch.OutOfMemoryError:
            terminal.complain(f"{workload.name} does not fit the GPU's free memory")
            status = 1
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    figures = ["floor", *backends, *peers, f"{backends[0]} / floor", f"peer / {backends[0]}"]
    rows = [_bench_cells(row, backends[0]) for row in report["rows"]]
    console.print(f"{report['gpu']}, torch {report['torch']}, Triton {report['triton']}")
    console.print("Device time in microseconds; wall time in brackets where it is longer.")
    console.print(terminal.table(["workload", "pass", *figures], figures, rows))
    return status


def _run_build(_: argparse.Namespace) -> int:
    store.check_writable()
    with terminal.console().status("Building the host runtime"):
        if error := host.begin(waits=True).exception():
            raise BackendError(f"the host runtime could not be built: {error}")
    if store.has_unwritten():
        raise OSError(f"{settings.cache_dir()} did not take the host runtime")
    print(f"The host runtime is in {settings.cache_dir()}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hybridops", description=hybridops.__doc__)
    parser.add_argument("--version", action="version", version=hybridops.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="run the ops, and check them against PyTorch")
    demo.set_defaults(run=_run_demo)

    tune_command.add_arguments(
        commands.add_parser("tune", help="find and store the fastest kernels")
    )

    measure = commands.add_parser("bench", help="time workloads beside the copy floor and PyTorch")
    measure.set_defaults(run=_run_bench)
    measure.add_argument("workloads", nargs="*", help="names, or patterns such as 'bn-*'")
    measure.add_argument("--list", action="store_true", help="only list the workloads")
    measure.add_argument(
        "--backend",
        action="append",
        type=lambda name: name.strip().lower(),
        choices=settings.BACKENDS,
        help="may be repeated (default: HYBRIDOPS_BACKEND)",
    )
    measure.add_argument("--compile", action="store_true", help="also time torch.compile")
    measure.add_argument("--max-autotune", action="store_true", help="and its max-autotune mode")
    measure.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")

    cache_command.add_arguments(
        commands.add_parser("cache", help="list, move or clear what is stored")
    )
    check = commands.add_parser("doctor", help="report what works here, and how to mend the rest")
    check.set_defaults(run=doctor.run)
    build = commands.add_parser("build", help="build the host runtime into the cache; needs no GPU")
    build.set_defaults(run=_run_build)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words, program = list(sys.argv[1:] if arguments is None else arguments), None
    if words[:1] == ["tune"] and "--" in words:
        words, program = words[: words.index("--")], words[words.index("--") + 1 :]
    options = _parser().parse_args(words)
    options.program = program
    try:
        with settings.waiting():
            status: int = options.run(options)
    except (BackendError, ValueError, OSError) as error:
        terminal.complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
