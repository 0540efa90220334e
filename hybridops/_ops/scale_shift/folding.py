"""Sees a dense tensor as samples, channels and positions, so that each factor's axes are whole."""

from typing import NamedTuple

from torch import Tensor

from hybridops._base.tensors import in_layout
from hybridops._ops.norm.problem import Factor


class Folding(NamedTuple):
    batch: int
    channels: int
    spatial: int
    channels_last: bool
    scale: Factor | None
    shift: Factor | None


def _varies(factor: Tensor | None, axis: int, rank: int) -> bool:
    """Under a compiler, only a branch makes a plain bool of a symbolic size's comparison."""
    if factor is not None and rank - axis <= factor.dim() and factor.shape[axis - rank] != 1:  # noqa: SIM103
        return True
    return False


def fold(
    x: Tensor, channels_last: bool, scale: Tensor | None, shift: Tensor | None
) -> Folding | None:
    """None, if the factors vary in more ways than the kernels have."""
    rank, fixed = x.dim(), (False, False)
    # In the order of memory: which factors vary along each run of axes, and its size.
    kinds: list[tuple[bool, bool]] = []
    sizes: list[int] = []
    for axis in [0, *range(2, rank), 1] if channels_last else range(rank):
        kind = _varies(scale, axis, rank), _varies(shift, axis, rank)
        if x.shape[axis] != 1 and kinds and kinds[-1] == kind:
            sizes[-1] *= x.shape[axis]
        elif x.shape[axis] != 1:
            kinds.append(kind)
            sizes.append(x.shape[axis])
    rows, spatial = bool(kinds) and kinds[-1] != fixed, 1
    # The positions come last, or just before the channels.
    if len(kinds) > rows and kinds[-1 - rows] == fixed:
        kinds.pop(-1 - rows)
        spatial = sizes.pop(-1 - rows)
    if len(kinds) > 2:
        return None
    kinds, sizes = [fixed, fixed, *kinds][-2:], [1, 1, *sizes][-2:]
    described = [
        None if each is None else Factor(each.dtype, kinds[0][i], kinds[1][i])
        for i, each in enumerate((scale, shift))
    ]
    return Folding(sizes[0], sizes[1], spatial, rows, described[0], described[1])


def in_order(factor: Tensor | None, rank: int, channels_last: bool) -> Tensor | None:
    """Dense, with its axes in the memory order of x."""
    if factor is None or (factor.is_contiguous() and not channels_last):
        return factor
    padded = factor[(None,) * (rank - factor.dim())]
    return in_layout(padded, channels_last).view(factor.shape)
