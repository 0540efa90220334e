"""Small problems that between them run every kind of CUDA kernel. scripts/sanitize runs this file.

They are planned for a GPU of three multiprocessors, which a small tensor is enough to overflow.
"""

from concurrent.futures import ThreadPoolExecutor

import torch

from hybridops._base.plan import describe_device
from hybridops._runtime import backends
from hybridops._runtime.executable import Executable
from hybridops.tune.trial import Bench
from problems import kernel_problems, modulated_problems, norm_problems, pool_problems

BF16, FP16 = torch.bfloat16, torch.float16
MASKED = {"residual": True, "activation": "relu"}
# What makes a kernel a kind of its own, besides its name and its layout.
TRAITS = (
    *("stage", "meeting", "relays", "rereads", "takes_turns", "ragged", "records"),
    *("has_prologue", "slope", "writes_mask", "window_x", "measures", "selects", "job", "taps"),
    *("crossed", "biased", "spreads", "kind", "prefetches", "halves"),
    *("channels_last", "input_run", "strip", "packed", "stack", "first"),
    *("is_max", "is_forward", "variant", "is_ragged", "to_last"),
)


def problems():
    yield from norm_problems((9, 3, 192, 192), **MASKED)
    yield from norm_problems((5, 7, 151, 151), BF16, **MASKED)
    yield from norm_problems((4, 8, 40, 40), FP16, activation="silu", residual=True)
    yield from norm_problems((3, 64, 75, 75), BF16, "channels_last", **MASKED)
    yield from norm_problems((2, 24, 9, 9), FP16, "channels_last", "eval", activation="gelu")
    yield from norm_problems((5, 80, 50, 50), BF16, "channels_last", 8, activation="silu")
    yield from norm_problems((2, 12, 160, 160), mode=2, activation="silu")
    yield from norm_problems((3, 4, 37, 37), FP16, mode="eval", activation="relu")
    yield from norm_problems((16, 16, 7, 7), BF16, **MASKED)
    for layout in (None, "channels_last"):
        yield from pool_problems((3, 16, 26, 26), layout=layout, groups=4, activation="tanh")
        yield from pool_problems((3, 16, 17, 19), BF16, layout, (3, 2, 1), activation="silu")
    yield from pool_problems((9, 8, 13, 11), BF16, groups=4, activation="tanh")
    for layout in (None, "channels_last"):
        yield from modulated_problems((3, 48, 72, 72), BF16, layout, 4, activation="silu")
    yield from kernel_problems()


def cases(device):
    """The first (problem, candidate) that has each trait."""
    seen, small = set(), device._replace(multiprocessors=3)
    for problem in problems():
        generic = backends.generic_candidate(problem, "cuda", small)
        for candidate in filter(None, [*backends.candidates(problem, "cuda", small), generic]):
            for variant in variants(candidate):
                traits = set(traits_of(backends.plan(problem, variant, small)))
                if traits - seen:
                    seen |= traits
                    yield problem, variant


def variants(candidate):
    yield candidate
    if getattr(candidate.config, "meeting", None) == "mail":
        yield candidate._replace(config=candidate.config._replace(relays=True))


def traits_of(plan):
    for launch in plan.launches:
        constants = dict(launch.kernel.constants)
        kind = (
            launch.kernel.name,
            constants.get("planar", constants.get("strided")),
            constants.get("stage"),
        )
        taken = {each.name for each in launch.kernel.parameters}
        yield kind, "totals" in taken, "population" in taken
        yield kind, "x_gap" in taken, constants.get("meeting")
        yield kind, "any group", constants.get("group") == 0 and constants["per_sample"]
        yield kind, "whole warps", constants.get("lanes", 0) % 96 == 0
        yield kind, "held", bool(constants.get("held"))
        yield from ((kind, name, constants.get(name)) for name in TRAITS)


def loaded():
    """Each case's scratch tensors, and its executable."""
    chosen = list(cases(describe_device(0)))
    with ThreadPoolExecutor(16) as threads:
        executables = list(threads.map(lambda case: Executable(*case, 0), chosen))
    return [(Bench(each.problem, each.device), each) for each in executables]


if __name__ == "__main__":
    faults = [(each.candidate, bench.fault(each)) for bench, each in loaded()]
    print(f"{len(faults)} plans ran")
    assert not [each for each in faults if each[1]]
