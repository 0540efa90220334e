"""Times Liger-Kernel on the workloads for which it has an op. It needs `liger-kernel`.

Its GELU is the tanh form.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from liger_kernel import ops, transformers

from hybridops.tune import bench, workloads
from hybridops.tune.timing import Timer

_EPS = 1e-5


def _layer_norm(*tensors: Any) -> Any:
    return ops.LigerLayerNormFunction.apply(*tensors, _EPS)


@functools.cache
def _table(length: int, width: int) -> Any:
    return torch.randn(1, length, width, device="cuda").bfloat16()


@functools.cache
def _target(rows: int, classes: int) -> Any:
    return torch.randint(classes, (rows,), device="cuda")


def _rope(q: Any, k: Any) -> Any:
    table = _table(q.shape[1], q.shape[3])
    return ops.LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), table, table)


def _cross_entropy(x: Any) -> Any:
    return transformers.LigerCrossEntropyLoss(reduction="none")(x, _target(*x.shape))


def _linear_cross_entropy(x: Any, weight: Any) -> Any:
    return transformers.LigerFusedLinearCrossEntropyLoss()(weight, x, _target(len(x), len(weight)))


# Each takes the input, and then the workload's other tensors.
_OPS: dict[str, Callable[..., Any]] = {
    "ln-96": _layer_norm,
    "ln-1024": _layer_norm,
    "rms-4096": lambda *tensors: ops.LigerRMSNormFunction.apply(
        *tensors, _EPS, 0.0, "llama", False
    ),
    "rms-add-4096": lambda *tensors: ops.LigerFusedAddRMSNormFunction.apply(*tensors, _EPS),
    "glu-gelu": lambda x: ops.LigerGELUMulFunction.apply(*reversed(x.chunk(2, -1))),
    "rope": _rope,
    "ce": _cross_entropy,
    "ce-odd": _cross_entropy,
    "linear-ce": _linear_cross_entropy,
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
