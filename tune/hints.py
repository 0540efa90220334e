"""The tables that come with the package, one for each card that they were measured on.

A hint names no kernel source and no compiler. It counts while it is among the candidates offered.
"""

import functools
import json
import re
from pathlib import Path

from hybridops._base.family import family_of
from hybridops._base.plan import Device, Tunable
from hybridops.tune.entry import Json, bucket_of, fields_of, without_defaults

FORMAT = 1
FOLDER = Path(__file__).with_name("tables")
SIMILAR = "from the shipped table, for a similar size"


def file_of(card: str) -> Path:
    return FOLDER / f"{re.sub('[^a-z0-9]+', '-', card.lower())}.json"


def label(family: str, fields: Json) -> str:
    return json.dumps([family, without_defaults(family, fields)], sort_keys=True)


@functools.cache
def _table(card: str, multiprocessors: int) -> dict[str, dict[str, list[Json]]]:
    try:
        table = json.loads(file_of(card).read_bytes())
    except (OSError, ValueError):
        return {}
    if table["format"] != FORMAT or table["multiprocessors"] != multiprocessors:
        return {}
    return {
        kind: {label(hint["family"], hint[kind]): hint["timed"] for hint in table["hints"]}
        for kind in ("problem", "bucket")
    }


def count(device: Device) -> int:
    return len(_table(device.name, device.multiprocessors).get("problem", ()))


def load(problem: Tunable, device: Device) -> list[Json]:
    """The best candidates of each backend, fastest first."""
    table = _table(device.name, device.multiprocessors).get("problem", {})
    return table.get(label(family_of(problem), fields_of(problem)), [])


def load_bucket(problem: Tunable, device: Device) -> list[Json]:
    table = _table(device.name, device.multiprocessors).get("bucket", {})
    return table.get(label(family_of(problem), bucket_of(problem)), [])
