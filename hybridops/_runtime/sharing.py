"""Which kinds of launch a GPU is spared, because this process does not have all of it.

A cooperative launch needs all of its blocks on the GPU at once, and a cluster needs several
neighbouring multiprocessors. Every problem also has a plan with neither.

A kernel of NCCL's holds its multiprocessors until another rank answers. If that rank in turn waits
for this one's results, a cooperative launch would never start.
"""

from hybridops._base import log, settings
from hybridops._base.plan import Plan
from hybridops._runtime import torch_private
from hybridops._runtime.replaying import recording, replay

COOPERATIVE, CLUSTER = "cooperative", "cluster"

_has_refused: set[int] = set()


def barred(index: int) -> tuple[str, ...]:
    """The kinds of launch that a plan must do without, on the GPU with this index."""
    setting = settings.cooperative()
    is_shared = torch_private.uses_nccl() if setting == "auto" else setting == "0"
    return (COOPERATIVE, CLUSTER) if index in _has_refused else (COOPERATIVE,) * is_shared


def kinds_in(plan: Plan) -> set[str]:
    cooperative = {COOPERATIVE for each in plan.launches if each.cooperative}
    return cooperative | {CLUSTER for each in plan.launches if each.cluster > 1}


def note_refusal(index: int) -> None:
    """From now on, no plan for this GPU is chosen or replayed that the driver could refuse."""
    if index not in _has_refused:
        _has_refused.add(index)
        log.once(f"GPU {index} has refused a launch as too large, so split plans run from now on")
    replay.forget()
    if recorder := recording.thread.recorder:
        recorder.spoil(may_retry=True)
