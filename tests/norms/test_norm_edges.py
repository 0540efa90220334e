"""Values, shapes and layouts that break normalisations, for BatchNorm and GroupNorm alike."""

import pytest
import torch

import hybridops
from hybridops._dispatch import dispatcher
from norm_cases import (
    STOCK_ACTIVATIONS,
    arguments_for,
    check_case,
    check_norm,
    gradient_for,
    our_norm,
    stock_norm,
)
from parity import ACTIVATIONS, DEVICE, LAYOUTS, assert_values, lay_out, sample, tensor

both_norms = pytest.mark.parametrize("mode", ["train", 2], ids=["batch", "group"])
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def near_a_thousand(shape=(2, 2, 4, 4)):
    signs = torch.ones(shape, device=DEVICE)
    signs[..., 1::2] = -1
    return 1000 + 0.125 * signs, signs


@both_norms
@both_layouts
@pytest.mark.triton_too
def test_large_mean(backend, mode, layout):
    x, signs = near_a_thousand()
    y = our_norm(**arguments_for(lay_out(x, layout), mode, "none"))
    assert_values(y, (0.99968 * signs).tolist())


@both_norms
@both_layouts
@pytest.mark.parametrize("shape", [(2, 2, 4, 4), (3, 2, 40, 64)])
def test_outlier_comes_first(backend, mode, layout, shape):
    x, _ = near_a_thousand(shape)
    x[0, :, 0, 0] = -1e6
    check_norm(arguments_for(lay_out(x, layout), mode))


@both_norms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_odd_planes_keep_to_themselves(backend, mode, dtype):
    """Their vectors straddle planes, and the last one the end of the tensor."""
    x = sample((3, 2, 19, 15), dtype)
    check_norm(arguments_for(x, mode, residual=True, activation="relu"))
    x[:, 1] = torch.nan
    y = our_norm(**arguments_for(x.requires_grad_(), mode, residual=True, activation="relu"))
    for result in (y, *torch.autograd.grad(y, x, torch.ones_like(y))):
        assert result[:, 0].isfinite().all()
        assert result[:, 1].isnan().all()


@both_norms
def test_constant_input(backend, mode):
    y = our_norm(**arguments_for(torch.full((3, 2, 5, 7), 12345.678, device=DEVICE), mode, "none"))
    assert not y.any()


@both_norms
@both_layouts
@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish"])
@pytest.mark.triton_too
def test_nan_comes_out_and_stays_in_its_channel(backend, mode, layout, activation):
    x = sample((1, 2, 4, 4), layout=layout)
    x[0, 0, 1, 1] = torch.nan
    y = our_norm(**arguments_for(x, mode, activation=activation))
    assert y[:, 0].isnan().all()
    assert y[:, 1].isfinite().all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_pre_activations(backend, activation):
    x = tensor([[-100.0], [-2.7], [12.0], [100.0]], grad=True)
    state = {"running_mean": tensor([0.0]), "running_var": tensor([1.0]), "eps": 1e-12}
    results = check_norm({"x": x, "activation": activation} | state)
    assert all(each.isfinite().all() for each in results.values())
    if expected := {"gelu": -0.009361, "gelu_tanh": -0.008888}.get(activation):
        assert_values(results["y"][1], [expected], places=6)


@both_norms
@both_layouts
def test_gradient_and_residual_in_other_layouts(backend, mode, layout):
    arguments = arguments_for(
        sample((3, 8, 4, 6), layout=layout), mode, residual=True, activation="relu"
    )
    other = LAYOUTS[layout == "contiguous"]
    arguments["residual"] = lay_out(arguments["residual"], other)
    check_norm(arguments, lay_out(gradient_for(arguments), other))


VIEWS = {
    "misaligned": lambda: sample((1, 200), torch.float16)[0, 1:129].view(2, 4, 4, 4),
    "transposed": lambda: sample((3, 10, 8)).transpose(1, 2),
    "chunk": lambda: sample((3, 16, 4, 4)).chunk(2, 1)[1],
    "chunk of rows": lambda: sample((3, 16, 4, 4), layout="channels_last").chunk(2, 1)[1],
    "strided": lambda: sample((3, 4, 8, 8))[:, :, ::2, 1::3],
    "permuted": lambda: sample((4, 6, 3, 5)).permute(1, 0, 3, 2),
    "expanded": lambda: sample((1, 4, 16)).expand(3, 4, 16),
    "column-major": lambda: sample((8, 16)).t(),
}


@both_norms
@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, mode, view):
    arguments = arguments_for(VIEWS[view](), mode, activation="relu") | {"residual": VIEWS[view]()}
    y = check_norm(arguments)["y"]
    if view == "transposed":
        assert y.stride(1) == 1


@both_norms
@both_layouts
def test_dense_inputs_are_not_copied(backend, monkeypatch, mode, layout):
    x, seen = sample((2, 8, 4), layout=layout), []
    monkeypatch.setattr(dispatcher, "run", lambda *call: seen.append(call[2][0]))
    our_norm(**arguments_for(x, mode))
    assert [each.data_ptr() for each in seen] == [x.data_ptr()]


@both_norms
def test_residual_that_broadcasts(backend, mode):
    check_norm(
        arguments_for(sample((3, 4, 8)), mode, activation="silu") | {"residual": sample((4, 1))}
    )


@both_norms
def test_autocast_keeps_the_dtype(backend, mode):
    arguments = arguments_for(sample((3, 4, 8), torch.bfloat16), mode) | {
        "residual": sample((3, 4, 8))
    }
    with torch.autocast(DEVICE, torch.bfloat16):
        assert our_norm(**arguments).dtype == torch.bfloat16


@both_norms
@pytest.mark.parametrize("shape", [(4, 8, 16), (4, 6, 7)])
@pytest.mark.parametrize(
    ("activation", "residual", "extra"),
    [("silu", False, 0), (None, True, 0), ("relu", True, 1 / 32), ("gelu", True, 1)],
)
def test_what_backward_keeps(backend, mode, shape, activation, residual, extra):
    x = sample(shape).requires_grad_()
    arguments, saved = arguments_for(x, mode, "none", residual, activation), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        our_norm(**arguments)
    statistics = 8 * (shape[1] if mode == "train" else 2 * shape[0])
    assert sum(saved) == x.nbytes * (1 + extra) + statistics


@both_norms
@both_layouts
def test_a_batch_of_seventy_thousand(backend, mode, layout):
    if DEVICE == "cpu":
        pytest.skip("needs a GPU, and there is none")
    check_case((70_000, 4, 6), layout=layout, mode=mode, activation="relu")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_every_bfloat16_value_is_activated_to_its_last_place(activation):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.bfloat16)
    x = x[(x.abs() > 1e-30) & (x > (-60 if activation == "silu" else -4.5)) & x.isfinite()]
    x, mean = x[: len(x) // 8 * 8].view(1, 1, -1), tensor([0])
    with hybridops.use_backend("cuda"):
        y = hybridops.batch_norm(x, mean, mean + 1, eps=0, activation=activation)
    exact = STOCK_ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(y.double(), exact, atol=0, rtol=torch.finfo(x.dtype).eps)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@both_norms
@both_layouts
def test_more_than_two_to_the_31_elements(backend, mode, layout):
    """Every sample is the same, so two of them give the expected result."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    one, batch = sample((1, 16, 64, 64), torch.bfloat16, layout), 2**15 + 3
    small = arguments_for(
        torch.cat([one, one]), "untracked" if mode == "train" else mode, activation="relu"
    )
    small["residual"] = small["x"]
    gradient = gradient_for(small)[:1]
    expected = check_norm(small, torch.cat([gradient, gradient]))

    def repeated(tensor):
        return one.new_empty_strided((batch, *one.shape[1:]), one.stride()).copy_(tensor)

    x, residual = repeated(one).requires_grad_(), repeated(one)
    y = our_norm(**small | {"x": x, "residual": residual})
    del residual
    (grad_x,) = torch.autograd.grad(y, x, repeated(gradient))
    for name, result in (("y", y), ("gradient of x", grad_x)):
        for extreme in (result.amin(0), result.amax(0)):
            torch.testing.assert_close(extreme, expected[name][0], atol=1e-3, rtol=2**-7)


@both_norms
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"weight": x.new_ones(5)}, RuntimeError, "weight should contain 4"),
        (lambda x: {"bias": x.new_ones(4).double()}, RuntimeError, "bias is torch.float64"),
        (lambda x: {"bias": torch.ones(4, device="meta")}, RuntimeError, "bias is on meta"),
        (lambda x: {"residual": x.to("meta")}, RuntimeError, "residual is on meta"),
        (lambda x: {"residual": x[:, :3]}, RuntimeError, "residual has shape"),
        (lambda x: {"x": x.long()}, RuntimeError, "x must have a floating-point dtype"),
        (lambda x: {"x": [1.0]}, TypeError, "x must be a tensor"),
        (lambda x: {"activation": "swish"}, ValueError, "activation is 'swish'.*silu"),
    ],
)
def test_bad_arguments(backend, launches, mode, change, error, message):
    x = sample((2, 4, 4))
    with pytest.raises(error, match=message):
        our_norm(**arguments_for(x, mode) | change(x))
    assert not launches


@pytest.mark.parametrize("mode", ["train", "eval", 2])
@pytest.mark.parametrize(
    ("activation", "residual"), [(None, True), ("relu", True), ("silu", True), ("tanh", False)]
)
def test_second_derivative(backend, mode, activation, residual):
    x = sample((3, 4, 6), layout="channels_last")
    arguments = arguments_for(x, mode, residual=residual, activation=activation)
    direction = gradient_for(arguments)
    leaves = [
        arguments[name].requires_grad_()
        for name in ("x", "weight", "residual")
        if name in arguments
    ]

    def penalty_gradients(op):
        first = torch.autograd.grad(
            (op(**arguments) * direction).square().sum(), leaves, create_graph=True
        )
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    for ours, stock in zip(penalty_gradients(our_norm), penalty_gradients(stock_norm), strict=True):
        assert stock.any()
        assert (ours - stock).norm() <= 1e-4 * stock.norm()


@both_norms
def test_a_hook_that_changes_the_layout_of_saved_tensors(backend, mode):
    arguments = arguments_for(
        sample((3, 8, 4), layout="channels_last"), mode, residual=True, activation="relu"
    )

    def hooked(**arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            return our_norm(**arguments)

    check_norm(arguments, op=hooked)
