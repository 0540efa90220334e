"""A norm's arithmetic by PyTorch's ops, for second derivatives and where no kernel runs."""

from torch import Tensor

from hybridops._base.tensors import widened


def spread(values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, shaped so that it broadcasts over x."""
    return values.reshape(-1, *[1] * (x.dim() - 2))


def normalized(x: Tensor, statistics: Tensor) -> Tensor:
    """For each channel, `statistics` has the mean and the reciprocal of the standard deviation."""
    return (widened(x) - spread(statistics[:, 0], x)) * spread(statistics[:, 1], x)


def affine(
    normal: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    y = normal if weight is None else normal * spread(weight, normal)
    y = y if bias is None else y + spread(bias, y)
    return y if residual is None else y + residual


def scaled_and_shifted(
    x: Tensor, scale: Tensor | float | None, *terms: Tensor | float | None
) -> Tensor:
    y = x if scale is None else x * scale
    for each in terms:
        y = y if each is None else y + each
    return y


def instance_statistics(
    x: Tensor, statistics: Tensor, input_bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Each channel's mean and unbiased variance within a sample, averaged over the samples."""
    mean, rstd = statistics.view(*x.shape[:2], 2).unbind(2)
    if input_bias is not None:
        mean = mean + input_bias.reshape(-1, x.shape[1])
    values = x.numel() // rstd.numel()
    return mean.mean(0), (rstd.pow(-2) - eps).clamp_(min=0).mean(0) * (values / (values - 1))


def through_statistics(gradient: Tensor, normal: Tensor, level: Tensor, tilt: Tensor) -> Tensor:
    """What is left of a gradient, as the statistics follow the input.

    `level` is the mean of the gradient, and `tilt` that of its product with `normal`.
    """
    return (gradient - level).addcmul_(normal, tilt, value=-1)
