"""rope beside float64, and other libraries' rotary embeddings in a graph."""

import functools

import pytest
import torch
import torch.nn.functional as F

from compiling import work_of
from hybridops import rope
from parity import DEVICE, DTYPES, compare, each_candidate
from rotary import SPELLINGS, WHOLE_HEADS


def stock(q, k, cos, sin, interleaved=False, q_weight=None, k_weight=None, eps=None):
    def rotated(x, weight):
        y = x if weight is None else F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)
        own, rest = y[..., : cos.shape[-1]], y[..., cos.shape[-1] :]
        if interleaved:
            turned = torch.stack((-own[..., 1::2], own[..., ::2]), -1).flatten(-2)
        else:
            turned = torch.cat((-own.chunk(2, -1)[1], own.chunk(2, -1)[0]), -1)
        return torch.cat((own * cos + turned * sin, rest), -1).to(x.dtype)

    return rotated(q, q_weight), rotated(k, k_weight)


def check(given, **options):
    def joined(function, **tensors):
        return torch.cat(function(**tensors, **options), 1)

    q, k = given["q"], given["k"]
    functions = (functools.partial(joined, each) for each in (rope, stock))
    return compare(*functions, given, torch.randn_like(torch.cat((q, k), 1)))


def heads(dtype, length=5, width=16, table=(1, 1, 5, 16), table_dtype=None, weights=False):
    """q and k are transposed slices of one projection. The halves of the tables differ."""
    projection = torch.randn(2, length, 6, width, device=DEVICE).to(dtype).transpose(1, 2)
    cos, sin = torch.randn(2, *table, device=DEVICE).to(table_dtype or dtype)
    given = {"q": projection[:, :4], "k": projection[:, 4:5], "cos": cos, "sin": sin}
    gains = torch.rand(2, width, device=DEVICE).to(dtype) + 0.5
    return given | (dict(zip(("q_weight", "k_weight"), gains, strict=True)) if weights else {})


@pytest.mark.options(
    dtype=DTYPES,
    table=[(1, 1, 5, 16), (2, 1, 5, 16), (5, 8), (6,)],
    table_dtype=[None, torch.float32],
    weights=[False, True],
    interleaved=[False, True],
)
def test_options(backend, launches, case):
    given = heads(**{name: each for name, each in case.items() if name != "interleaved"})
    check(given, interleaved=case["interleaved"], eps=1e-5)
    assert launches


@pytest.mark.gpu
@pytest.mark.triton_too
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("weights", [False, True])
def test_every_candidate(backend, launches, monkeypatch, interleaved, weights):
    given = heads(torch.bfloat16, 601, 80, (601, 80), torch.float32, weights)
    for _ in each_candidate(monkeypatch, launches, backend, ()):
        check(given, interleaved=interleaved, eps=1e-6)


def test_a_view_is_read_where_it_lies(backend, launches):
    given = heads(torch.bfloat16, table_dtype=torch.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        q, _ = rope(**given)
    assert len(launches) == 2
    assert q.transpose(1, 2).is_contiguous()
    assert DEVICE == "cpu" or "aten::copy_" not in {each.name for each in profile.events()}


def test_a_quarter_of_a_circle(backend):
    x, cos, sin = (torch.tensor(e, device=DEVICE) for e in ([1.0, 2, 3, 4], [0.0] * 4, [1.0] * 4))
    assert rope(x, x, cos, sin)[0].tolist() == [-3, -4, 1, 2]
    assert rope(x, x, cos, sin, interleaved=True)[1].tolist() == [-2, 1, -4, 3]
    assert rope(x, x, cos[:2], sin[:2])[0].tolist() == [-2, 1, 3, 4]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cos": torch.zeros(3, 3), "sin": torch.zeros(3, 3)}, "even"),
        ({"sin": torch.zeros(3, 4)}, "the same even"),
        ({"cos": torch.zeros(3, 10), "sin": torch.zeros(3, 10)}, "broadcast against q"),
        ({"k": torch.zeros(2, 4, 8)}, "broadcast against k"),
        ({"k": torch.zeros(2, 3, 8).long()}, "floating-point"),
        ({"q_weight": torch.ones(4)}, "a head has 8"),
        ({"k": torch.zeros(3, 9), "k_weight": torch.ones(9)}, "even number"),
        ({"eps": "small"}, "must be a number"),
    ],
)
def test_bad_arguments(options, words):
    x, table = torch.zeros(2, 3, 8), torch.zeros(3, 8)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        rope(**{"q": x, "k": x, "cos": table, "sin": table} | options)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_graph_takes_each_spelling(kernels, name):
    rotate, tables = SPELLINGS[name](), torch.randn(2, 6, 16, device=DEVICE).unbind()
    q, weight = (torch.randn(e, device=DEVICE, requires_grad=True) for e in ((2, 6, 48), (16,)))

    def normed(q, weight, *tables):
        y = q.unflatten(-1, (3, 16))
        return rotate(y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight, *tables)

    kernels_each_way = [each.split().count("fused") for each in work_of(normed, q, weight, *tables)]
    assert name not in WHOLE_HEADS or kernels_each_way == [1, 1]
