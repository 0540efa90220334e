"""The Triton backend's configurations and plans for LayerNorm and RMSNorm."""

from hybridops._base.plan import Device, Plan, assemble, power_of_two_above
from hybridops._ops.layer_norm import schedule
from hybridops._ops.layer_norm.problem import LayerNormProblem
from hybridops._ops.layer_norm.schedule import LayerNormConfig
from hybridops._ops.layer_norm.schedule import resized as resized
from hybridops.triton_kernels.host import compiler

# In values: the longest row that a program takes whole, and its chunk of a longer one.
_CHUNKS = {False: (8192, 2048), True: (512, 128)}
# The elements of a tile, those of a thread, and the threads that a multiprocessor holds.
_SHAPES = {
    (False, "forward"): ((2048, 16, 1024), (4096, 32, 1024), (2048, 32, 1024)),
    (False, "backward"): ((1024, 16, 512), (2048, 16, 512), (2048, 8, 1024)),
    (True, "forward"): ((4096, 32, 512), (8192, 64, 256), (8192, 32, 512)),
    (True, "backward"): ((8192, 32, 512), (4096, 32, 512), (8192, 64, 256)),
}
_TURNS = 4


def _config(
    problem: LayerNormProblem, elements: int, per_thread: int, resident: int
) -> LayerNormConfig:
    """With a tile of about so many elements."""
    depth, (longest, chunk) = problem.vector if problem.strided else 1, _CHUNKS[problem.strided]
    chunk = power_of_two_above(problem.length) if problem.length <= longest else chunk
    rows = max(elements // chunk, 16 if problem.strided else 1)
    threads = min(max(rows * chunk // per_thread, 64), 512)
    tile = chunk * depth // problem.vector, 1, rows // depth, 1
    return LayerNormConfig(
        *tile, threads, max(resident // threads, 1), 0 if problem.sums else _TURNS
    )


def configs(problem: LayerNormProblem, device: Device) -> list[LayerNormConfig]:
    found = [_config(problem, *each) for each in _SHAPES[problem.strided, problem.direction]]
    return list(dict.fromkeys([*found, *(e._replace(turns=min(e.turns, 1)) for e in found)]))


def plan(problem: LayerNormProblem, config: LayerNormConfig, device: Device) -> Plan:
    steps = [compiler.in_order(each) for each in schedule.steps(problem, config, device)]
    if not problem.strided:  # a limit on the registers would only make those spill
        steps = [each._replace(blocks_per_multiprocessor=1) for each in steps]
    return assemble("triton", problem, steps, schedule.workspaces(problem, config, device))
