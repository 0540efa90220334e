"""The Problems of ops, made without calling them."""

import itertools
import math
from unittest import mock

import torch

from contract import OPS
from hybridops._dispatch import dispatcher
from hybridops._ops.bernoulli.problem import BernoulliProblem
from hybridops._ops.causal.problem import CausalProblem
from hybridops._ops.decode.problem import DecodeProblem
from hybridops._ops.depthwise.problem import DepthwiseProblem
from hybridops._ops.depthwise2d.problem import Depthwise2dProblem
from hybridops._ops.depthwise2d.problem import Window as Taps
from hybridops._ops.dropout.problem import DropoutProblem
from hybridops._ops.entropy.problem import EntropyProblem
from hybridops._ops.last_tokens.problem import LastTokensProblem
from hybridops._ops.layer_norm.problem import LayerNormProblem
from hybridops._ops.layout.problem import LayoutProblem
from hybridops._ops.merge.problem import MergeProblem
from hybridops._ops.norm.problem import Factor, NormProblem
from hybridops._ops.pointwise.expression import Expression, Instruction, Result
from hybridops._ops.pointwise.problem import arrange
from hybridops._ops.pool.problem import PoolProblem, Window
from hybridops._ops.reparameterize.problem import ReparameterizeProblem
from hybridops._ops.resample.problem import ResampleProblem, Rule
from hybridops._ops.scale_shift.problem import ScaleShiftProblem
from hybridops._ops.sync_norm.problem import SyncNormProblem
from hybridops._ops.unfold.problem import UnfoldProblem
from hybridops._ops.upsample.problem import UpsampleProblem
from hybridops._ops.weights.problem import WeightsProblem
from hybridops._runtime import backends
from hybridops.tune import bench
from parity import GPUS


def norm_problems(shape, dtype=torch.float32, layout=None, mode="train", **options):
    activation, residual = options.get("activation"), options.get("residual", False)
    groups = mode if isinstance(mode, int) else 0
    masked = residual and activation in ("relu", "relu6", "leaky_relu")
    sizes = shape[0], shape[1], math.prod(shape[2:]), groups, layout == "channels_last"
    shared = *sizes, mode == "eval", dtype, torch.float32, torch.float32
    running = None if groups else torch.float32
    slope = "mask" if masked else "input"
    yield NormProblem("forward", *shared, running, activation, residual, slope)
    slope = "input_and_residual" if residual and activation and not masked else slope
    yield NormProblem("backward", *shared, None, activation, residual, slope)


def modulated_problems(shape, dtype, *others, **options):
    factors = dict.fromkeys(["input_bias", "scale", "shift"], Factor(dtype, per_sample=True))
    return [each._replace(**factors) for each in norm_problems(shape, dtype, *others, **options)]


def elementwise_problems():
    half, wide = torch.bfloat16, torch.float32
    factors = Factor(wide, per_sample=True), Factor(wide, per_sample=False)
    for channels_last, spatial in ((True, 1608), (False, 1608), (False, 1611)):
        sizes = 3, 40, spatial, channels_last
        forward = ScaleShiftProblem(
            "forward", *sizes, half, wide, *factors, wide, True, "relu", "mask"
        )
        forward = forward._replace(scales_residual=spatial % 2 == 0)
        yield from (forward, forward.backward())
        yield from [forward.backward()._replace(crossed=True)] * channels_last
    for direction, inner in itertools.product(("forward", "backward"), (1, 24)):
        yield UpsampleProblem(direction, 6, 5, 16, inner, (2, 3, 2), half)


def layer_norm_problems():
    """Whole and long rows, dense and strided, with every operand."""
    half, wide = torch.bfloat16, torch.float32
    cases = (
        ("layer", 96, 1),
        ("rms", 20_000, 1),
        ("unit", 40, 8),
        ("layer", 1100, 8),
        ("rms", 768, 1),
    )
    for kind, length, inner in cases:
        sizes, dtypes = (2, 3 * inner, length, inner), (half, half, wide, *[half] * 5)
        forward = LayerNormProblem("forward", kind, *sizes, *dtypes, "silu", weighted=kind == "rms")
        yield from (forward, forward.backward())
    crossed = forward._replace(
        rows=24, length=40, inner=8, residual=None, crossed=True, weighted=False
    )
    yield from (crossed, crossed.backward())


def depthwise2d_problems():
    """With a stride, and with a window that no registers hold; with a norm; in both layouts."""
    half, wide = torch.bfloat16, torch.float32
    windows = Taps(3, 2, 1, 1, 1), Taps(5, 1, 1, 1, 3), Taps(17, 1, 1, 8, 8)
    for window, channels_last in zip(windows, (True, False, True), strict=True):
        sizes = 3, 40, 19, 12, channels_last, window, window
        forward = Depthwise2dProblem("forward", *sizes, half, wide, wide, wide)
        yield forward._replace(activation="silu", norm=wide)
        yield forward._replace(direction="backward")


def sequence_problems():
    """Slices in both layouts, packed or continued; a state that shifts, and a ring."""
    half, wide = torch.bfloat16, torch.float32
    for channels_last, packed in itertools.product((True, False), repeat=2):
        memory = channels_last, 12_800, 64 if channels_last else 208, 8
        options = half, wide, wide, "silu", packed, not packed
        forward = CausalProblem("forward", 3, 40, 200, *memory, 4, *options)
        yield from (forward, forward._replace(direction="backward"))
    for ring in (False, True):
        memory = (200, 1, 64), (240, 5, 1), ring
        options = half, wide, half, half, "silu", ring, ring
        yield DecodeProblem("forward", 4, 40, 3, 4, 5, *memory, 4, *options)
    yield LastTokensProblem("forward", 9, 4, 30, 40, 64, 1, half)


def pointwise_problems():
    """A product with a row: summed over the rows, and less its own row's sum."""
    x, row = (Instruction("input", torch.bfloat16, detail=each) for each in "01")
    product = x, row, Instruction("mul", torch.float32, (0, 1))
    centred = Instruction("sum", torch.float32, (2,)), Instruction("minus", torch.float32, (2, 3))
    shape, whole, shared, aligned = (300, 96), (96, 1), (0, 1), [True] * 3
    summed = Expression(product, (Result(2, torch.float32, "sum"),))
    yield arrange(summed, shape, [whole, shared, shared], (), (0,), aligned)
    by_rows = Expression((*product, *centred), (Result(4, torch.bfloat16),))
    yield arrange(by_rows, shape, [whole, shared, whole], (1,), (), aligned)


def resample_problems():
    """Each rule in both directions, from a slice of the channels, and into either layout."""
    window = (3, 2, 1, 1), (5, 3, 2, 1)
    rules = (
        Rule("window", False, True, window),
        Rule("window", True, False, (window[0], (2, 3, 1, 2))),
        Rule("adaptive"),
        Rule("adaptive", True),
        Rule("nearest", factors=(None, None)),
        Rule("linear", factors=(None, None)),
        Rule("linear", variant=True, factors=(None, None)),
        *(Rule("pad", False, each, ((1, 1, 9, 1), (1, 1, 0, 1))) for each in (False, True)),
    )
    for number, rule in enumerate(rules):
        outputs = (7, 7) if number < 4 else (29, 23 if rule.window else 11)
        planes, is_last = ((13, 20), outputs), number % 2 == 0
        for direction, (height, width) in zip(("forward", "backward"), planes, strict=True):
            strides = height * width * 32, 1, width * 32, 32
            dtypes, winners = (torch.bfloat16, torch.float32), is_last if rule.is_max else None
            sizes = 3, 24 if is_last else 21, *planes
            yield ResampleProblem(direction, rule, *sizes, strides, True, *dtypes, is_last, winners)


def weights_problems():
    half, wide = torch.bfloat16, torch.float32
    yield WeightsProblem("forward", (40, 3, 17), (32, 8, 24), 9, wide, half)
    yield WeightsProblem("backward", (40, 3), (32, 12), 11, half, wide)
    yield WeightsProblem("forward", (5,), (6,), 27, half, half)


def unfold_problems():
    windows = (1, 1, 0, 1), (3, 2, 1, 1), (5, 3, 4, 2)
    yield UnfoldProblem(
        "forward", (2, 3, 9, 31), (837, 1, 93, 3), windows[1:], 48, True, torch.bfloat16
    )
    yield UnfoldProblem(
        "forward", (1, 8, 2, 5, 6), (0, 60, 30, 6, 1), windows, 120, False, torch.float32
    )


def sliced_problems():
    """Norms whose x and gradient are slices of the channels."""
    for mode in ("train", "eval", 4):
        forward, backward = norm_problems(
            (3, 24, 30, 30), torch.bfloat16, "channels_last", mode, activation="relu"
        )
        yield from (forward._replace(x_gap=8), backward._replace(x_gap=16, grad_y_gap=40))


def pool_problems(shape, dtype=torch.float32, layout=None, window=(2, 2, 0), mode="train", **more):
    square = Window(*(each for each in window for _ in range(2)))
    shared = *shape, layout == "channels_last", dtype, square, mode == "eval"
    groups, activation = more.get("groups", 0), more.get("activation")
    forward = PoolProblem("forward", *shared, torch.float32, activation, activates=not groups)
    yield from (forward, PoolProblem("backward", *shared))
    if groups:
        for each in norm_problems((*shape[:2], *forward.pooled), dtype, layout, groups):
            yield each._replace(prologue=activation or "none")


def sync_norm_problems(shape, dtype=torch.float32, layout=None, **options):
    for whole in norm_problems(shape, dtype, layout, **options):
        fields = {name: getattr(whole, name) for name in SyncNormProblem._fields[2:]}
        yield from (SyncNormProblem(whole.direction, s, **fields) for s in ("reduce", "apply"))


def sampled_problems():
    """Those that the registry's samples meet. Nothing runs."""
    found = []
    with (
        mock.patch.object(dispatcher, "run", lambda problem, *_: found.append(problem)),
        mock.patch.object(dispatcher, "kernel_setting", return_value="triton"),
    ):
        for instance in (each.build("cpu") for each in OPS):
            bench.as_call(instance.ours, instance, backward=True)()
    return list(dict.fromkeys(found))


def kernel_problems():
    """Some of each family: its samples', and those that take paths which no sample does."""
    problems = sampled_problems()
    for direction, rows, width in itertools.product(
        ("forward", "backward"), (False, True), (4, 70)
    ):
        sizes, dtypes = (3, 21 + 3 * rows, 999, rows, width, 2, 3, 3), [torch.bfloat16] * 4
        problems.append(DepthwiseProblem(direction, *sizes, *dtypes, "silu"))
    for direction in ("forward", "backward"):
        backward, dtypes = direction == "backward", (torch.bfloat16, torch.bfloat16, torch.float32)
        problems.append(
            BernoulliProblem(direction, 2, 99_999, *dtypes[1:], (True, True), (backward,) * 2)
        )
        for each in (direction, "both")[: 1 + (direction == "backward")]:
            problems.append(EntropyProblem(each, 7, 9999, torch.bfloat16, True, True, True))
        sizes = 9, 4096, 4096, 8192, 16
        problems.append(
            ReparameterizeProblem(direction, *sizes, *dtypes, (backward,) * 3, backward)
        )
    problems += [*elementwise_problems(), *layer_norm_problems(), *depthwise2d_problems()]
    problems += [*sequence_problems(), *pointwise_problems()]
    problems += [*resample_problems(), *weights_problems(), *unfold_problems(), *sliced_problems()]
    crossing = modulated_problems((3, 48, 24, 24), torch.bfloat16, "channels_last", 4)[1]
    problems.append(crossing._replace(crossed=True))
    problems += [
        DropoutProblem(3001, run, 1024, packed) for run in (4, 8) for packed in (True, False)
    ]
    problems += [LayoutProblem(4, 64, 289, torch.bfloat16), MergeProblem(5, 70, torch.float32)]
    return problems + list(sync_norm_problems((5, 24, 90), torch.bfloat16, "channels_last"))


def offered(problem, device=GPUS[1]):
    return [c for name in ("cuda", "triton") for c in backends.candidates(problem, name, device)]


PROBLEM, _ = norm_problems((4, 16, 24, 24), activation="relu")
