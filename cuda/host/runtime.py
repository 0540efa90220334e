"""Builds the host runtime with ninja and the system's compiler, on first use, and imports it."""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import ninja
import torch

from hybridops._base import store
from hybridops._base.plan import BackendError

_SOURCES = [path for each in ("*.cpp", "*.h") for path in Path(__file__).parent.glob(each)]
_NAME = "hybridops_runtime"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_STANDARD = 17 if torch.__version__ < "2.12" else 20  # that of torch's headers
_FLAGS = (f"-std=c++{_STANDARD}", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-w")
# Torch has loaded these, so they are found again without a path.
_LIBRARIES = ("-ltorch_python", "-ltorch_cpu", "-lc10", "-ldl")
_BUILD_FILE = """\
rule compile
  command = {compile} -MD -MF $out.d -c $in -o $out
rule link
  command = {compiler} -shared -s $in -o $out {libraries}
build replay.o: compile replay.cpp
build runtime.o: compile runtime.cpp
build runtime.so: link replay.o runtime.o
"""


def _driver_headers() -> Path:
    """The folder with cuda.h: in the wheels that torch brings, or else in a toolkit."""
    spec = importlib.util.find_spec("nvidia")
    wheels = [Path(place) for place in (spec and spec.submodule_search_locations) or ()]
    roots = [root for wheel in wheels for root in sorted(wheel.glob("cu*"))]
    roots += [Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    for root in roots:
        if (root / "include/cuda.h").is_file():
            return root / "include"
    raise BackendError("cuda.h is in neither torch's NVIDIA wheels nor CUDA_HOME")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def build(folder: Path) -> Path:
    """Builds in an empty folder, where the .d files then list every header that was read."""
    compiler = _compiler()
    if not shutil.which(compiler[0]):
        raise BackendError(f"no C++ compiler was found ({compiler[0]}); install g++, or set CXX")
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").is_file():
        raise BackendError(f"Python.h is not in {python_headers}; install Python's headers")
    includes = (_driver_headers(), Path(torch.__file__).with_name("include"), python_headers)
    commands = {
        "compiler": compiler,
        "compile": [*compiler, *_FLAGS, *(f"-I{each}" for each in includes)],
        "libraries": [f"-L{Path(torch.__file__).with_name('lib')}", *_LIBRARIES],
    }
    quoted = {name: shlex.join(words).replace("$", "$$") for name, words in commands.items()}
    for source in _SOURCES:
        shutil.copyfile(source, folder / source.name)
    (folder / "build.ninja").write_text(_BUILD_FILE.format(**quoted))
    # The environment's own bin folder need not be on the PATH.
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    result = subprocess.run([program], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BackendError(f"ninja failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return folder / "runtime.so"


def _build_library() -> bytes:
    with tempfile.TemporaryDirectory(prefix="hybridops-") as folder:
        return build(Path(folder)).read_bytes()


def _import(library: bytes) -> ModuleType:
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


def _import_stored(name: str) -> ModuleType | None:
    """One that does not load, perhaps as another machine has built it, is a miss."""
    with contextlib.suppress(ImportError):
        if library := store.read_checked(name):
            return _import(library)
    return None


@functools.cache
def load() -> ModuleType:
    system = sysconfig.get_config_var("SOABI"), platform.libc_ver(), torch.__version__
    name = f"runtime/{store.digest(store.digest_files(_SOURCES), _compiler(), _FLAGS, system)}"
    if module := _import_stored(name):
        return module
    with store.taking_turns(name, patience_seconds=300):
        if not (module := _import_stored(name)):
            library = _build_library()
            module = _import(library)
            store.write_checked(name, library)
    return module
