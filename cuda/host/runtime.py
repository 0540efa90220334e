"""The Recipes of the host runtime, for the system's C++ compiler; and its import."""

import ctypes
import importlib.machinery
import importlib.util
import os
import platform
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from hybridops._base import store
from hybridops._base.plan import Recipe
from hybridops._runtime.host import MissingTool
from hybridops.cuda.host import cxx

_PARTS = "replay.cpp", "runtime.cpp"
_SOURCES = [path for each in ("*.cpp", "*.h") for path in Path(__file__).parent.glob(each)]
_NAME = "hybridops_runtime"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_STANDARD = 17 if torch.__version__ < "2.12" else 20  # that of torch's headers
_FLAGS = (f"-std=c++{_STANDARD}", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-w")
# Torch has loaded these, so they are found again without a path.
_LIBRARIES = ("-ltorch_python", "-ltorch_cpu", "-lc10", "-ldl")


def _driver_headers() -> Path:
    """The folder with cuda.h: in the wheels that torch brings, or else in a toolkit."""
    spec = importlib.util.find_spec("nvidia")
    wheels = [Path(place) for place in (spec and spec.submodule_search_locations) or ()]
    roots = [root for wheel in wheels for root in sorted(wheel.glob("cu*"))]
    roots += [Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    for root in roots:
        if (root / "include/cuda.h").is_file():
            return root / "include"
    raise MissingTool("cuda.h is in neither torch's NVIDIA wheels nor CUDA_HOME")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def name() -> str:
    """That of the library in the cache. It holds on a machine that has no compiler, too."""
    system = sysconfig.get_config_var("SOABI"), platform.libc_ver(), torch.__version__
    return f"runtime/{store.digest(store.digest_files(_SOURCES), _compiler(), _FLAGS, system)}"


def parts() -> list[Recipe]:
    compiler = _compiler()
    if not shutil.which(compiler[0]):
        raise MissingTool(f"no C++ compiler was found ({compiler[0]}); install g++, or set CXX")
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").is_file():
        raise MissingTool(f"Python.h is not in {python_headers}; install Python's headers")
    includes = (_driver_headers(), Path(torch.__file__).with_name("include"), python_headers)
    command = [*compiler, *_FLAGS, *(f"-I{e}" for e in includes)]
    files = {each.name: each.read_bytes() for each in _SOURCES}
    return [
        Recipe(
            f"runtime/{store.digest(name(), part)}", cxx.__name__, ([*command, "-c", part], files)
        )
        for part in _PARTS
    ]


def library(objects: Sequence[bytes]) -> Recipe:
    files = {f"{place}.o": each for place, each in enumerate(objects)}
    folder = Path(torch.__file__).with_name("lib")
    command = [*_compiler(), "-shared", "-s", *files, f"-L{folder}", *_LIBRARIES]
    return Recipe(name(), cxx.__name__, (command, files))


def load(library: bytes) -> ModuleType:
    """Loading from memory works whether the cache folder is missing, read-only or noexec."""
    # Some builds of Python, such as conda-forge's, have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(_NAME.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    # The descriptor stays open, so that no other library is ever loaded under its name.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    loader = importlib.machinery.ExtensionFileLoader(_NAME, f"/proc/self/fd/{descriptor}")
    spec = importlib.machinery.ModuleSpec(_NAME, loader, origin=loader.path)
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
