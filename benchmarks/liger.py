"""Times Liger-Kernel on the workloads for which it has an op. It needs `liger-kernel`.

Its GELU is the tanh form.
"""

from collections.abc import Callable
from typing import Any

from liger_kernel import ops

from hybridops.tune import bench, workloads
from hybridops.tune.timing import Timer

_EPS = 1e-5


def _layer_norm(*tensors: Any) -> Any:
    return ops.LigerLayerNormFunction.apply(*tensors, _EPS)


# Each takes the input, and then the workload's other tensors.
_OPS: dict[str, Callable[..., Any]] = {
    "ln-96": _layer_norm,
    "ln-1024": _layer_norm,
    "rms-4096": lambda *tensors: ops.LigerRMSNormFunction.apply(
        *tensors, _EPS, 0.0, "llama", False
    ),
    "rms-add-4096": lambda *tensors: ops.LigerFusedAddRMSNormFunction.apply(*tensors, _EPS),
    "glu-gelu": lambda x: ops.LigerGELUMulFunction.apply(*reversed(x.chunk(2, -1))),
}


def main() -> None:
    timer = Timer()
    for workload in workloads.select(list(_OPS)):
        instance, op = workload.build("cuda"), _OPS[workload.name]

        def model(x: Any, op: Any = op, others: Any = instance.parameters) -> Any:
            return op(x, *others)

        calls = (bench.as_call(model, instance, backward) for backward in (False, True))
        times = " / ".join(f"{timer.device_microseconds(call):.1f}" for call in calls)
        print(f"{workload.name}: {times}", flush=True)


if __name__ == "__main__":
    main()
