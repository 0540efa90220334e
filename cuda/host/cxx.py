"""Runs the C++ compiler. This imports no torch, so that a worker starts quickly."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path


def build(command: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    """What the command makes of these files, in a folder of their own."""
    with tempfile.TemporaryDirectory(prefix="hybridops-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        result = subprocess.run(
            [*command, "-o", "output"], cwd=folder, capture_output=True, errors="replace"
        )
        if result.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
        return Path(folder, "output").read_bytes()
