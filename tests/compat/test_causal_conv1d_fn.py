"""`causal_conv1d_fn` and `causal_conv1d_varlen_states`."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_varlen_states
from parity import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    WARM,
    assert_ran,
    assert_values,
    compare,
    each_candidate,
    sample,
    tensor,
    vector,
)
from sequences import assert_equal, stock_convolution

pytestmark = pytest.mark.usefixtures("full_precision")


def arguments(shape, width, dtype=torch.float32, layout="channels_last", parameters=None):
    channels, parameters = shape[1], parameters or dtype
    weight, bias = vector((channels, width), parameters) / 2, vector(channels, parameters)
    return {"x": sample(shape, dtype, layout), "weight": weight, "bias": bias, "activation": "silu"}


def check(given, ours=causal_conv1d_fn, stock=stock_convolution):
    return compare(ours, stock, given, torch.randn_like(stock(**given)))


def families(launches):
    return {type(each.problem).__name__ for each in launches}


def test_the_last_tap_is_the_present(backend):
    x, weight = tensor([[[1, 2, 3], [1, 1, 1]]]), tensor([[100, 10, 1], [0, 1, 0]])
    y, final = causal_conv1d_fn(
        x, weight, initial_states=tensor([[[4, 5], [6, 7]]]), return_final_states=True
    )
    assert_values(y, [[[451, 512, 123], [7, 1, 1]]])
    assert_values(final, [[[2, 3], [1, 1]]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_sequences(backend, launches, dtype, layout):
    given = arguments((2, 24, 19), 4, dtype, layout, parameters=torch.float32)
    check(given)
    assert_ran(launches, backend)
    assert causal_conv1d_fn(**given).stride() == given["x"].stride()


@pytest.mark.parametrize("width", [1, 2, 3, 9, 70])
def test_widths(backend, launches, width):
    initial_states = sample((2, 6, width - 1)) if width > 1 else None
    check(arguments((2, 6, 11), width) | {"initial_states": initial_states})
    assert_ran(launches, backend)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slices_are_read_in_place(backend, launches, layout):
    """One that is not aligned must not be given the launch of one that is."""
    given = arguments((2, 16, 8), 4, torch.bfloat16)
    wider = sample((2, 40, 24), torch.bfloat16, layout)
    for start in (8, 3):
        x = wider[:, start : start + 16, start : start + 8]
        check(
            given | {"x": wider}, *(sliced(f, start) for f in (causal_conv1d_fn, stock_convolution))
        )
        expected = causal_conv1d_fn(**given | {"x": x})
        assert launches[-1].problem.strides == x.stride()
        for _ in range(WARM):
            assert_equal(causal_conv1d_fn(**given | {"x": x}), expected)


def sliced(function, start):
    return lambda x, **given: function(x[:, start : start + 16, start : start + 8], **given)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chained_pieces_are_the_whole(backend, layout):
    def chained(x, initial_states, **given):
        pieces = []
        for piece in x.split([5, 1, 2, 9], -1):
            y, initial_states = causal_conv1d_fn(
                piece, initial_states=initial_states, return_final_states=True, **given
            )
            pieces.append(y)
        return torch.cat([*pieces, initial_states], -1)

    def whole(x, **given):
        return torch.cat((stock_convolution(x, **given), x[..., -3:]), -1)

    given = arguments((2, 8, 17), 4, layout=layout) | {"initial_states": sample((2, 8, 3))}
    check(given, chained, whole)


def test_the_final_states_may_replace_the_initial_ones(backend):
    given, state = arguments((2, 8, 2), 4), sample((2, 8, 3), layout="channels_last")
    weight, before = given["weight"].requires_grad_(), state.clone()
    y, final = causal_conv1d_fn(
        **given, initial_states=state, return_final_states=True, final_states_out=state
    )
    assert final is state
    assert_equal(state, torch.cat((before[..., 2:], given["x"]), -1))
    expected = stock_convolution(**given, initial_states=before)
    torch.testing.assert_close(*(torch.autograd.grad(e.sum(), weight) for e in (y, expected)))


@pytest.mark.parametrize("length", [1, 3, 5])
def test_the_final_states_are_a_copy_with_zeros_before_it(length):
    given = arguments((1, 4, length), 4)
    _, final = causal_conv1d_fn(**given, return_final_states=True)
    expected = F.pad(given["x"], (3, 0))[..., -3:].clone()
    given["x"].zero_()
    assert_equal(final, expected)
    assert final.stride(1) == 1


def packed(lengths, padded=()):
    """The ids of sequences that lie end to end, and a stock function that takes them one by one."""
    ids = torch.cat([torch.full((n,), -1 if i in padded else i) for i, n in enumerate(lengths)])

    def stock(x, seq_idx, **given):
        pieces = enumerate(x.split(lengths, -1))
        return torch.cat([stock_convolution(p, **given) * (i not in padded) for i, p in pieces], -1)

    return ids.to(DEVICE), stock


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_packed_sequences(backend, launches, integers, layout):
    ids, stock = packed([3, 1, 2, 14, 4], padded=(2, 4))
    given = arguments((2, 8, 24), 4, layout=layout) | {"seq_idx": ids.to(integers).expand(2, -1)}
    check(given, stock=stock)
    assert "CausalProblem" in families(launches)


def test_a_tap_counts_wherever_its_index_is_the_outputs(backend):
    x, ids = tensor([[[1, 2, 3, 4]]]), tensor([[0, 1, 0, -1]], torch.int32)
    y = causal_conv1d_fn(x, tensor([[100, 10, 1]]), tensor([0.5]), ids)
    assert_values(y, [[[1.5, 2.5, 103.5, 0]]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("first", [1, 2, 40])
def test_the_states_belong_to_the_first_sequence(backend, launches, layout, first):
    def stock(x, initial_states, seq_idx, **given):
        start = stock_convolution(x[..., :first], initial_states=initial_states, **given)
        return torch.cat((start, stock_convolution(x[..., first:], **given)), -1)

    ids = (torch.arange(first + 7, device=DEVICE) >= first).int().expand(2, -1) + 3
    given = arguments((2, 8, first + 7), 4, layout=layout)
    check(given | {"seq_idx": ids, "initial_states": sample((2, 8, 3))}, stock=stock)
    assert_ran(launches, backend)


def test_what_padding_holds_reaches_nothing(backend):
    ids, _ = packed([5, 2, 5], padded=(1,))
    given, found = arguments((1, 4, 12), 4) | {"seq_idx": ids[None]}, []
    for value in (0, torch.nan):
        x, weight = given["x"].clone(), given["weight"].requires_grad_()
        x[..., 5:7] = value
        y = causal_conv1d_fn(**given | {"x": x.requires_grad_()})
        found.append(
            torch.cat([each.flatten() for each in (y, *torch.autograd.grad(y.sum(), (x, weight)))])
        )
    assert_equal(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("extra", ["seq_idx", "initial_states"])
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_every_candidate(monkeypatch, launches, name, extra, layout):
    given, stock = arguments((3, 520, 712), 4, torch.bfloat16, layout), stock_convolution
    if extra == "seq_idx":
        ids, stock = packed([130, 2, 31, 500, 49], padded=(2,))
        given[extra] = ids.expand(3, -1)
    else:
        given[extra] = sample((3, 520, 3), torch.bfloat16)
    with hybridops.use_backend(name):
        for _ in each_candidate(monkeypatch, launches, name):
            check(given, stock=stock)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(backend, seed):
    draw = random.Random(seed)
    shape, width = (
        (draw.randint(1, 3), draw.randint(1, 20), draw.randint(1, 30)),
        draw.randint(2, 6),
    )
    given = arguments(shape, width, layout=draw.choice(LAYOUTS))
    given |= {"initial_states": sample((*shape[:2], width - 1))}
    given |= draw.choice([{"bias": None}, {"activation": None}, {"activation": "swish"}])
    # Around zero, the sums of a few channels could all cancel, and leave only their rounding.
    compare(causal_conv1d_fn, stock_convolution, given, 1 + torch.randn_like(given["x"]))


def test_depthwise_conv1d_shares_the_kernels(backend, launches):
    def ours(x, weight, **given):
        return hybridops.depthwise_conv1d(x, weight[:, None], padding="causal", **given)

    check(arguments((2, 8, 9), 4), ours)
    assert "CausalProblem" in families(launches)


def test_second_gradients(backend):
    given = arguments((2, 4, 6), 3) | {"initial_states": sample((2, 4, 2)).requires_grad_()}
    x, weight, found = given["x"].requires_grad_(), given["weight"].requires_grad_(), []
    for function in (causal_conv1d_fn, stock_convolution):
        (first,) = torch.autograd.grad(function(**given).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), (weight, given["initial_states"])))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(backend, dynamic):
    def model(x, **given):
        return torch.cat(causal_conv1d_fn(x[:, 2:], return_final_states=True, **given), -1)

    def stock(x, **given):
        return torch.cat((stock_convolution(x[:, 2:], **given), x[:, 2:, -3:]), -1)

    given = arguments((2, 8, 9), 4) | {"x": sample((2, 10, 9), layout="channels_last")}
    given["initial_states"] = sample((2, 8, 3))
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    check(given, compiled, stock)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 4, 0)])
def test_empty_inputs(backend, shape):
    y, final = causal_conv1d_fn(**arguments(shape, 3), return_final_states=True)
    assert (y.shape, final.shape) == (shape, (*shape[:2], 2))


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": zeros(4, 5)}, RuntimeError, r"x must be \(batch, channels, length\)"),
        ({"weight": zeros(4, 1, 3)}, RuntimeError, r"weight must be \(4, width\)"),
        ({"weight": zeros(4, 0)}, RuntimeError, "at least one tap"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"bias": zeros(5)}, RuntimeError, r"bias must be \(4,\)"),
        ({"activation": "relu"}, NotImplementedError, "None, silu or swish"),
        ({"initial_states": zeros(2, 4, 3)}, RuntimeError, r"initial_states must be \(2, 4, 2\)"),
        ({"final_states_out": zeros(2, 4, 1)}, RuntimeError, "final_states_out must be"),
        ({"seq_idx": zeros(2, 5, dtype=torch.int32)}, RuntimeError, "cannot be combined"),
        ({"seq_idx": zeros(2, 5), "return_final_states": False}, RuntimeError, "int32 or int64"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    state = zeros(2, 4, 2)
    given = arguments((2, 4, 5), 3) | {"return_final_states": True, "final_states_out": state}
    with pytest.raises(error, match=message):
        causal_conv1d_fn(**given | change)
    assert not state.any()


@pytest.mark.parametrize("kept", [0, 1, 4])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_states_of_packed_sequences(backend, launches, dtype, kept):
    bounds, x = [0, 6, 6, 8, 13], sample((14, 50), dtype)[:, 3:44]
    found = causal_conv1d_varlen_states(x, tensor(bounds, torch.int64), kept)
    pieces = (F.pad(x[a:b].T, (kept, 0))[:, b - a :] for a, b in itertools.pairwise(bounds))
    assert_equal(found, torch.stack(list(pieces)))
    assert families(launches) == ({"LastTokensProblem"} if kept else set())


def test_bounds_outside_x_read_nothing(backend):
    found = causal_conv1d_varlen_states(tensor([[1], [2]]), tensor([-9, 1, 3], torch.int32), 2)
    assert_values(found, [[[0, 1]], [[2, 0]]])


@pytest.mark.parametrize(
    ("bounds", "kept", "message"),
    [([], 2, "cu_seqlens is empty"), ([[0, 1]], 2, "cu_seqlens must be"), ([0], -1, "negative")],
)
def test_bad_bounds(bounds, kept, message):
    with pytest.raises(RuntimeError, match=message):
        causal_conv1d_varlen_states(zeros(3, 2), tensor(bounds, torch.int32), kept)
