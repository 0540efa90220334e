"""BatchNorm's own edge cases: its state, its modules and its errors."""

import copy
import pickle

import pytest
import torch

import hybridops
from norm_cases import arguments_for, check_norm
from parity import DEVICE, assert_ran, assert_values, sample, tensor


def fresh(channels, dtype=torch.float32):
    return tensor([0.0] * channels, dtype), tensor([1.0] * channels, dtype)


def test_eval_with_residual_and_relu(backend, launches):
    x, residual = tensor([[1.0], [-1.0]], grad=True), tensor([[1.0], [1.0]], grad=True)
    y = hybridops.batch_norm(x, *fresh(1), tensor([3.0]), residual=residual, activation="relu")
    y.sum().backward()
    assert_values(y, [4, 0], places=4)
    assert_values(x.grad, [3, 0], places=4)
    assert_values(residual.grad, [1, 0])
    assert_ran(launches, backend)


def test_one_value_for_each_channel(backend):
    norm, x = hybridops.nn.BatchNorm2d(3).to(DEVICE), sample((1, 3, 1, 1))
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        norm(x)
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(norm.eval()(x), x, rtol=1e-5, atol=0)


def test_one_step_from_a_cold_cache(backend, tuning):
    norm = hybridops.nn.BatchNorm1d(1).to(DEVICE)
    norm(tensor([[0.0], [2.0]]))
    assert_values(norm.running_mean, [0.1], places=6)
    assert_values(norm.running_var, [1.1], places=6)
    assert norm.num_batches_tracked == 1


def test_cumulative_average(backend):
    norm = hybridops.nn.BatchNorm1d(1, momentum=None).to(DEVICE)
    norm(tensor([[0.0], [2.0]]))
    norm(tensor([[2.0], [6.0]])).sum().backward()
    assert_values(norm.running_mean, [2.5])
    assert_values(norm.running_var, [5])


def test_eval_without_state_uses_the_batch(backend):
    norm = hybridops.nn.BatchNorm1d(1, affine=False, track_running_stats=False).eval()
    assert_values(norm(tensor([[0.0], [2.0]])), [-0.999995, 0.999995], places=6)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("BatchNorm1d", (6, 4, 8)), ("BatchNorm2d", (3, 4, 4, 4)), ("BatchNorm3d", (2, 4, 2, 4, 2))],
)
def test_module_loads_and_trains_like_torch(backend, name, shape, momentum):
    stock = getattr(torch.nn, name)(4, 1e-3, momentum, device=DEVICE)
    stock(sample(shape))
    ours = getattr(hybridops.nn, name)(4, 1e-3, momentum, device=DEVICE, activation="silu")
    ours.load_state_dict(stock.state_dict(), strict=True)
    ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours, type(stock))
    assert "activation='silu'" in repr(ours)
    for training in (True, True, False):
        x, residual = sample(shape), sample(shape)
        expected = torch.nn.functional.silu(stock.train(training)(x) + residual)
        torch.testing.assert_close(ours.train(training)(x, residual), expected)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    with pytest.raises(ValueError, match="expected"):
        ours(sample((2, 4, 1, 1, 1, 2)))


def test_tracking_can_be_switched_off_later(backend):
    norm = hybridops.nn.BatchNorm1d(1).to(DEVICE)
    norm.track_running_stats = False
    norm(tensor([[0.0], [2.0]]))
    assert (norm.running_mean, norm.running_var, norm.num_batches_tracked) == (0, 1, 0)


def test_conversion_never_drops_the_activation():
    convert = torch.nn.SyncBatchNorm.convert_sync_batchnorm
    with pytest.raises(TypeError, match="would drop the fused relu"):
        convert(torch.nn.Sequential(hybridops.nn.BatchNorm2d(3, activation="relu")))
    assert type(convert(hybridops.nn.BatchNorm2d(3))) is torch.nn.SyncBatchNorm


def test_strided_parameters_and_statistics(backend):
    x, table = sample((5, 4, 8)), torch.rand(4, 4, device=DEVICE) + 0.5
    copies = [column.clone() for column in table.unbind(1)]
    y = hybridops.batch_norm(x, *table.unbind(1), training=True)
    torch.testing.assert_close(y, torch.nn.functional.batch_norm(x, *copies, training=True))
    torch.testing.assert_close(table, torch.stack(copies, 1))


def test_narrow_parameters_with_float32_statistics(backend):
    x, weight = sample((8, 4, 8), torch.bfloat16), tensor([1, 2, 3, 4], torch.bfloat16)
    ours, theirs = fresh(4), fresh(4)
    y = hybridops.batch_norm(x, *ours, weight, training=True)
    with hybridops.use_backend("torch"):
        torch.testing.assert_close(y, hybridops.batch_norm(x, *theirs, weight, training=True))
    torch.testing.assert_close(ours, theirs)


def test_eval_backward_ignores_later_training(backend):
    norm, x = hybridops.nn.BatchNorm1d(1).to(DEVICE), tensor([[0.0], [20.0]], grad=True)
    y = norm.eval()(x)
    norm.train()(x)
    y.sum().backward()
    assert_values(x.grad, [1, 1], places=4)


@pytest.mark.parametrize("training", [True, False])
def test_momentum_and_eps(backend, training):
    arguments = arguments_for(sample((6, 4, 8))) | {"training": training}
    check_norm(arguments | {"momentum": 1, "eps": 0.5})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"running_var": torch.ones(4)}, RuntimeError, "running_var should contain 3"),
        ({"running_var": torch.ones(3).half()}, RuntimeError, "running_var is torch.float16"),
        ({"running_mean": None}, ValueError, "both be given"),
        ({"running_mean": None, "training": False}, RuntimeError, "evaluation mode"),
        ({"momentum": None}, TypeError, "momentum"),
        ({"eps": 0.0}, ValueError, "eps"),
        ({"x": torch.ones(3)}, ValueError, "x must be"),
    ],
)
def test_bad_arguments(backend, launches, change, error, message):
    change = {k: v.to(DEVICE) if isinstance(v, torch.Tensor) else v for k, v in change.items()}
    with pytest.raises(error, match=message):
        hybridops.batch_norm(**arguments_for(sample((2, 3, 4))) | change)
    assert not launches
