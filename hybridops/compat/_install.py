"""Makes one of our modules answer to another package's name."""

import importlib.metadata
import importlib.util
import os
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        self._files = {"METADATA": metadata, "top_level.txt": f"{name}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> pathlib.Path:
        return pathlib.Path(path)


class _Finder(importlib.metadata.DistributionFinder):
    """Answers those who ask `importlib.metadata` for the package's version."""

    def __init__(self, name: str, version: str) -> None:
        self._name, self._distribution = name, _Distribution(name, version)

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or wanted.lower().replace("-", "_") == self._name:
            yield self._distribution


def is_taken(name: str) -> bool:
    """Whether an import of that name would succeed or at least find something."""
    return sys.modules.get(name) is not None or (
        name not in sys.modules and importlib.util.find_spec(name) is not None
    )


def stand_in(module: types.ModuleType, name: str, submodules: Iterable[str]) -> None:
    """The package and each of its submodules are then `module`."""
    for each in [each for each in sys.modules if each.startswith(f"{name}.")]:
        del sys.modules[each]
    sys.modules[name] = module
    for each in submodules:
        sys.modules[f"{name}.{each}"] = module
        setattr(module, each, module)
    sys.meta_path.insert(0, _Finder(name, module.__version__))
