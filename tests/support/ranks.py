"""What each of two ranks runs for test_sync_norm.py. `python ranks.py BACKEND CHECK...`

Every rank makes the whole batch, so it can hold its own share against one BatchNorm of the whole.
"""

import contextlib
import copy
import datetime
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import hybridops
from hybridops._base.activations import activate
from parity import DEVICE, assert_accurate, clear_of_kinks, end_rank, sample
from patching import NET_FUSES, Net, fuses, stirred

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
SHARES = [(3, 3), (1, 4), (0, 5), (4, 0)]


def own(whole, shares):
    return whole.split(shares)[dist.get_rank()]


def summed(tensor):
    dist.all_reduce(total := tensor.to(torch.float64, copy=True))
    return total


@contextlib.contextmanager
def collectives():
    """Counts them."""
    names = [
        n for n in ("all_reduce", "all_gather_single", "all_gather_into_tensor") if n in dir(dist)
    ]
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, n, wraps=getattr(dist, n))) for n in names
        ]
        yield lambda: sum(spy.call_count for spy in spies)


def check_layer(shares, shape, dtype, layout, activation, adds, **options):
    """Returns the running statistics."""
    x, residual, gradient = (sample((sum(shares), *shape), dtype, layout) for _ in range(3))
    ours = stirred(hybridops.nn.SyncBatchNorm(shape[0], activation=activation, **options)).to(
        DEVICE
    )
    stock = nn.SyncBatchNorm(shape[0], **options).to(DEVICE)
    stock.load_state_dict(ours.state_dict())
    exact = copy.deepcopy(stock).double()

    def whole(norm, x, residual):
        with mock.patch.object(dist, "is_initialized", return_value=False):
            return norm(x) + residual if adds else norm(x)

    def results(norm, call, *inputs):
        *leaves, gradient = (each.detach().requires_grad_() for each in inputs)
        y = call(*leaves)
        found = torch.autograd.grad(y, [*leaves[: 1 + adds], *norm.parameters()], gradient.detach())
        return [y.detach(), *found[: 1 + adds]], found[1 + adds :], list(norm.buffers())

    before = whole(copy.deepcopy(exact), x.double(), residual.double())
    inputs = x, residual, clear_of_kinks(gradient, before, activation)
    with collectives() as count:
        shared = (own(each, shares) for each in inputs)
        found = results(ours, lambda x, r: ours(x, r if adds else None), *shared)
        assert count() == 2
    references = [
        results(norm, lambda *two, norm=norm: activate(whole(norm, *two), activation), *given)
        for norm, given in ((stock, inputs), (exact, [each.double() for each in inputs]))
    ]
    assert found[0][0].dtype == dtype
    assert x.numel() == 0 or found[0][0].is_contiguous() == own(x, shares).is_contiguous()
    for part, *others in zip(found[0], *(each[0] for each in references), strict=True):
        assert_accurate(part, *(own(each, shares) for each in others))
    for part, *others in zip(found[1], *(each[1] for each in references), strict=True):
        assert_accurate(summed(part).to(dtype), *others)
    for state, *others in zip(found[2], *(each[2] for each in references), strict=True):
        assert_accurate(state.float(), *(each.double() for each in others))
    return found[2]


def layers():
    for shares in SHARES:
        for state in check_layer(shares, (8, 4, 6), torch.float32, "channels_last", "relu", True):
            assert torch.equal(summed(state), 2 * state.double())
        check_layer(shares, (3, 7), torch.float16, "contiguous", "silu", True, momentum=None)
    check_layer((0, 4), (3, 5, 3), torch.bfloat16, "contiguous", "relu6", True, affine=False)
    check_layer((1, 3), (6,), torch.float32, "contiguous", None, True, track_running_stats=False)


def too_few_values():
    for shares in (0, 0), (1, 0):
        norm = hybridops.nn.SyncBatchNorm(3).to(DEVICE)
        x = own(torch.ones(sum(shares), 3, device=DEVICE), shares).requires_grad_()
        norm(x).sum().backward()
        assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 3, [1] * 3)
        assert norm.weight.grad.tolist() == [0] * 3


def large_means():
    whole = 1000 + 0.125 * torch.tensor([1.0, -1.0], device=DEVICE).repeat_interleave(8)
    y = hybridops.nn.SyncBatchNorm(1).to(DEVICE)(own(whole[:, None], (8, 8)))
    torch.testing.assert_close(y.abs(), torch.full_like(y, 0.99968))


def second_derivatives():
    def penalised(norm, x, weights):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((norm(x, x.cos()) * weights).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    for shares, activation in ((2, 3), "relu"), ((0, 4), "relu"), ((4, 0), "tanh"):
        x, weights = (sample((sum(shares), 4, 6)) for _ in range(2))
        kinds = hybridops.nn.SyncBatchNorm, hybridops.nn.BatchNorm1d
        ours, whole = (kind(4, activation=activation).to(DEVICE) for kind in kinds)
        found = penalised(ours, own(x, shares), own(weights, shares))
        with hybridops.use_backend("torch"):
            torch.testing.assert_close(found, own(penalised(whole, x, weights), shares), **CLOSE)


def check_model(shares, wrap=lambda model: model):
    whole = stirred(Net()).to(DEVICE)
    whole.depthwise, x = nn.Identity(), sample((sum(shares), 3, 8, 8))
    if 0 in shares:
        whole = nn.Sequential(whole.stem, whole.blocks)
    model = hybridops.patch(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)))
    if dist.get_rank() and wrap is nn.parallel.DistributedDataParallel:
        model.blocks[1].bn2.register_forward_hook(lambda *_: time.sleep(0.5))
    expected, wrapped = whole(x), wrap(model)
    expected.sin().sum().backward()
    y = wrapped(own(x, shares))
    y.sin().sum().backward()
    torch.testing.assert_close(y, own(expected, shares), **CLOSE)
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(summed(ours.grad).float(), theirs.grad, **CLOSE)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), **CLOSE)
    return model


def patched():
    check_model((0, 3))
    model = check_model((1, 3))
    assert fuses(model, sample((2, 3, 8, 8))).keys() >= {name for name in NET_FUSES if "." in name}


def ranks_that_differ():
    """One runs PyTorch's ops."""
    with hybridops.use_backend("torch") if dist.get_rank() else contextlib.nullcontext():
        check_layer((2, 3), (8, 4, 6), torch.float32, "channels_last", "relu", True)


def subgroups():
    groups = [dist.new_group([rank]) for rank in range(2)]
    norm = hybridops.nn.SyncBatchNorm(3, process_group=groups[dist.get_rank()]).to(DEVICE)
    x = own(sample((6, 3)), (2, 4))
    with collectives() as count:
        torch.testing.assert_close(norm(x), nn.BatchNorm1d(3).to(DEVICE)(x), **CLOSE)
        hybridops.nn.SyncBatchNorm(3).to(DEVICE).eval()(x)
        assert count() == 0


def compiled():
    for shares in (2, 3), (0, 3):
        check_model(shares, lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"))


def by_inductor():
    check_model((2, 3), lambda model: torch.compile(model, fullgraph=True, dynamic=True))


def compiled_data_parallel():
    check_model((2, 3), lambda m: torch.compile(nn.parallel.DistributedDataParallel(m)))


def data_parallel():
    """The ranks' batches differ, so each tunes other problems, and at other moments."""
    check_model((2, 5), nn.parallel.DistributedDataParallel)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
    with hybridops.use_backend(sys.argv[1]):
        for name in sys.argv[2:]:
            torch.manual_seed(0)
            globals()[name]()
            print(f"passed {name}", flush=True)
    end_rank()
