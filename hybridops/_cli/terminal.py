"""How the commands print."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def console() -> Console:
    """A log or a pipe has no width to fit a table into."""
    width = None if sys.stdout.isatty() else 250
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(columns: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """The columns that are among the `figures` are set flush right."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in columns:
        made.add_column(name, justify="right" if name in figures else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(printable, row))
    return made


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)


def complain(message: object) -> None:
    print(f"hybridops: {printable(str(message))}", file=sys.stderr)


def counted(number: int, singular: str, plural: str = "") -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
