"""Measures the host's cost of an eager call, beside PyTorch's, on tensors too small to hide it."""

import random
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import hybridops
from hybridops._base import settings
from hybridops._base.workload import Instance, Model
from hybridops.tune import bench, workloads
from hybridops.tune.timing import wall_microseconds

_SHAPE = 8, 64, 14, 14
_CHAIN = 20
_WARM_UP = 5
_ROUNDS = 15
_CHANNELS, _LENGTHS = 320, 200


def _chains(ours: Model, stock: Model, *parameters: Tensor) -> Instance:
    def chain(layer: Model) -> Model:
        def model(x: Tensor) -> Tensor:
            for _ in range(_CHAIN):
                x = layer(x)
            return x

        return model

    return Instance(chain(ours), chain(stock), torch.randn(_SHAPE, device="cuda"), parameters, ())


def _cases() -> Iterator[tuple[str, Instance, int]]:
    """Each with the number of calls that it makes."""
    channels = _SHAPE[1]
    bn = hybridops.nn.BatchNorm2d(channels, activation="relu").cuda()
    gn = hybridops.nn.GroupNorm(32, channels, activation="silu").cuda()
    stock_bn, stock_gn = torch.nn.BatchNorm2d(channels).cuda(), torch.nn.GroupNorm(32, channels)
    affine, running = (bn.weight, bn.bias), (bn.running_mean, bn.running_var)
    for each in (gn, stock_bn, stock_gn):
        each.weight, each.bias = affine
    pairs: dict[str, tuple[Model, Model]] = {
        "batch_norm": (
            lambda x: hybridops.batch_norm(x, *running, *affine, True, activation="relu"),
            lambda x: F.relu(F.batch_norm(x, *running, *affine, True)),
        ),
        "group_norm": (
            lambda x: hybridops.group_norm(x, 32, *affine, activation="silu"),
            lambda x: F.silu(F.group_norm(x, 32, *affine)),
        ),
        "nn.BatchNorm2d": (bn, lambda x: F.relu(stock_bn(x))),
        "nn.GroupNorm": (gn, lambda x: F.silu(stock_gn(x))),
    }
    for name, pair in pairs.items():
        yield name, _chains(*pair, *affine), _CHAIN
    yield "vae-small", workloads.select(["vae-small"])[0].build("cuda"), 1


def _in_turns(*calls: Callable[[], object]) -> list[float]:
    for call in calls * _WARM_UP:
        call()
    rounds = [[wall_microseconds(call, 10, 1) for call in calls] for _ in range(_ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def _print_new_sizes() -> None:
    """The medians for a length that has come often, and for lengths that have never come."""
    weight = torch.randn(_CHANNELS, device="cuda", dtype=torch.bfloat16)
    lengths = random.Random(0).sample(range(300, 1000), 2 * _LENGTHS)
    norms: dict[str, tuple[Model, int]] = {
        "layer_norm": (lambda x: hybridops.layer_norm(x, (_CHANNELS,), weight, weight), 1),
        "group_norm": (lambda x: hybridops.group_norm(x, 32, weight, weight), 2),
    }

    def median(norm: Model, axis: int, lengths: list[int]) -> float:
        shapes = ((4, n, _CHANNELS) if axis == 1 else (4, _CHANNELS, n) for n in lengths)
        inputs = [weight.new_zeros(each) for each in shapes]
        return 1e6 * statistics.median(timeit.timeit(partial(norm, x), number=1) for x in inputs)

    for name, case in norms.items():
        median(*case, lengths[:_LENGTHS])
        known, new = median(*case, lengths[:1] * _LENGTHS), median(*case, lengths[_LENGTHS:])
        print(name, f"at a known size {known:.1f}, at a new one {new:.1f}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; wall microseconds of a call: ours, eager, ratio")
    for name, instance, count in _cases():
        for number, direction in enumerate(bench.PASSES):
            models = instance.ours, instance.stock
            ours, eager = _in_turns(*(bench.as_call(m, instance, number == 1) for m in models))
            print(name, direction, f"{ours / count:.1f} {eager / count:.1f} {ours / eager:.2f}")
    _print_new_sizes()


if __name__ == "__main__":
    with settings.waiting():
        main()
