"""Parity of the two pooling ops with float64, and their edge cases."""

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops._base.activations import activate, is_monotonic
from norm_cases import arguments_for, stock_norm, widened
from parity import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_ran,
    assert_values,
    clear_of_kinks,
    compare,
    each_candidate,
    force_candidate,
    lay_out,
    only_with_full,
    sample,
    tensor,
    vector,
)

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def ours(**arguments):
    grouped = "num_groups" in arguments
    op = hybridops.batch_norm_pool_group_norm if grouped else hybridops.batch_norm_max_pool2d
    return op(**arguments)


def composition(taps=None):
    """With `taps`, every precision pools the same places: a rounding must not move a gradient."""

    def stock(
        kernel_size=2,
        stride=None,
        padding=0,
        num_groups=0,
        gn_weight=None,
        gn_bias=None,
        **arguments,
    ):
        y = stock_norm(**arguments)
        if taps is None:
            y = F.max_pool2d(y, kernel_size, stride, padding)
        else:
            y = y.flatten(2).gather(2, taps.flatten(2)).view_as(taps)
        return (
            stock_norm(y, num_groups=num_groups, weight=gn_weight, bias=gn_bias)
            if num_groups
            else y
        )

    return stock


def pool_arguments(x, window=(2, None, 0), groups=0, **options):
    arguments = arguments_for(x, **options) | dict(
        zip(("kernel_size", "stride", "padding"), window, strict=True)
    )
    if groups:
        dtype = x.dtype if options.get("parameters") == "same" else torch.float32
        arguments |= {"num_groups": groups}
        if options.get("parameters") != "none":
            arguments |= {
                "gn_weight": vector(x.shape[1], dtype),
                "gn_bias": vector(x.shape[1], dtype),
            }
    return arguments


def settle(arguments):
    """Moves inputs until no winner is close to a rival or a kink, and returns their places."""
    window = [arguments[name] for name in ("kernel_size", "stride", "padding")]
    names = [
        name
        for name in arguments
        if name in ("x", "weight", "bias", "training") or "running" in name
    ]
    x, activation = arguments["x"], arguments["activation"]
    for _ in range(100):
        before = stock_norm(**widened({name: arguments[name] for name in names}))
        after = activate(before, activation).contiguous()
        taps = F.max_pool2d(after, *window, return_indices=True)[1]
        doubtful = clear_of_kinks(torch.ones_like(before), before, activation, margin=1e-4) == 0
        if not is_monotonic(activation):
            # Two values on either side of the dip may come out nearly equal.
            for sign in (1, -1):
                rival = F.max_pool2d(
                    after * (1 + sign * 1e-4 * before.tanh()), *window, return_indices=True
                )[1]
                doubtful |= (
                    torch.zeros_like(after)
                    .flatten(2)
                    .scatter_add(2, taps.flatten(2), (rival != taps).flatten(2).double())
                    .view_as(x)
                    > 0
                )
        if not doubtful.any():
            return taps
        x[doubtful] = torch.randn_like(x)[doubtful]
    raise AssertionError("the data never settled")


def check_pool(shape, dtype=torch.float32, layout="contiguous", x=None, **options):
    x = sample(shape, dtype, layout) if x is None else x
    arguments = pool_arguments(x, **options)
    if "weight" in arguments:
        # PyTorch's own rounding must not decide where a narrow gradient is gated.
        arguments["weight"] = arguments["weight"].sign() * (arguments["weight"].abs() / 4 + 0.5)
    taps = settle(arguments)
    gradient = lay_out(torch.randn(taps.shape, device=DEVICE).to(x.dtype), layout)
    results = compare(ours, composition(taps), arguments, gradient)
    assert lay_out(results["y"], layout).data_ptr() == results["y"].data_ptr()
    return results


@pytest.mark.options(
    activation=ACTIVATIONS,
    dtype=DTYPES,
    layout=LAYOUTS,
    mode=["train", "eval"],
    groups=[0, 2],
    parameters=["float32", "same", "none"],
)
def test_options(backend, launches, case):
    check_pool((3, 8, 6, 10), **case)
    assert_ran(launches, backend)


@pytest.mark.options(
    window=[
        (2, None, 0),
        (3, 2, 1),
        (3, 1, 1),
        (2, 3, 1),
        ((1, 4), (2, 1), (0, 2)),
        (5, 3, 2),
        (2, 2, 1),
    ],
    shape=[(2, 8, 8, 12), (3, 6, 7, 9)],
    layout=LAYOUTS,
    groups=[0, 2],
    activation=["leaky_relu", "silu"],
)
def test_windows(backend, launches, case):
    check_pool(**case)
    assert_ran(launches, backend)


def test_a_window_of_more_than_256_taps(backend):
    check_pool((2, 1, 17, 34), window=(17, None, 0), activation="tanh", mode="eval")


def test_a_stride_far_longer_than_the_input(backend):
    check_pool((2, 2, 5, 6), window=(3, 2**15, 1))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("groups", [0, 2])
def test_without_gradients(backend, activation, mode, groups):
    arguments = pool_arguments(
        sample((3, 8, 6, 6)), (3, 2, 1), groups, mode=mode, activation=activation
    )
    expected = composition()(**widened(arguments))
    torch.testing.assert_close(ours(**arguments), expected.float())


LARGE_CASES = [
    ((70, 48, 34, 34), {"groups": 3, "activation": "tanh"}),
    ((33, 128, 34, 35), {"groups": 8, "activation": "tanh", "layout": "channels_last"}),
    (
        (9, 72, 112, 112),
        {
            "window": (3, 2, 1),
            "activation": "relu",
            "layout": "channels_last",
            "dtype": torch.bfloat16,
        },
    ),
    ((2, 16, 301, 300), {"window": (3, 2, 1), "groups": 2, "mode": "eval", "dtype": torch.float16}),
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize(("shape", "options"), only_with_full(LARGE_CASES, 1, 3), ids=str)
@pytest.mark.long
def test_every_candidate(monkeypatch, launches, name, shape, options):
    for _ in each_candidate(monkeypatch, launches, name):
        check_pool(shape, **options)


@pytest.mark.gpu
@pytest.mark.options(
    window=[(2, None, 0), (3, 2, 1), (2, 3, 1)], width=[10, 11], mode=["train", "eval"]
)
@pytest.mark.long
def test_stacks_of_samples_of_which_the_last_is_incomplete(monkeypatch, launches, case):
    shape, options = (17, 6, 13, case["width"]), {"window": case["window"], "mode": case["mode"]}
    for rank in range(2):
        force_candidate(monkeypatch, "cuda", rank)
        with hybridops.use_backend("cuda"):
            check_pool(shape, torch.float16, groups=2, activation="tanh", **options)
    assert any(getattr(each.candidate.config, "stack", 1) > 1 for each in launches)


@pytest.mark.gpu
def test_a_nan_stays_in_its_sample_of_a_stack(kernels, launches):
    x = torch.randn(8, 2, 5, 7, device=DEVICE)
    x[5, 1, 2, 3] = torch.nan
    torch.testing.assert_close(in_eval(x), F.max_pool2d(x, 2), equal_nan=True, atol=0, rtol=1e-4)
    assert launches[0].candidate.config.stack > 1


@both_layouts
def test_parts_of_a_small_device(backend, layout):
    check_pool((3, 2, 61, 63), layout=layout, window=(3, 2, 1), groups=1, activation="tanh")


def in_eval(x, weight=None, activation=None):
    mean = torch.zeros(x.shape[1], device=DEVICE)
    return hybridops.batch_norm_max_pool2d(x, mean, mean + 1, weight, activation=activation)


@both_layouts
def test_the_sign_of_the_weight(backend, layout):
    weight = tensor([1, -1, 0], grad=True)
    y = in_eval(lay_out(tensor([[[[1, 2], [3, 4]]] * 3]), layout), weight, "tanh")
    y.sum().backward()
    assert_values(y, [0.99933, -0.76159, 0])
    assert_values(weight.grad, [0.00536, 0.41998, 1.0])


@both_layouts
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.triton_too
def test_nan_wins_its_window(backend, layout, activation):
    x = lay_out(tensor([[[[1, torch.nan], [5, 6]], [[1, 2], [5, 60]]]]), layout)
    assert_values(in_eval(x, activation=activation), [torch.nan, 60], places=3)


@both_layouts
@pytest.mark.parametrize("value", [3.0, -torch.inf])
def test_the_first_of_equals_gets_the_gradient(backend, layout, value):
    x = lay_out(torch.full((1, 2, 2, 2), value, device=DEVICE), layout).requires_grad_()
    in_eval(x).sum().backward()
    assert_values(x.grad, [1, 0, 0, 0] * 2, places=4)


@both_layouts
def test_ties_in_padded_windows(backend, layout):
    x = lay_out(torch.randint(2, (2, 4, 7, 8), device=DEVICE).float(), layout).requires_grad_()
    mean, var = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
    y = hybridops.batch_norm_max_pool2d(x, mean, var, eps=0, kernel_size=3, stride=2, padding=1)
    gradients = (torch.autograd.grad(each.sum(), x) for each in (y, F.max_pool2d(x, 3, 2, 1)))
    torch.testing.assert_close(*gradients)


@both_layouts
@pytest.mark.parametrize("outlier", [False, True])
def test_large_mean(backend, layout, outlier):
    x = 1000 + torch.randint(-8, 9, (2, 2, 9, 8), device=DEVICE) / 64
    x[0, :, 0, 0] -= 1e6 * outlier
    check_pool(None, x=lay_out(x, layout), layout=layout, window=(2, 2, 1))


@pytest.mark.parametrize("groups", [0, 2])
def test_a_misaligned_input_of_16_bits(backend, groups):
    check_pool(None, x=sample((1, 200), torch.float16)[0, 1:129].view(2, 4, 4, 4), groups=groups)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@both_layouts
def test_more_than_two_to_the_31_elements(backend, layout):
    """Every sample is the same, so two of them give the expected result."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    one, results = sample((1, 8, 64, 64), torch.bfloat16, layout), []
    arguments = pool_arguments(one, groups=2, mode="untracked", activation="tanh")
    gradient = sample((1, 8, 32, 32), torch.bfloat16, layout)
    for batch in (2, 70_000):
        x = one.new_empty_strided((batch, *one.shape[1:]), one.stride()).copy_(one).requires_grad_()
        y = ours(**arguments | {"x": x})
        (grad_x,) = torch.autograd.grad(y, x, gradient.expand_as(y))
        results.append(
            [
                extreme(each.detach(), 0)
                for each in (y, grad_x)
                for extreme in (torch.amin, torch.amax)
            ]
        )
        del x, y, grad_x
    torch.testing.assert_close(*results, atol=1e-3, rtol=2**-7)


def test_nothing_of_the_inputs_size_is_written(backend, launches):
    x = sample((2, 8, 8, 8)).requires_grad_()
    ours(**pool_arguments(x, groups=2, activation="silu"))
    for each in launches:
        outputs = [o for o in each.problem.operands().values() if o and o.role == "output"]
        assert max(o.elements for o in (*outputs, *each.plan.workspaces.values())) == x.numel() // 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel_size": 7}, RuntimeError, "kernel_size .* does not fit"),
        ({"kernel_size": 2.5}, TypeError, "kernel_size"),
        ({"stride": 0}, RuntimeError, "stride is 0"),
        ({"stride": 2**20}, RuntimeError, "must be from 1 to 32768"),
        ({"padding": 2}, RuntimeError, "at most half"),
        ({"num_groups": 3}, RuntimeError, "num_groups is 3"),
        ({"gn_bias": torch.ones(3)}, RuntimeError, "gn_bias"),
        ({"x": torch.ones(4, 4, 4)}, ValueError, r"\(N, C, H, W\)"),
    ],
)
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_bad_arguments_change_nothing(launches, name, change, error, message):
    arguments = pool_arguments(sample((2, 4, 6, 6)), groups=2)
    before = arguments["running_mean"].clone()
    with hybridops.use_backend(name), pytest.raises(error, match=message):
        ours(**arguments | change)
    assert not launches
    assert torch.equal(arguments["running_mean"], before)
