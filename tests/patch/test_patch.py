"""A patched model on the kernels, and with the rest of PyTorch."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._base.family import family_of
from parity import DEVICE, LAYOUTS, assert_ran, run_python, sample
from patching import (
    NET_FUSES,
    Block,
    Net,
    assert_patch_keeps,
    fuses,
    step,
    stirred,
)

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
pytestmark = pytest.mark.usefixtures("full_precision")


def images(batch=3, side=8, layout="contiguous"):
    return sample((batch, 3, side, side), layout=layout)


@pytest.fixture
def plain():
    return stirred(Net()).to(DEVICE)


@pytest.fixture
def patched(plain):
    return hybridops.patch(copy.deepcopy(plain))


@pytest.fixture
def exact(plain, patched, programs):
    """A model, a patched copy and an input."""
    return plain, patched, images(2, 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_on_the_kernels(backend, launches, plain, layout):
    x = images(layout=layout)
    assert fuses(assert_patch_keeps(plain, x, **CLOSE), x) == NET_FUSES
    assert_ran(launches, backend)
    assert {family_of(each.problem) for each in launches} >= {"norm", "pool", "depthwise"}


def test_the_torch_backend_runs_the_original_code(launches, plain, patched, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    x = images()
    with hybridops.use_backend("torch"):
        torch.testing.assert_close(step(patched, x), step(plain, x), atol=0, rtol=0)
        assert {s.reason for s in hybridops.patch_report(patched, x).sites} == {
            "the backend is torch"
        }
    assert not launches


def test_what_no_kernel_covers(plain, patched):
    x = images().cpu()
    torch.testing.assert_close(step(patched.cpu(), x), step(plain.cpu(), x), atol=0, rtol=0)
    text = str(hybridops.patch_report(patched, x))
    assert text.startswith("No kernel of ours ran, because it has no tensor on a GPU.")


def test_a_transposed_sequence_comes_out_as_from_torch(backend):
    x = torch.randn(2, 6, 4, device=DEVICE).mT
    for layer in (nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 2, padding="same", groups=4, dilation=2)):
        model = nn.Sequential(layer, nn.SiLU()).to(DEVICE)
        expected = model(x)
        torch.testing.assert_close(hybridops.patch(model)(x), expected, check_stride=True)


@pytest.mark.parametrize("call", [hybridops.patch, hybridops.unpatch, hybridops.patch_report])
def test_only_modules(call):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not dict"):
        call({})


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(model):
    """As DataParallel makes one."""
    twin = model._replicate_for_data_parallel()
    twin._modules = copy.deepcopy(model._modules)
    return twin


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, saved_and_loaded, replica, lambda m: pickle.loads(pickle.dumps(m, 0))]
)
def test_copies_stay_patched_and_apart(exact, clone):
    model, patched, x = exact
    twin = clone(patched)
    assert fuses(twin, x) == NET_FUSES
    torch.testing.assert_close(step(twin, x), step(model, x), **CLOSE)
    assert patched.stem[1].num_batches_tracked == 0


class Delegating(Block):
    """As wrappers are. While a copy is being made, it has no `conv1` to ask."""

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.conv1, name)

    def __setattr__(self, name, value):
        assert "_modules" in vars(self)
        super().__setattr__(name, value)


def test_a_copy_runs_no_code_of_a_half_made_module(programs):
    twin = copy.deepcopy(hybridops.patch(Delegating().to(DEVICE)))
    assert fuses(twin, sample((2, 8, 3, 3))) == {"bn1": "relu", "bn2": "add relu"}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    ("early", "name", "kind"),
    [
        (True, "blocks.0.bn2", "full_backward_pre"),
        (False, "blocks.0.relu", "forward"),
        (True, "blocks.1.shortcut", "own"),
        (False, "stem.3", "forward_pre"),
    ],
)
def test_hooks_see_what_they_saw(exact, programs, early, name, kind):
    model, patched, x = exact
    seen = {model: [], patched: []}
    if early:
        hybridops.unpatch(patched)
    for each, values in seen.items():
        each.blocks[0].relu.inplace = False
        module = each.get_submodule(name)

        def hook(_, *tensors, values=values):
            values.extend(t.clone() for t in torch.utils._pytree.tree_leaves(tensors))

        if kind == "own":
            module.forward = lambda x, stock=module.forward, hook=hook: hook(None, x) or stock(x)
        elif kind == "full_backward_pre" and name == "blocks.0.bn2":
            module.register_backward_hook(lambda _, __, output, hook=hook: hook(None, output))
        else:
            getattr(module, f"register_{kind}_hook")(hook)
    if early:
        hybridops.patch(patched)
    torch.testing.assert_close(step(patched, x), step(model, x), **CLOSE)
    assert seen[model]
    assert programs
    torch.testing.assert_close(seen[patched], seen[model], **CLOSE)


def test_global_hooks(exact):
    *models, x = exact
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: seen.append(y.clone())):
        for each in models:
            each(x)
    torch.testing.assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :])


def test_layers_changed_after_the_patch(exact):
    *models, x = exact
    for each in models:
        each.blocks[0].relu, each.blocks[0].bn1 = nn.ELU(), nn.InstanceNorm2d(8)
        each.blocks[1].bn1.eval()
        each.stem[1].momentum = None
    torch.testing.assert_close(*(step(each, x) for each in models), **CLOSE)
    assert fuses(models[1], x)["blocks.0.bn2"] == "add"


def test_lazy_layers_and_our_own(programs):
    ours = hybridops.nn.ConvTransposeNormPool2d(4, 4, 3, num_groups=2)
    model = hybridops.patch(nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU(), ours).to(DEVICE))
    model(x := sample((2, 4, 4, 4)))
    assert fuses(model, x)["0"] == "relu"
    assert type(ours.batch_norm) is nn.BatchNorm2d


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(backend, plain, patched, reentrant):
    def checkpointed(model):
        return step(model, x, call=lambda x: checkpoint(model, x, use_reentrant=reentrant))

    x = images()
    torch.testing.assert_close(checkpointed(patched), checkpointed(plain), **CLOSE)


def test_fx_sees_the_original():
    model = Block(projects=True)
    expected = torch.fx.symbolic_trace(model).code
    assert torch.fx.symbolic_trace(hybridops.patch(model)).code == expected


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_sees_the_original(exact):
    model, patched, x = exact
    torch.testing.assert_close(torch.jit.script(patched)(x), model(x))


def test_a_refused_call_changes_what_stock_changes(backend):
    stock = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).to(DEVICE)
    model = hybridops.patch(copy.deepcopy(stock))
    for shape in ((1, 3, 1, 1), (2, 3, 4), (2, 5, 2, 2)):
        errors = []
        for each in (model, stock):
            with pytest.raises((ValueError, RuntimeError)) as caught:
                each(torch.ones(shape, device=DEVICE))
            errors.append(repr(caught.value))
        assert errors[0] == errors[1]
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


def test_the_model_stays_itself(plain):
    def facts():
        tensors = {name: id(each) for name, each in plain.state_dict(keep_vars=True).items()}
        modules = [(id(each), type(each)) for each in plain.modules()]
        return tensors, modules, repr(plain), inspect.getfullargspec(plain.forward)

    before, attributes = facts(), [sorted(vars(each)) for each in plain.modules()]
    assert hybridops.patch(hybridops.patch(plain)) is plain
    assert facts() == before
    assert hybridops.unpatch(hybridops.unpatch(plain)) is plain
    assert (facts(), [sorted(vars(each)) for each in plain.modules()]) == (before, attributes)


def test_a_pickle_is_patched_in_a_new_process(patched, tmp_path):
    torch.save(nn.Sequential(patched.stem), tmp_path / "model.pt")
    run_python(
        f"import torch\nmodel = torch.load({str(tmp_path / 'model.pt')!r}, weights_only=False)\n"
        "assert model[0]._compiled_call_impl and not model._compiled_call_impl"
    )


def test_the_report(exact):
    _, patched, x = exact
    patched.stem.append(nn.Dropout())
    patched.blocks[0].bn1.register_forward_hook(lambda *_: None)
    patched.spare = nn.BatchNorm1d(2, device=DEVICE)
    before = copy.deepcopy(patched.state_dict()), torch.get_rng_state()
    report = hybridops.patch_report(patched, x)
    torch.testing.assert_close((patched.state_dict(), torch.get_rng_state()), before)
    sites = {each.name: each for each in report.sites}
    assert (sites["blocks.0.bn1"].kernel, sites["blocks.0.bn1"].fused) == (True, ())
    assert sites["blocks.1.bn1"].reason == "its result goes to conv2d in blocks.1.conv2"
    assert (sites["stem.1"].before, sites["spare"].kernel) == (("bias",), False)
    assert "a BatchNorm2d has hooks" in sites["blocks"].reason
    assert "a BatchNorm2d has hooks" in report.graphs[0].end
    assert dict(report.left)["convolution"] == dict(report.others)["Conv2d"] == 6
    assert str(report).splitlines()[0].endswith("2 not ours")
    unpatched = hybridops.patch_report(hybridops.unpatch(patched), x)
    assert {site.reason for site in unpatched.sites} == {"the model is not patched"}


def test_two_norms_in_one_kernel_are_both_ours(kernels):
    model = hybridops.patch(nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8)).to(DEVICE))
    report = hybridops.patch_report(model, torch.randn(4, 8, device=DEVICE))
    assert [(each.kernel, each.fused) for each in report.sites] == [(True, ("layer_norm",))]
    assert not report.others


def test_the_report_tells_why_it_was_captured_again(exact):
    _, patched, x = exact
    patched(x)
    (graph,) = hybridops.patch_report(patched.eval(), x).graphs
    assert "training" in graph.recaptured


def test_a_report_on_a_training_step_puts_everything_back(exact):
    _, patched, x = exact
    optimizer = torch.optim.Adam(patched.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def train():
        patched.train()(x).square().sum().backward()
        optimizer.step(), schedule.step()

    def state():
        gradients = [each.grad for each in patched.parameters()]
        numbers = optimizer.param_groups[0]["lr"], schedule.last_epoch, patched.training
        return copy.deepcopy(
            (patched.state_dict(), optimizer.state_dict()["state"], gradients, numbers)
        )

    train(), patched.eval()
    before = state()
    assert "patched.gn" in {each.name for each in hybridops.patch_report(train).sites}
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_report_tells_that_a_cuda_graph_replays(exact, monkeypatch):
    monkeypatch.setattr("hybridops._graph.cuda_graphs.pace.Pace.is_the_hosts", lambda _: True)
    _, patched, x = exact
    for _ in range(8):
        patched(x).sum().backward()
    assert [each.replays for each in hybridops.patch_report(patched, x).graphs] == [True]
