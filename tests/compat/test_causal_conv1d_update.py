"""`causal_conv1d_update`."""

import pytest
import torch

from hybridops.compat.causal_conv1d import causal_conv1d_update
from parity import DEVICE, DTYPES, LAYOUTS, WARM, assert_accurate, sample, vector
from sequences import assert_equal, stock_convolution

pytestmark = pytest.mark.usefixtures("full_precision")


def parameters(channels=6, width=4, dtype=torch.float32):
    weight, bias = vector((channels, width), dtype) / 2, vector(channels, dtype)
    return {"weight": weight, "bias": bias, "activation": "silu"}


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_continues(y, x, before, given):
    """y is the convolution of x, which follows the positions `before`."""
    before = before[..., before.shape[-1] - given["weight"].shape[1] + 1 :]
    stock, exact = (
        stock_convolution(x.to(dtype), initial_states=before.to(dtype), **given)
        for dtype in (x.dtype, torch.float64)
    )
    assert_accurate(y, stock, exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kept", [3, 5])
def test_token_by_token(backend, dtype, kept):
    x, given, state = sample((2, 6, 7), dtype), parameters(dtype=dtype), sample((2, 6, kept), dtype)
    before = state.clone()
    y = [causal_conv1d_update(token, state, **given) for token in x.unbind(-1)]
    assert_continues(torch.stack(y, -1), x, before, given)
    assert_equal(state, x[..., -kept:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("width", "kept", "tokens"), [(4, 4, 2), (3, 2, 5), (1, 0, 2), (9, 8, 1)])
def test_several_tokens_take_one_launch(backend, launches, layout, width, kept, tokens):
    x, given = sample((3, 9, tokens), layout=layout)[:, 2:8], parameters(width=width)
    wider = sample((3, 8, kept + 1), layout=layout)
    state, expected = wider[:, 1:7, 1:], wider.clone()
    before = state.clone()
    assert_continues(causal_conv1d_update(x, state, **given), x, before, given)
    expected[:, 1:7, 1:] = torch.cat((before, x), -1)[..., tokens:]
    assert_equal(wider, expected)
    assert [len(each.plan.launches) for each in launches] == [1]


@pytest.mark.parametrize("kept", [3, 7])
def test_a_ring(backend, kept):
    x, given, counts = sample((2, 6, 13)), parameters(), integers(0, 40, dtype=torch.int64)
    state, y = torch.zeros(2, 6, kept, device=DEVICE), []
    for piece in x.split([1, 2, 9, 1], -1):
        y.append(causal_conv1d_update(piece, state, cache_seqlens=counts, **given))
        counts += piece.shape[-1]
    assert_continues(torch.cat(y, -1), x, torch.zeros_like(state), given)
    for own, whole, count in zip(state, x, counts.tolist(), strict=True):
        assert_equal(own.roll(-count, -1), whole[:, -kept:])


def test_indices_pick_rows_and_one_outside_picks_none(backend):
    x, given, state = sample((4, 6, 2)), parameters(), sample((5, 6, 3))
    before, expected = state.clone(), state.clone()
    y = causal_conv1d_update(x, state, conv_state_indices=integers(3, -1, 0, 5), **given)
    assert_continues(y[[0, 2]], x[[0, 2]], before[[3, 0]], given)
    assert not y[[1, 3]].any()
    expected[[3, 0]] = torch.cat((before[[3, 0]], x[[0, 2]]), -1)[..., 2:]
    assert_equal(state, expected)


def test_the_state_may_be_wider_than_x(backend):
    x, given = sample((2, 6, 1), torch.bfloat16), parameters()
    state = sample((2, 6, 3), torch.bfloat16).float()
    before = state.clone()
    assert_continues(causal_conv1d_update(x, state, **given), x, before, given)
    assert_equal(state, torch.cat((before[..., 1:], x), -1))


def test_autograd_learns_of_every_change(backend):
    x, given, state = sample((2, 6)), parameters(), sample((2, 6, 3))
    for _ in range(WARM + 1):
        product = (state * given["bias"].requires_grad_()[:, None]).sum()
        assert not causal_conv1d_update(x, state, **given).requires_grad
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_it_compiles_whole(backend):
    x, given, state = sample((2, 6, 1)), parameters(), sample((2, 6, 3))
    given["weight"].requires_grad_()
    before = state.clone()
    compiled = torch.compile(causal_conv1d_update, fullgraph=True, backend="aot_eager")
    assert_continues(compiled(x, state, **given), x, before, given)
    assert_equal(state, torch.cat((before[..., 1:], x), -1))


@pytest.mark.gpu
def test_a_cuda_graph_moves_the_state_at_each_replay(backend):
    x, given, state = sample((2, 6, 5)), parameters(), sample((2, 6, 3))
    before, token, graph, y = state.clone(), x[..., 0].clone(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        result = causal_conv1d_update(token, state, **given)
    for each in x.unbind(-1):
        token.copy_(each)
        graph.replay()
        y.append(result.clone())
    assert_continues(torch.stack(y, -1), x, before, given)


@pytest.mark.gpu
def test_tuning_leaves_the_state_alone(backend, monkeypatch):
    monkeypatch.setenv("HYBRIDOPS_AUTOTUNE", "wait")
    x, given, state = sample((2, 70, 1)), parameters(70), sample((2, 70, 6))
    expected = torch.cat((state[..., 1:], x), -1)
    causal_conv1d_update(x, state, **given)
    assert_equal(state, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"x": state[0, 0]}, "x must be"),
        (lambda state: {"conv_state": state[:1]}, r"conv_state must be \(2, 6, positions\)"),
        (lambda state: {"conv_state": state[..., :2]}, "needs at least 3"),
        (lambda state: {"conv_state": state[:1].expand(2, -1, -1)}, "share memory"),
        (lambda state: {"conv_state": state.int()}, "conv_state is torch.int32"),
        (lambda state: {"bias": state[0, 0]}, "bias must be"),
        (lambda state: {"weight": state[0].to("meta")}, "weight is on meta"),
        (lambda _: {"activation": "gelu"}, "activation is 'gelu'"),
        (lambda _: {"cache_seqlens": integers(1)}, "cache_seqlens must be"),
        (lambda _: {"conv_state_indices": integers(0, 1).float()}, "int32 or int64"),
    ],
)
def test_bad_arguments_leave_the_state_alone(backend, change, message):
    state = sample((2, 6, 3))
    before, given = state.clone(), parameters() | {"x": sample((2, 6)), "conv_state": state}
    with pytest.raises(RuntimeError, match=message):
        causal_conv1d_update(**given | change(state))
    assert_equal(state, before)
