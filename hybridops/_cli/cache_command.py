"""`hybridops cache`: list, export, import and clear."""

import argparse
from pathlib import Path

from hybridops._base import settings
from hybridops._cli import terminal
from hybridops._cli.terminal import counted
from hybridops.tune import archive, cache
from hybridops.tune.entry import LEVELS, Json, describe_fields

_COLUMNS = "GPU", "backends", "problem", "winner", "µs", "level", "passed over"


def _entries(number: int) -> str:
    return counted(number, "entry", "entries")


def _cells(entry: Json) -> list[str]:
    key, best = entry["key"], entry["timed"][0]
    level = "hurried" if cache.effort(entry) < 0 else LEVELS[cache.effort(entry)]
    return [
        key["gpu"],
        ", ".join(map(str, key["backends"])),
        f"{key['family']} {describe_fields(key['problem'])}",
        f"{best['backend']} {describe_fields(best['config'])}",
        f"{best['microseconds']:.1f}",
        level if cache.is_current(entry) else f"{level}, stale",
        str(len(entry.get("rejected", ())) or ""),
    ]


def _list(_: argparse.Namespace) -> int:
    console, entries = terminal.console(), archive.entries()
    if entries:
        console.print(terminal.table(_COLUMNS, ("µs", "passed over"), sorted(map(_cells, entries))))
    kernels = counted(sum(1 for _ in archive.own_files("kernels")), "compiled kernel")
    console.print(f"{settings.cache_dir()} holds {_entries(len(entries))} and {kernels}.")
    if not all(map(cache.is_current, entries)):
        console.print("A stale entry is for other kernels or compilers. It is kept, and not used.")
    if unreadable := archive.unreadable():
        console.print(f"Damaged, or from a newer release: {_entries(unreadable)}.")
    return 0


def _export(options: argparse.Namespace) -> int:
    file = options.file.resolve()
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise ValueError(f"{options.file} must be a file in a folder that exists")
    print(f"Wrote {_entries(archive.export(file))} to {options.file}.")
    if unreadable := archive.unreadable():
        print(f"Left out as damaged, or from a newer release: {_entries(unreadable)}.")
    return 0


def _import(options: argparse.Namespace) -> int:
    added, left_out = archive.import_(options.file)
    print(f"Imported {_entries(len(added))}; the cache had {len(left_out)} more already.")
    if stale := sum(not cache.is_current(entry) for entry in added):
        print(f"For other kernels or compilers, and so not used here: {_entries(stale)}.")
    return 0


def _clear(_: argparse.Namespace) -> int:
    print(f"Removed {counted(archive.clear(), 'file')} from {settings.cache_dir()}.")
    return 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_list)
    actions = parser.add_subparsers(metavar="ACTION")
    actions.add_parser("list", help="show every winner (the default)")
    for name, run, meaning in (
        ("export", _export, "write every winner to one file"),
        ("import", _import, "add the winners of an exported file"),
    ):
        action = actions.add_parser(name, help=meaning)
        action.set_defaults(run=run)
        action.add_argument("file", type=Path)
    actions.add_parser("clear", help="remove the winners and all compiled code").set_defaults(
        run=_clear
    )
