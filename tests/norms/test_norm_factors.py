"""A norm's `input_bias`, `scale` and `shift`; InstanceNorm; and gradients of the other layout."""

import pytest
import torch

import hybridops
from hybridops._base.family import family_of
from norm_cases import arguments_for, check_norm, gradient_for, our_norm
from parity import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_ran,
    assert_values,
    each_candidate,
    sample,
    tensor,
)

KINDS = [None, "channel", "plane"]
LARGE = (3, 96, 72, 72) if DEVICE == "cuda" else (2, 8, 8, 12)


def with_factors(arguments, **kinds):
    x = arguments["x"]
    for name, kind in kinds.items():
        shape = (*x.shape[kind == "channel" : 2], *[1] * (x.dim() - 2))
        arguments |= {name: torch.randn(shape, device=DEVICE).to(x.dtype)} if kind else {}
    return arguments


def check(arguments, gradient=None):
    """A bias that the statistics cancel has a gradient of zero, where torch's is its rounding."""
    per_channel = arguments.get("num_groups", arguments["x"].shape[1]) == arguments["x"].shape[1]
    measures = arguments.get("training", arguments.get("use_input_stats", True))
    bias = arguments.get("input_bias")
    is_uneven = bias is not None and "training" in arguments and bias.dim() == arguments["x"].dim()
    if bias is not None and per_channel and measures and not is_uneven:
        ours = {
            n: v.clone() if n.startswith("running") and v is not None else v
            for n, v in arguments.items()
        }
        leaf = bias.clone().requires_grad_()
        our_norm(**ours | {"input_bias": leaf}).square().sum().backward()
        assert not leaf.grad.any()
        return check_norm(arguments, gradient, fixed=["input_bias"])
    return check_norm(arguments, gradient)


@pytest.mark.options(
    mode=["train", "eval", 2, 8],
    input_bias=KINDS,
    scale=KINDS,
    shift=KINDS,
    layout=LAYOUTS,
    dtype=DTYPES,
    parameters=["float32", "none"],
    ending=[(False, "silu"), (True, "relu")],
)
def test_factors(backend, launches, case):
    x = sample((3, 8, 4, 5), case["dtype"], case["layout"])
    arguments = arguments_for(x, case["mode"], case["parameters"], *case["ending"])
    check(with_factors(arguments, **{n: case[n] for n in ("input_bias", "scale", "shift")}))
    assert_ran(launches, backend)


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_candidate_with_factors(backend, launches, monkeypatch, layout):
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        arguments = arguments_for(sample(LARGE, torch.bfloat16, layout), 4, activation="silu")
        check(with_factors(arguments, input_bias="plane", scale="plane", shift="channel"))


@pytest.mark.parametrize(("mode", "dtype"), [("train", torch.float32), (4, torch.bfloat16)])
def test_a_contiguous_gradient_is_read_in_place(backend, launches, monkeypatch, mode, dtype):
    for _ in each_candidate(monkeypatch, launches, "triton" if backend == "triton" else "cuda"):
        x = sample(LARGE, dtype, "channels_last")
        arguments = arguments_for(x, mode, residual=True, activation="relu")
        check(arguments, gradient_for(arguments).contiguous())
    assert {family_of(each.problem) for each in launches} == {"norm"}
    assert launches[-1].problem.crossed


@pytest.mark.parametrize("name", ["input_bias", "scale", "shift"])
def test_a_factor_of_the_wrong_shape(backend, launches, name):
    arguments = arguments_for(sample((2, 4, 3, 3))) | {name: sample((2, 4, 3, 1))}
    before = arguments["running_mean"].clone()
    with pytest.raises(RuntimeError, match=rf"{name} has shape \(2, 4, 3, 1\)"):
        our_norm(**arguments)
    assert not launches
    assert torch.equal(arguments["running_mean"], before)


@pytest.mark.options(
    mode=["train", "eval", "untracked"],
    shape=[(2, 8, 7), (3, 4, 4, 5), (2, 8, 2, 3, 4)],
    input_bias=KINDS,
    layout=LAYOUTS,
    dtype=DTYPES,
)
def test_instance_norm(backend, launches, case):
    x = sample(case["shape"], case["dtype"], case["layout"])
    arguments = arguments_for(x, case["mode"], "same", activation="leaky_relu(0.2)")
    arguments["use_input_stats"] = arguments.pop("training")
    results = check(with_factors(arguments, input_bias=case["input_bias"]))
    assert results["y"].stride() == x.stride()
    assert_ran(launches, backend)


def test_instance_norm_tracks_as_torch_does(backend):
    norm = hybridops.nn.InstanceNorm1d(1, track_running_stats=True, device=DEVICE)
    norm(tensor([[[0, 2]], [[2, 6]]]))
    assert_values(torch.cat([norm.running_mean, norm.running_var]), [0.25, 1.4])
    assert norm.num_batches_tracked == 0


def test_instance_norm_of_one_position(backend):
    with pytest.raises(ValueError, match="more than 1 spatial"):
        hybridops.instance_norm(sample((2, 3, 1)))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_instance_norm_modules_load_torchs_state(backend, rank):
    options = {"affine": True, "track_running_stats": True, "device": DEVICE}
    stock = getattr(torch.nn, f"InstanceNorm{rank}d")(4, **options)
    ours = getattr(hybridops.nn, f"InstanceNorm{rank}d")(4, **options, activation="tanh")
    torch.nn.init.normal_(stock.weight)
    ours.load_state_dict(stock.state_dict(), strict=True)
    x = sample((2, 4, *[3] * rank))
    for training, given in ((True, x), (True, x[0]), (False, x)):
        torch.testing.assert_close(ours.train(training)(given), stock.train(training)(given).tanh())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
