"""Problems of printed expressions that take every path of the two kernels."""

from unittest import mock

import torch
import torch.nn.functional as F

from compiling import compiled, step
from hybridops._dispatch import dispatcher
from hybridops._ops.pointwise.problem import PointwiseProblem
from parity import DEVICE

HALF, WIDE = torch.bfloat16, torch.float32


def _tensor(shape, dtype=HALF, order=None):
    made = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=DEVICE)
    return made.zero_().requires_grad_(dtype.is_floating_point)


def _norm(x, stream, weight, bias):
    return F.layer_norm(total := stream + x, x.shape[-1:], weight, bias).to(x.dtype), total


def _channel_norm(x, weight):
    return x * (x.square().mean(1, keepdim=True) + 1).rsqrt() * weight


def _turned(x, interleaved=False):
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim := interleaved - 2)
    return torch.stack((-b, a), dim).flatten(-2)


def _rotated(x, angles, weight, interleaved=False):
    y = x * (x.float().square().mean(-1, keepdim=True) + 1).rsqrt() * weight
    return (y * angles + _turned(y, interleaved) * (1 - angles)).to(x.dtype)


def _quantized(x):
    scaled = (x * (400 / x.abs().amax(1, keepdim=True))).clamp(-448, 448)
    return scaled.to(torch.float8_e4m3fn), scaled.to(torch.float8_e5m2).T.contiguous()


def programs(n):
    """Functions with their inputs. `n` scales the numbers of rows."""
    last = 0, 2, 3, 1
    return {
        "bias": (lambda x, b: F.gelu(x + b), _tensor((9 * n, 96)), _tensor((96,), WIDE)),
        "odd": (lambda x, b: (x * b).sin(), _tensor((7 * n + 1, 33)), _tensor((33,))),
        "planes": (lambda x, a: (x * a).tanh() / a, _tensor((2, 5, 40 * n)), _tensor((5, 1))),
        "gate": (
            lambda x, g: x * g.sigmoid(),
            _tensor((3, 24, n, 5), order=last),
            _tensor((3, 24, 1, 1)),
        ),
        "transposed": (lambda a, b: b + a.mT, _tensor((2, 24, 8 * n)), _tensor((2, 8 * n, 24))),
        "scalar": (lambda x: (x * x).sum() + x.amax(), _tensor((n, 520), WIDE)),
        "slices": (lambda x: x[:, 1:17] * x[:, 32::2], _tensor((3 * n, 64), torch.float16)),
        "integers": (
            lambda i, m, x: (torch.where(m, i // 3, i % 5), x.masked_fill(m, 2), x > 0.5),
            *(_tensor((n, 48), each) for each in (torch.int64, torch.bool, HALF)),
        ),
        "float8": (_quantized, _tensor((16 * n, 48)).detach()),
        "no floats": (
            lambda i, m: (i + 1 > 2) & m,
            _tensor((n, 48), torch.int64),
            _tensor((48,), torch.bool),
        ),
        "one row": (
            lambda x, w: F.linear(x, w).relu(),
            _tensor((1, 8 * n)),
            _tensor((256, 8 * n)).detach(),
        ),
        "norm": (
            _norm,
            _tensor((5 * n, 96)),
            _tensor((5 * n, 96), WIDE),
            *(_tensor((96,), WIDE) for _ in "wb"),
        ),
        "wide norm": (
            lambda x, w: F.rms_norm(x, (4104,), w, 0.1),
            _tensor((n, 4104)),
            _tensor((4104,)),
        ),
        "windows": (
            lambda x, b: (x * 0.3 + b).softmax(-1),
            _tensor((n, 3, 7, 49)),
            _tensor((3, 7, 49)),
        ),
        "odd rows": (
            lambda x, m: x.masked_fill(m, -9).softmax(-1),
            _tensor((3 * n, 250)),
            _tensor((3 * n, 250), torch.bool),
        ),
        "long rows": (lambda x: x.log_softmax(-1), _tensor((2 + n // 8 * 128, 9001), WIDE)),
        "channels": (_channel_norm, _tensor((2, 24, 8 * n)), _tensor((24, 1))),
        "many channels": (lambda x: x.softmax(0), _tensor((2100, 16))),
        "halves": (_rotated, _tensor((n, 3, 24)), _tensor((n, 1, 24), WIDE), _tensor((24,))),
        "neighbours": (
            lambda x, c, w: _rotated(x, c, w, True),
            *(_tensor((n, 3, 24)), _tensor((n, 1, 24), WIDE).detach(), _tensor((24,))),
        ),
        "odd pairs": (lambda x, c: _turned(x, True) * c, _tensor((n, 7))[:, 1:], _tensor((6,))),
        "pieces": (lambda a, b: torch.cat((a * 2, -b), 1), _tensor((n, 16)), _tensor((n, 24))),
    }


def problems_of(function, *inputs):
    """Those of both directions. Nothing runs."""
    found = []
    with mock.patch.object(dispatcher, "run", lambda problem, *_: found.append(problem)):
        step(compiled(function), inputs)
    return [each for each in dict.fromkeys(found) if isinstance(each, PointwiseProblem)]
