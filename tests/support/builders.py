"""A mock of the compilers, and the program that the tests of the workers run."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def build(action, *arguments):
    if action == "fail":
        raise RuntimeError("a syntax error")
    if action == "crash" and not (arguments and Path(arguments[0]).exists()):
        for marker in arguments:
            Path(marker).touch()
        os._exit(3)
    if action == "hang":  # like a compiler's driver, it has a child of its own
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path(arguments[0]).write_text(f"{os.getpid()} {child.pid}\n")
        child.wait()
    if action == "await":
        while not Path(arguments[0]).exists():
            time.sleep(0.01)
    if action == "count":
        with open(arguments[0], "a") as log:
            print(os.getpid(), file=log)
        time.sleep(0.05)
    facts = {"pid": os.getpid(), "niceness": os.nice(0), "torch": "torch" in sys.modules}
    return json.dumps(facts).encode()


def recipe(name, *arguments):
    from hybridops._base.plan import Recipe

    return Recipe(f"kernels/{name}", __name__, arguments)
