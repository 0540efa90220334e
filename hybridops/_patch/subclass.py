"""Pickles of format 1 name this module and its function."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hybridops._patch import marks


def revive(_: tuple[str, ...], make: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """The module has no state yet, so none of its own code may run."""
    module = make(*arguments)
    vars(module)[marks.NAME] = marks.Mark(False)
    return module
