"""The Problems of ops, made without calling them."""

import itertools
import math

import torch

from hybridops._bernoulli_problem import BernoulliProblem
from hybridops._depthwise_problem import DepthwiseProblem
from hybridops._layout_problem import LayoutProblem
from hybridops._merge_problem import MergeProblem
from hybridops._norm_problem import NormProblem
from hybridops._pool_problem import PoolProblem, Window
from hybridops._reparameterize_problem import ReparameterizeProblem
from hybridops._sync_norm_problem import SyncNormProblem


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


def other_problems():
    problems = []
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
        sizes = 9, 4096, 4096, 8192, 16
        problems.append(
            ReparameterizeProblem(direction, *sizes, *dtypes, (backward,) * 3, backward)
        )
    problems += [LayoutProblem(4, 64, 289, torch.bfloat16), MergeProblem(5, 70, torch.float32)]
    return problems + list(sync_norm_problems((5, 24, 90), torch.bfloat16, "channels_last"))
