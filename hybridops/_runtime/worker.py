"""A process that builds files for the cache, one at a time and at low priority.

This file is also that process's program. It imports neither torch nor the user's script.
"""

import contextlib
import fcntl
import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import types
import uuid
from multiprocessing.connection import Connection
from pathlib import Path

NICENESS = 10


class Worker:
    """Send its `connection` a builder's name and its arguments. Back come bytes, or what failed."""

    def __init__(self) -> None:
        self._scratch = Path(tempfile.gettempdir(), f"hybridops-{uuid.uuid4().hex}")
        self.connection, far_end = multiprocessing.Pipe()
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        inherited = far_end.fileno(), watched.fileno()
        variables = os.environ | dict.fromkeys(["TMPDIR", "TRITON_CACHE_DIR"], str(self._scratch))
        variables.pop("TRITON_INTERPRET", None)
        with far_end, watched:
            # In a group of its own it does not hear the terminal's Ctrl-C, nor a notebook's.
            self._process = subprocess.Popen(
                [
                    sys.executable or "",
                    "-P",
                    __file__,
                    *map(str, (*inherited, NICENESS, *sys.path)),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=variables,
                pass_fds=inherited,
                process_group=0,
            )

    def kill(self) -> None:
        """Its compilers go with it."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> int:
        """Gives its exit status."""
        self.kill()
        status = self._process.wait()
        self.disown()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return status

    def disown(self) -> None:
        """For a forked child, which must not keep its parent's workers alive."""
        self.connection.close()
        self._lifeline.close()
        self._process.poll()


def _end_with(lifeline: Connection) -> None:
    """The system kills this process and its compilers when the pipe's other end closes.

    That holds however the parent ends, and while a compiler holds the interpreter's lock.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        sys.exit()


def _build(builder: str, arguments: tuple[object, ...]) -> bytes | str:
    scratch = Path(os.environ["TMPDIR"])
    try:
        scratch.mkdir(mode=0o700)
        return bytes(importlib.import_module(builder).build(*arguments))
    except Exception as error:  # each compiler has exceptions of its own
        return str(error)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _serve(connection: Connection, lifeline: Connection, path: list[str]) -> None:
    _end_with(lifeline)
    sys.path = path
    # An empty module stands in for the package, whose own would import torch.
    package = sys.modules["hybridops"] = types.ModuleType("hybridops")
    package.__path__ = [str(Path(__file__).parents[1])]
    while True:
        connection.send(_build(*connection.recv()))


if __name__ == "__main__":
    os.nice(int(sys.argv[3]))
    _serve(Connection(int(sys.argv[1])), Connection(int(sys.argv[2])), sys.argv[4:])
