"""A patched model on the kernels, and with the rest of PyTorch."""

import copy
import functools
import inspect
import io
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._base.family import family_of
from hybridops._dispatch.operators import Registered
from parity import DEVICE, LAYOUTS, WARM, assert_ran, sample
from patching import (
    NET_FUSES,
    Block,
    Net,
    assert_compiles_whole,
    assert_patch_keeps,
    fuses,
    runs_as,
    step,
    stirred,
    with_forward,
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
def exact(fusing_anywhere):
    """A model, a patched copy and an input, in float64."""
    model = stirred(Net()).double()
    return model, hybridops.patch(copy.deepcopy(model)), torch.randn(3, 3, 8, 8).double()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_on_the_kernels(backend, launches, plain, layout):
    x = images(layout=layout)
    assert fuses(assert_patch_keeps(plain, x, **CLOSE), x) == NET_FUSES
    assert_ran(launches, backend)
    assert {family_of(each.problem) for each in launches} == {"norm", "pool", "depthwise"}


def test_steps_that_the_host_runtime_replays(dispatched):
    def forward(self, x):
        y = self.relu(self.bn(self.conv(x)) + x)
        return F.dropout(self.other(y), 0).add_(y).relu_()

    plain = stirred(with_forward(forward)).to(DEVICE)
    patched = hybridops.patch(copy.deepcopy(plain))
    for number in range(WARM + 1):
        x = sample((2, 4, 4, 4))
        dispatched.clear()
        torch.testing.assert_close(step(patched, x), step(plain, x), **CLOSE)
        assert dispatched or number
    assert not dispatched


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
    assert all("is on cpu" in site.reason for site in hybridops.patch_report(patched, x).sites)
    with hybridops.use_backend("cuda"), pytest.raises(RuntimeError, match="is on cpu"):
        patched(x)


def test_a_refused_call_changes_no_statistic(backend):
    model = hybridops.patch(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).to(DEVICE))
    before = copy.deepcopy(model.state_dict())
    for shape, message in (((1, 3, 1, 1), "more than 1"), ((2, 3, 4), "4D"), ((2, 5, 2, 2), "5")):
        with pytest.raises((ValueError, RuntimeError), match=message):
            model(torch.ones(shape, device=DEVICE))
    torch.testing.assert_close(model.state_dict(), before)


def test_an_add_that_promotes_has_a_pass_of_its_own(backend):
    def forward(self, x):
        return self.relu(self.bn(self.conv(x)) + x)

    model, x = hybridops.patch(with_forward(forward).to(DEVICE)), sample((2, 4, 4, 4))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert model(x).dtype == torch.float32
        assert runs_as(model, x) == ["bias batch_norm", "scale_shift add relu"]
        assert hybridops.patch_report(model, x).sites[1].reason == "the add promotes"
        assert fuses(model, x.bfloat16()) == {"bn": "add relu"}


def test_a_transposed_sequence_comes_out_as_from_torch(backend):
    x = torch.randn(2, 6, 4, device=DEVICE).mT
    for layer in (nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 2, padding="same", groups=4, dilation=2)):
        model = nn.Sequential(layer, nn.SiLU()).to(DEVICE)
        expected = model(x)
        torch.testing.assert_close(hybridops.patch(model)(x), expected, check_stride=True)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"out_channels": 8}, {"padding_mode": "reflect"}, {"kernel_size": 65}],
)
def test_convolutions_that_stay_with_torch(fusing_anywhere, options):
    shape = {"in_channels": 4, "out_channels": 4, "kernel_size": 3, "padding": 1, "groups": 4}
    model, x = nn.Sequential(nn.Conv1d(**shape | options), nn.GELU()), torch.randn(2, 4, 70)
    (site,) = hybridops.patch_report(assert_patch_keeps(model, x), x).sites
    assert not site.kernel
    assert "stride" in site.reason


def test_the_model_stays_itself(plain):
    def facts():
        tensors = {name: id(each) for name, each in plain.state_dict(keep_vars=True).items()}
        attributes = [(id(each), sorted(vars(each))) for each in plain.modules()]
        return tensors, attributes, repr(plain), inspect.getfullargspec(plain.forward)

    def classes():
        return [type(each) for each in plain.modules()]

    before, originals = facts(), classes()
    assert hybridops.patch(plain) is plain
    assert facts() == before
    once = classes()
    for module, original in zip(plain.modules(), originals, strict=True):
        assert isinstance(module, original)
        assert (type(module) is original) == (not module._modules)
    assert hybridops.patch(plain) is plain
    assert classes() == once
    assert hybridops.unpatch(hybridops.unpatch(plain)) is plain
    assert (facts(), classes()) == (before, originals)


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
    torch.testing.assert_close(step(twin, x), step(model, x))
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


def test_a_copy_runs_no_code_of_a_half_made_module(fusing_anywhere):
    twin = copy.deepcopy(hybridops.patch(Delegating()))
    assert fuses(twin, torch.randn(2, 8, 3, 3)) == {"bn1": "relu", "bn2": "add relu"}


def test_the_first_release_of_a_pickle_loads():
    stored = (
        b"chybridops._patch.subclass\nrevive\n((Vforward\nVgone\ntccopyreg\n__newobj__\n"
        b"ctorch.nn.modules.container\nSequential\ntR."
    )
    assert type(pickle.loads(stored)) is type(hybridops.patch(nn.Sequential(nn.BatchNorm1d(1))))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", ["blocks.0.bn2", "blocks.0.relu", "blocks.1.shortcut", "stem.3"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward_pre", "own"])
def test_hooks_see_what_they_saw(exact, early, name, kind):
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
    torch.testing.assert_close(step(patched, x), step(model, x))
    assert seen[model]
    torch.testing.assert_close(seen[patched], seen[model])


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
    torch.testing.assert_close(*(step(each, x) for each in models))
    assert fuses(models[1], x)["blocks.0.bn2"] == "add"


def test_lazy_layers_and_our_own(fusing_anywhere):
    ours = hybridops.nn.ConvTransposeNormPool2d(4, 4, 3, num_groups=2)
    model = hybridops.patch(nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU(), ours))
    model(x := torch.randn(2, 4, 4, 4))
    assert fuses(model, x) == {"0": "relu"}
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


def test_the_report(exact):
    _, patched, x = exact
    patched.stem.append(nn.Dropout())
    patched.blocks[0].bn1.register_forward_hook(lambda *_: None)
    patched.spare = nn.BatchNorm1d(2)
    before = copy.deepcopy(patched.state_dict()), torch.get_rng_state()
    report = hybridops.patch_report(patched, x)
    torch.testing.assert_close((patched.state_dict(), torch.get_rng_state()), before)
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in str(report).splitlines()}
    assert lines["blocks.0.bn1"] == "1 batch_norm blocks.0.bn1 (BatchNorm2d) returns"
    assert lines["blocks.1.bn2"].endswith("blocks.1.shortcut.1 (BatchNorm2d), comes first")
    assert re.fullmatch(
        r"1 group_norm \+ silu its result is needed at patching.py:\d+", lines["gn"]
    )
    assert lines["spare"].endswith("no patched code called it in this run")
    assert lines["6"] == "fused, 2 alone on a kernel, 1 not ours"
    unpatched = hybridops.patch_report(hybridops.unpatch(patched), x)
    assert {site.reason for site in unpatched.sites} == {"the model is not patched"}


@pytest.mark.xdist_group("patch")
class TestCompiled:
    @pytest.fixture(autouse=True)
    def _fresh(self):
        torch.compiler.reset()

    @pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
    def test_full_graph(self, backend, launches, plain, patched, dynamic, monkeypatch):
        monkeypatch.setattr(Registered, "recurs", False)  # so that every launch is listed
        compiler = "inductor" if backend == "auto" and dynamic else "aot_eager"
        compiled = torch.compile(patched, fullgraph=True, dynamic=dynamic, backend=compiler)
        for number, x in enumerate([images(2, 10), images(5, 14)][: 1 + dynamic]):
            launches.clear()
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                ours = step(patched, x, call=compiled)
            torch.testing.assert_close(ours, step(plain, x), **CLOSE)
            assert_ran(launches, backend)
            assert sum(each.problem.direction == "forward" for each in launches) == len(NET_FUSES)

    @pytest.mark.parametrize("way", ["inference", "gradients", "training", "export", "strict"])
    def test_only_elementwise_norms_are_left_to_the_compiler(self, backend, plain, patched, way):
        graphs, x = [], images()

        def keep(graph, _):
            graphs.append(graph)
            return graph

        for each in (plain, patched):
            each.train(way == "training")
        with torch.set_grad_enabled(way == "gradients"):
            if way in ("export", "strict"):
                program = torch.export.export(patched, (x,), strict=way == "strict")
                traced = keep(program.module(), None)
            else:
                traced = torch.compile(patched, fullgraph=True, backend=keep)
            torch.testing.assert_close(traced(x), plain(x), **CLOSE)
        ours = [node for node in graphs[0].graph.nodes if "hybridops" in str(node.target)]
        assert len(ours) == (2 if way == "inference" else len(NET_FUSES))

    @pytest.mark.gpu
    @pytest.mark.full
    def test_cuda_graphs(self, plain, patched, tuning):
        compiled = torch.compile(patched, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            x = images()
            torch.testing.assert_close(step(patched, x, call=compiled), step(plain, x), **CLOSE)

    @pytest.mark.portable
    def test_every_kind_of_iterable(self, fusing_anywhere):
        def forward(self, x):
            for name, layer in self.named.items():
                x = layer(x)
                names = self.named.keys()
                y = self.bn(x)
                x = y.relu() if len(names) and name in names else y
            pairs = zip(self.layers, self.named.values(), strict=False)
            for pair in pairs:
                x = pair[1](pair[0](x))
            for layer in self.tail.children():
                x = layer(x)
            return x

        model = with_forward(forward)
        model.named = nn.ModuleDict({"norm": nn.BatchNorm2d(4), "relu": nn.ReLU()})
        assert_compiles_whole(stirred(model).double(), torch.rand(2, 4, 3, 3).double(), False)

    @pytest.mark.portable
    def test_every_kind_of_callee(self, fusing_anywhere):
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, gradient: 2 * gradient)

        class Callable:
            def __call__(self, x):
                return x.cos()

            def method(self, x):
                return x.sin()

        def forward(self, x):
            def relu(x):
                return x.abs()

            bound, pair = x.mul, tuple
            local = relu, bound, lambda x: -x, functools.partial(F.elu, alpha=2), Double.apply
            for call in (*local, *self.callees, self.thing.method, self.conv.forward):
                x = call(self.bn(x))
            size, sizes, nothing = x.size(0), x.shape, None
            size = size + 1
            sizes = sizes + (size,)  # noqa: RUF005
            apply = self.kind.apply
            nothing = self.skip(nothing)
            x = self.thing.method(apply(x)) * len(sizes)
            x = self.checkpoint(self.tail, x, use_reentrant=False)
            return pair([self.kind.apply(x)])

        model, x = stirred(with_forward(forward)).double(), torch.rand(2, 4, 3, 3).double()
        model.callees = [Callable(), abs, F.relu, torch.tanh, F.mish, torch.Tensor.sin]
        model.callees += [torch.ops.aten.cos, functools.partial(F.gelu, approximate="tanh")]
        model.thing, model.checkpoint, model.kind = Callable(), checkpoint, Double
        model.tail[1].track_running_stats = False
        patched = hybridops.patch(copy.deepcopy(model))
        compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend="eager")
        torch.testing.assert_close(step(patched, x, call=compiled), step(model, x))

    def test_graph_breaks(self, fusing_anywhere):
        def forward(self, x):
            y = self.bn(x)
            if x.sum() > 0:
                x = self.conv(x)
            return F.relu(y + x)

        model, x = stirred(with_forward(forward)).double(), torch.rand(2, 4, 3, 3).double()
        patched = hybridops.patch(copy.deepcopy(model))
        compiled = torch.compile(patched, backend="eager")
        torch.testing.assert_close(step(patched, x, call=compiled), step(model, x))

    def test_a_graph_break_cuts_a_patched_model_only_where_it_cuts_the_original(self):
        class Breaking(Block):
            def forward(self, x):
                y = self.relu(self.bn1(self.conv1(x)))
                return self.bn2(self.conv2(y if y.sum() > 0 else x))

        def graphs_of(model):
            def count(graph, _):
                graphs.append(graph)
                return graph

            graphs = []
            torch.compiler.reset()
            torch.compile(model, backend=count)(torch.rand(2, 8, 3, 3))
            return len(graphs)

        model = nn.Sequential(Breaking(), Block())
        assert graphs_of(hybridops.patch(copy.deepcopy(model))) == graphs_of(model)

    def test_a_call_of_super_is_compiled_whole(self, fusing_anywhere):
        class Padded(nn.Conv2d):
            def forward(self, x):
                return super().forward(F.pad(x, [1, 0, 1, 0]))

        model = stirred(nn.Sequential(Padded(4, 4, 2), nn.BatchNorm2d(4))).double()
        assert_compiles_whole(model, torch.rand(2, 4, 3, 3).double(), dynamic=False)

    def test_export(self, plain, patched):
        x = images()
        with hybridops.use_backend("auto" if DEVICE == "cuda" else "triton"):
            program = torch.export.export(patched.eval(), (x,))
            torch.testing.assert_close(program.module()(x), plain.eval()(x), **CLOSE)
        assert "batch_norm" not in str(program.graph)
