"""Writes the shipped table of the current GPU, from the cache's thorough entries."""

import json

import torch

from hybridops._base.plan import Device, describe_device
from hybridops.tune import archive, cache, hints
from hybridops.tune.entry import LEVELS, Json

# Of each backend. The second stands in if the best is no longer offered.
_KEPT = 2


def _hint(entry: Json) -> Json:
    timed = entry["timed"]
    names = [each["backend"] for each in timed]
    best = [each for i, each in enumerate(timed) if names[:i].count(each["backend"]) < _KEPT]
    about = {name: entry["key"][name] for name in ("family", "problem")}
    return about | {"bucket": entry["bucket"], "timed": best}


def table(device: Device) -> str:
    # An entry for several backends also has what those for each alone have.
    entries = sorted(archive.entries(), key=lambda entry: len(entry["timed"]))
    found = {
        hints.label(entry["key"]["family"], entry["key"]["problem"]): _hint(entry)
        for entry in entries
        if entry["key"]["gpu"] == device.name
        and cache.is_current(entry)
        and cache.effort(entry) == LEVELS.index("thorough")
    }
    lines = ",\n".join(json.dumps(found[label], separators=(",", ":")) for label in sorted(found))
    head = {"format": hints.FORMAT, "gpu": device.name, "multiprocessors": device.multiprocessors}
    head["l2_bytes"] = device.l2_bytes
    return f'{json.dumps(head)[:-1]}, "hints": [\n{lines}\n]}}\n'


if __name__ == "__main__":
    gpu = describe_device(torch.cuda.current_device())
    hints.file_of(gpu.name).write_text(table(gpu))
    print(hints.file_of(gpu.name))
