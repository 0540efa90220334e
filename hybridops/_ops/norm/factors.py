"""A norm's factors: a bias before it, and a scale and a shift after it."""

from typing import NamedTuple

from torch import Tensor

from hybridops._base.tensors import check_companion, contiguous, is_strided, readable
from hybridops._ops.norm.problem import Factor


class Factors(NamedTuple):
    input_bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None


NO_FACTORS = Factors()


def fits(factor: Tensor, x: Tensor) -> bool:
    """Whether it broadcasts over x, and is the same at all positions."""
    sizes = (1,) * (x.dim() - factor.dim()) + tuple(factor.shape)
    limits = (x.shape[0], x.shape[1]) + (1,) * (x.dim() - 2)
    return len(sizes) == x.dim() and all(n == 1 or n == m for n, m in zip(sizes, limits))  # noqa: B905


def _checked(name: str, factor: Tensor | None, x: Tensor) -> Tensor | None:
    if factor is None:
        return None
    check_companion(name, factor, x)
    ones = (1,) * (x.dim() - 2)
    if not fits(factor, x):
        raise RuntimeError(
            f"{name} has shape {tuple(factor.shape)}, but must be {(x.shape[1], *ones)} or "
            f"{(*x.shape[:2], *ones)} for x of shape {tuple(x.shape)}"
        )
    factor = factor if is_strided(factor) else factor.to_dense()
    if factor.dim() < x.dim() - 1 or factor.shape[1 - x.dim()] != x.shape[1]:
        factor = factor.expand(*factor.shape[: 1 - x.dim()], x.shape[1], *ones)
    return factor if factor.dtype == x.dtype else readable(factor)


def checked(x: Tensor, *given: Tensor | None) -> Factors:
    """Each with a value for each channel, in a dtype that the kernels read."""
    return Factors(*[_checked(n, each, x) for n, each in zip(Factors._fields, given, strict=True)])


def biased(x: Tensor, given: Factors) -> Tensor:
    return x if given.input_bias is None else (x + given.input_bias).to(x.dtype)


def is_per_sample(factor: Tensor | None, channels: int) -> bool:
    return factor is not None and factor.numel() != channels


def present(factors: Factors) -> list[Tensor]:
    return [each for each in factors if each is not None]


def for_kernels(given: Factors, groups: int, channels: int, direction: str) -> Factors:
    """A bias that is the same throughout a group matters only to a BatchNorm's statistics."""
    matters = groups < channels if groups else direction == "forward"
    return Factors(*map(contiguous, (given.input_bias if matters else None, *given[1:])))


def described(
    factors: Factors, channels: int
) -> tuple[Factor | None, Factor | None, Factor | None]:
    input_bias, scale, shift = (
        None if each is None else Factor(each.dtype, is_per_sample(each, channels))
        for each in factors
    )
    return input_bias, scale, shift
