"""The Triton backend's configurations and plans for LayerNorm and RMSNorm."""

from hybridops._base.plan import Device, Plan, assemble, power_of_two_above
from hybridops._ops.layer_norm import schedule
from hybridops._ops.layer_norm.problem import LayerNormProblem
from hybridops._ops.layer_norm.schedule import LayerNormConfig
from hybridops.triton_kernels.host import compiler

# In values: the longest row that a program takes whole, and its chunk of a longer one.
_CHUNKS = {False: (8192, 2048), True: (512, 128)}
# The elements of a tile, and those of a thread. Sums over strided rows cost each thread the same.
_SHAPES = {
    (False, "forward"): ((2048, 32), (2048, 16), (4096, 32)),
    (False, "backward"): ((2048, 16), (2048, 8), (1024, 16)),
    (True, "forward"): ((8192, 64), (16384, 64), (8192, 32)),
    (True, "backward"): ((16384, 32), (8192, 32), (4096, 32)),
}


def _config(problem: LayerNormProblem, elements: int, per_thread: int) -> LayerNormConfig:
    """With a tile of about so many elements."""
    depth, (longest, chunk) = problem.vector if problem.strided else 1, _CHUNKS[problem.strided]
    chunk = power_of_two_above(problem.length) if problem.length <= longest else chunk
    rows = max(elements // chunk, 16 if problem.strided else 1)
    threads = min(max(rows * chunk // per_thread, 64), 512)
    tile = chunk * depth // problem.vector, 1, rows // depth, 1
    return LayerNormConfig(*tile, threads, max(1024 // threads, 1), 0 if problem.sums else 1)


def configs(problem: LayerNormProblem, device: Device) -> list[LayerNormConfig]:
    shapes = _SHAPES[problem.strided, problem.direction]
    return list(dict.fromkeys(_config(problem, *each) for each in shapes))


def plan(problem: LayerNormProblem, config: LayerNormConfig, device: Device) -> Plan:
    # A limit on the registers would only make these kernels spill.
    steps = schedule.steps(problem, config, device)
    free = (
        compiler.in_order(
            each._replace(blocks_per_multiprocessor=config.resident if config.prefetches else 1)
        )
        for each in steps
    )
    return assemble("triton", problem, free, schedule.workspaces(problem, config, device))
