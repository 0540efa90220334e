"""A checkpoint's recomputation must save what its forward saved, so it repeats the choices."""

import collections
from collections.abc import Iterator
from typing import Any

from hybridops._runtime import torch_private

_NAME = "_hybridops_choices"


def is_recomputing() -> bool:
    found = torch_private.running_checkpoint()
    return found is not None and found.recomputation is not None


def note(checkpoint: torch_private.Checkpoint, key: object, choice: object) -> None:
    """The choices last for as long as the checkpoint does."""
    vars(checkpoint.state).setdefault(_NAME, collections.defaultdict(list))[key].append(choice)


def recall(checkpoint: torch_private.Checkpoint, key: object) -> Any:
    """The next one that was noted under this key, if any."""
    left: dict[object, Iterator[Any]] = vars(checkpoint.recomputation).setdefault(_NAME, {})
    if key not in left:
        left[key] = iter(vars(checkpoint.state).get(_NAME, {}).get(key, ()))
    return next(left[key], None)
