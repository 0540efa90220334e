"""The configurations of the causal convolution's Triton kernels, and their launches."""

from hybridops._base.plan import Device, Plan, assemble, distinct, divide_up, power_of_two_above
from hybridops._ops.causal import schedule
from hybridops._ops.causal.problem import CausalProblem
from hybridops._ops.causal.schedule import CausalConfig
from hybridops._ops.depthwise.problem import finish_step, partials
from hybridops.triton_kernels.host import compiler

_THREADS, _RESIDENT = 128, 4
# A thread's channels, positions in a strip, and positions in a band. The best come first.
_ACROSS = {
    "forward": ((4, 8, 16), (4, 8, 32), (8, 4, 32)),
    "backward": ((4, 4, 0), (4, 4, 128)),
}
_ALONG_ROWS = ((4, 2, 2), (4, 1, 1), (2, 4, 4))
# The interpreter's time goes with the number of steps, whatever the size of a tile.
_INTERPRETED = ((64, 2, 6),)


def configs(problem: CausalProblem, device: Device) -> list[CausalConfig]:
    """Here `lanes` counts channels, and the compiler deals them out to the threads."""
    shapes = _ACROSS[problem.direction] if problem.channels_last else _ALONG_ROWS
    found = []
    for each, strip, depth in shapes if device.concurrent else _INTERPRETED:
        if problem.width > 8 and device.concurrent:
            each, strip = 1, 1
        # Along rows, neighbouring seats have neighbouring memory, so channels get what is left.
        seats = 1 if problem.channels_last else divide_up(problem.batch * problem.length, depth)
        most = max(each * _THREADS // power_of_two_above(seats), 1)
        lanes = min(power_of_two_above(problem.channels), most)
        found.append(CausalConfig(lanes, 1, each * _THREADS // lanes, strip, _RESIDENT, depth))
    return distinct(found)


def plan(problem: CausalProblem, config: CausalConfig, device: Device) -> Plan:
    first, workspaces = schedule.step(problem, config, device, _THREADS), {}
    steps = [compiler.in_order(first._replace(blocks_per_multiprocessor=1))]
    if problem.direction == "backward":
        team = int(first.arguments["team"])
        steps.append(compiler.as_merge(finish_step(problem.plain, team)))
        workspaces["partials"] = partials(problem.plain, team)
    return assemble("triton", problem, steps, workspaces)
