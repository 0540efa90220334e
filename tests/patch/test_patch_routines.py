"""Routines: a pure module's calls that recur run no frame, and no code can tell."""

import collections
import contextlib
import copy
import functools
import gc
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import hybridops
from hybridops._ops.convolution import rules as convolutions
from hybridops._ops.gemm import rules as products
from hybridops._ops.scale_shift import expression, fork, squeezing
from hybridops._patch.frame.calls import Frame
from hybridops._patch.routine import memory
from parity import DEVICE, lay_out, sample
from patching import ROUTINE, Block, assert_routines_keep, load, ops_of, step, stirred
from small_transformers import dit

SOURCE = """\
import functools
import random
import types
import torch
import torch.nn.functional as F
from torch import initial_seed, nn
GAIN, TABLE, ONES, LOG = 2.0, [2.0], torch.ones(4, 1, 1), []
SETTINGS = types.ModuleType("settings")
SETTINGS.gain = 2.0
def halve(x):
    return F.relu(x) / GAIN
def the_gain():
    return GAIN
def next_gain():
    LOG.append(1)
    return GAIN
class Inner(nn.Module):
    factor = 2.0
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
        self.tail = nn.Sequential(nn.BatchNorm2d(4), nn.SiLU(), nn.Dropout(0.25))
        self.gain, self.gains, self.named, self.act = 2.0, [2.0], {{"gain": 2.0}}, F.silu
        self.options, self.way = types.SimpleNamespace(gain=2.0), self.relu.forward
        self.size, self.gn, self.names = torch.Size([1, 2]), nn.GroupNorm(2, 4), set()
        self.leaky, self.pool = functools.partial(F.leaky_relu, inplace=False), nn.AvgPool2d(1)
        self.register_buffer("number", torch.tensor(2))
        self.register_buffer("order", torch.tensor([3, 1, 2, 0]))
    def twice(self, x):
        return self.relu(self.gn(x)) * 2
    def thrice(self, x):
        return self.relu(self.gn(x)) * 3
    def forward(self, x, gain=2.0):
        y = self.tail(self.relu(self.bn(self.conv(x)) + x))
        {}
        return self.twice(y)
"""
SLOW_HERE = [pytest.mark.full] * (DEVICE == "cpu")
HOOK = "lambda *given: given[-1] * 2"
# A statement of the model, and a change that is made once its routine runs.
CHANGES = [
    ("pass", "m.eval()"),
    ("pass", "m.bn.eval()"),
    ("pass", "m.bn.eps = 0.5"),
    ("pass", "m.bn.momentum = 0.9"),
    ("pass", "m.bn.momentum = None"),
    ("pass", "m.bn.track_running_stats = False"),
    ("pass", "m.tail[2].p = 0.75"),
    ("pass", "m.conv.weight.data.mul_(2)"),
    ("pass", "m.conv.weight = nn.Parameter(m.conv.weight.detach() + 1)"),
    ("pass", "m.conv.bias = None"),
    ("pass", "m.bn.running_var = m.bn.running_var + 1"),
    ("pass", "m.bn.requires_grad_(False)"),
    ("pass", "m.relu = nn.Tanh()"),
    ("pass", "m.relu.__class__ = nn.SiLU"),
    ("pass", "m.tail.append(nn.Tanh())"),
    ("pass", "del m.tail[1]"),
    ("del_", "m.tail._modules.move_to_end('0')"),
    ("pass", f"m.bn.register_forward_hook({HOOK})"),
    ("pass", "m.tail[1].register_forward_pre_hook(lambda _, given: given[0] + 1)"),
    ("pass", "m.conv.register_full_backward_hook(lambda _, g, __: (g[0] * 2,))"),
    ("pass", f"undo.enter_context(nn.modules.module.register_module_forward_hook({HOOK}))"),
    ("pass", "m.relu.forward = torch.tanh"),
    ("pass", "parametrizations.weight_norm(m.conv).parametrizations.weight.original0.data.add_(1)"),
    ("pass", "replace(nn.SiLU, 'forward', lambda _, x: x.cos())"),
    ("pass", "replace(nn.BatchNorm2d, 'eps', property(lambda _: 0.5))"),
    ("pass", "replace(code.F, 'silu', lambda x, inplace: x.cos())"),
    ("pass", "replace(code.Inner, 'twice', code.Inner.thrice)"),
    ("pass", "replace(code.Inner.twice, '__code__', code.Inner.thrice.__code__)"),
    ("y = y * gain", "replace(code.Inner.forward, '__defaults__', (3.0,))"),
    ("y = y * self.gain", "m.gain = 3.0"),
    ("y = y * self.gains[0]", "m.gains[0] = 3.0"),
    ("y = y * self.size[1]", "m.size = None; m.size = torch.Size([1, 3])"),
    ("y = y * self.named.get('gain')", "m.named['gain'] = 3.0"),
    ("y = y * self.factor", "replace(code.Inner, 'factor', 3.0)"),
    ("y = y * self.factor", "m.factor = 3.0"),
    ("y = y * getattr(self, 'absent', 2)", "m.absent = 3"),
    ("y = y * GAIN", "replace(code, 'GAIN', 3.0)"),
    ("y = y * SETTINGS.gain", "replace(code.SETTINGS, 'gain', 3.0)"),
    ("y = y * max(1, 2)", "replace(code, 'max', min)"),
    ("y = y + halve(x)", "replace(code, 'GAIN', 3.0)"),
    ("y = y + halve(x)", "replace(code, 'halve', torch.cos)"),
    ("y = self.act(y)", "m.act = torch.cos"),
    ("y = self.way(y)", "m.way = None; m.way = m.tail[1].forward"),
    ("y = y.sin()", "replace(torch.Tensor, 'sin', torch.Tensor.cos)"),
    ("y = y * the_gain()", "replace(code, 'GAIN', 3.0)"),
    ("y = self.leaky(y)", "m.leaky.keywords['negative_slope'] = 0.5"),
    ("y = self.pool(y)", "m.pool.divisor_override = 2"),
    ("y = self.pool(y)", "replace(code.F, 'avg_pool2d', lambda x, *_: x.cos())"),
    ("y = F.gelu(y)", "replace(code.F, 'gelu', torch.cos)"),
    ("z = [y]; z[0] = x; z.append(y); y = torch.cat(z)", "m.eval()"),
    ("for i, (k, _) in enumerate(list(zip(self.gains, [0]))): y = y * k + i", "m.gains[0] = 3.0"),
    ("y = y * [GAIN for _ in range(2)][1]", "replace(code, 'GAIN', 3.0)"),
    (
        "y = y * {k: v for k, v in self.named.items() if k in {'gain'}}['gain']",
        "m.named['gain'] = 3",
    ),
    ("y = y * self.named.copy().pop('gain')", "m.named['gain'] = 3.0"),
    ("y = y * (2 + ('a' in self.names))", "m.names.add('a')"),
    ("y = y / y.norm(dim=1, keepdim=True).add(1)", "m.eval()"),
    ("y = y[:, self.order]", "m.order.fill_(1)"),
    ("y = y + torch.ones(1) / 3", "replace_default_dtype(torch.float64)"),
]
# What no routine may repeat, and a change that would show it.
IMPURE = [
    ("y = y * TABLE[0]", "replace(code, 'TABLE', code.TABLE); code.TABLE[0] = 3.0"),
    ("y = y * next_gain()", "pass"),
    ("y = y * initial_seed()", "pass"),
    ("y = y * ONES.shape[1]", "code.ONES.resize_(4, 2, 1)"),
    ("y = y * self.options.gain", "m.options.gain = 3.0"),
    ("y = y * int(self.number)", "m.number.fill_(3)"),
    ("y = y * torch.ones(self.number).shape[0]", "m.number.fill_(3)"),
    ("y = y * y[y > 1].shape[0]", "m.conv.bias.data.add_(1)"),
    ("y = y * 2 if y.mean() > self.number else y", "m.number.fill_(-9)"),
    ("y = y * self.bn.num_batches_tracked", "pass"),
    ("y = y * getattr(self.conv.bias, 'tag', 2)", "m.conv.bias.tag = 3"),
    ("y = y * 2 if self.conv.bias.grad is None else y", "pass"),
    ("y = y * 2 if self.number._version > 3 else y", "for _ in 'four': m.number.fill_(3)"),
    ("self.gain += 1; y = y * self.gain", "pass"),
    ("self.gains[0] = gain * self.gains[0]; y = y * self.gains[0]", "pass"),
    ("self.gains.append(1); y = y * len(self.gains)", "pass"),
    ("y = y * torch.arange(self.number.float()).shape[0]", "m.number.fill_(3)"),
    ("y = y * torch.where(y > 1)[0].shape[0]", "m.conv.bias.data.add_(1)"),
    ("with torch.no_grad(): y = y * 2", "pass"),
]


def warmed(model, x):
    patched = hybridops.patch(copy.deepcopy(model))
    for _ in range(ROUTINE):
        step(patched, x), step(model, x)
    return patched


def data(shape=(3, 4, 5, 5)):
    return torch.randn(shape, dtype=torch.float64)


def inner(tmp_path, statement="pass"):
    code = load(tmp_path / "written.py", SOURCE.format(statement))
    return code, stirred(code.Inner()).double()


@pytest.fixture
def small_is_large(monkeypatch):
    for module in (convolutions, products, fork, squeezing):
        monkeypatch.setattr(module, "_LEAST", 1)
    monkeypatch.setattr(expression, "_WORTH_A_KERNEL", 1)


class InTurn(nn.ModuleList):
    """It is not pure, so each block has its own routine, and an op waits between them."""

    def forward(self, x):
        self.is_pure = False
        x = self[0](x)
        return self[1](x) + x


def mobile_block():
    efficientnet = pytest.importorskip("torchvision.models.efficientnet")
    return efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.2, nn.BatchNorm2d)


def convnext_block():
    return pytest.importorskip("torchvision.models.convnext").CNBlock(8, 0.5, 0.2)


@pytest.mark.usefixtures("kernels", "small_is_large")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "block",
    [Block, *(pytest.param(each, marks=SLOW_HERE) for each in (mobile_block, convnext_block))],
)
def test_on_the_kernels(followed, monkeypatch, block, training):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model = stirred(InTurn([block(), block()])).to(DEVICE, memory_format=torch.channels_last)
    x = lay_out(sample((2, 8, 4, 4)), "channels_last")
    autocast = torch.autocast(DEVICE, torch.float16, cache_enabled=False)
    with torch.set_grad_enabled(training), autocast:
        assert_routines_keep(model.train(training), x, steps=ROUTINE + 2)
    assert type(model[0]).__name__ in followed


@pytest.mark.usefixtures("fusing_anywhere", "followed")
class TestOnPyTorchsOps:
    def test_a_routine_runs_no_frame_and_counts_all_batches_at_once(self, monkeypatch):
        model, x = nn.Sequential(Block(), Block(projects=True)).double(), data((2, 8, 3, 3))
        patched = warmed(model, x)
        monkeypatch.delattr(Frame, "call")
        torch.testing.assert_close(step(patched, x), step(model, x))
        assert "aten::_foreach_add_" in ops_of(patched, x.requires_grad_().clone())

    @pytest.mark.parametrize(("statement", "change"), CHANGES + IMPURE)
    def test_a_change_takes_effect_at_once(
        self, tmp_path, monkeypatch, followed, statement, change
    ):
        code, model = inner(tmp_path, statement.replace("del_", "pass"))
        if statement == "del_":  # which leaves its layers in an OrderedDict
            del model.tail[2]
        patched = warmed(model, x := data())
        assert ("Inner" in followed) == ((statement, change) in CHANGES)
        with contextlib.ExitStack() as undo:
            undo.callback(torch.set_default_dtype, torch.float32)
            names = globals() | {"code": code, "undo": undo, "parametrizations": parametrizations}
            names["replace"] = functools.partial(monkeypatch.setattr, raising=False)
            names["replace_default_dtype"] = torch.set_default_dtype
            for each in (patched, model)[: 1 + ("m." in change)]:
                exec(change, names | {"m": each})
            for _ in range(ROUTINE):
                torch.testing.assert_close(step(patched, x), step(model, x))

    def test_each_signature_has_its_own(self, tmp_path, followed):
        _, model = inner(tmp_path, "y = y.reshape(x.shape[0], 4, -1) * gain")
        patched, calls = hybridops.patch(copy.deepcopy(model)), []
        for x in (data(), data((2, 4, 3, 3)), lay_out(data(), "channels_last")):
            calls += [(x, gain, training) for gain in (2.0, 3.0) for training in (True, False)]
        for x, gain, training in calls * ROUTINE:
            results = (step(each.train(training), x, gain) for each in (patched, model))
            torch.testing.assert_close(*results)
        assert followed.count("Inner") == len(calls)

    def test_arguments_that_come_to_share_memory(self, tmp_path):
        _, model = inner(tmp_path, "z = self.bn(x); gain.mul_(2); y = y + z")
        patched = hybridops.patch(copy.deepcopy(model))
        for shares in [False] * ROUTINE + [True]:
            given, results = data(), []
            for each in (patched, model):
                x = given.clone()
                with torch.no_grad():
                    results.append(each.eval()(x, x[:] if shares else x.clone()))
            torch.testing.assert_close(*results)

    @pytest.mark.parametrize("items", ["gain", "self.gains"])
    @pytest.mark.parametrize("store", ["z[0] = y.detach()", "z.pop(); z.append(y.detach())"])
    def test_a_list_gets_each_result(self, tmp_path, items, store):
        _, model = inner(tmp_path, f"z = {items}; {store}")
        patched, due, found = hybridops.patch(copy.deepcopy(model)), [None], [None]
        for x in data((2 * ROUTINE, 3, 4, 5, 5)):
            step(patched, x, found), step(model, x, due)
            torch.testing.assert_close((found, patched.gains), (due, model.gains))

    @pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
    @pytest.mark.parametrize("items", ["gain", "self.gains"])
    def test_a_dict_gets_each_result(self, tmp_path, items, kind):
        _, model = inner(tmp_path, f"z = {items}; z['last'] = y.detach()")
        model.gains, due, found = kind(), kind(), kind()
        patched = hybridops.patch(copy.deepcopy(model))
        for x in data((2 * ROUTINE, 3, 4, 5, 5)):
            step(patched, x, found), step(model, x, due)
            torch.testing.assert_close((found, patched.gains), (due, model.gains))

    def test_a_layer_that_is_called_twice_counts_twice(self, tmp_path, followed):
        _, model = inner(tmp_path, "y = self.bn(y).relu()")
        assert warmed(model, data()).bn.num_batches_tracked == 2 * ROUTINE
        assert followed == ["Inner"]

    def test_an_error_leaves_the_counts_of_the_layers_that_ran(self, tmp_path, followed):
        def refuse(tensor):
            if tensor.shape == (3, 100):
                raise torch.OutOfMemoryError
            return tensor

        _, model = inner(tmp_path, "z = y.flatten(1).sin(); y = self.bn(y)")
        patched = warmed(model, x := data())
        hooks = torch.autograd.graph.saved_tensors_hooks(refuse, lambda tensor: tensor)
        with pytest.raises(torch.OutOfMemoryError), hooks:
            patched(x.requires_grad_().clone())
        assert followed == ["Inner"] * 2
        assert patched.bn.num_batches_tracked == 2 * ROUTINE + 1

    @pytest.mark.parametrize(
        "watcher", ["debugger", "monitor", "anomaly", "device", "checkpoint", "report"]
    )
    def test_what_could_tell_gets_the_code(self, tmp_path, followed, watcher):
        patched, x = warmed(inner(tmp_path)[1], data()), data().requires_grad_().clone()
        followed.clear()
        with contextlib.ExitStack() as stack:
            if watcher == "debugger":
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(lambda *_: None)
            elif watcher == "monitor":
                monitoring = getattr(sys, "monitoring", None) or pytest.skip("needs Python 3.12")
                monitoring.use_tool_id(monitoring.DEBUGGER_ID, "a debugger")
                stack.callback(monitoring.free_tool_id, monitoring.DEBUGGER_ID)
            elif watcher == "anomaly":
                stack.enter_context(torch.autograd.set_detect_anomaly(True))
            elif watcher == "device":
                stack.enter_context(torch.device("cpu"))
            elif watcher == "checkpoint":
                patched = functools.partial(checkpoint, patched, use_reentrant=False)
            else:
                patched = functools.partial(hybridops.patch_report, patched)
            patched(x)
        assert not followed

    def test_unknown_code_does_not_meet_the_listener(self, tmp_path):
        code, model = inner(tmp_path, "random.note(torch.overrides.has_torch_function((x,)))")
        code.random = type("Notes", (), {"note": (notes := []).append})
        warmed(model, data())
        assert notes == [False] * 2 * ROUTINE

    def test_nothing_is_kept_alive(self, tmp_path, followed):
        patched = warmed(inner(tmp_path, "y = self.way(y)")[1], x := data())
        held = [*map(weakref.ref, (x, *patched.modules(), *patched.parameters()))]
        assert followed
        del patched, x
        gc.collect()
        assert not [each() for each in held if each() is not None]

    def test_a_tensor_ends_after_its_last_use(self, tmp_path, followed):
        """That holds while the routine is being written, too."""
        made, alive = [], []

        def pack(tensor):
            if tensor.shape == (3, 100):
                alive.append(sum(each() is not None for each in made))
                made.append(weakref.ref(tensor))

        _, model = inner(tmp_path, "z = y.flatten(1); " + "z = z.sin(); " * 4)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
            patched = hybridops.patch(model)
            for _ in range(ROUTINE):
                patched(data())
        assert followed == ["Inner"]
        assert max(alive) <= 1

    def test_ever_new_attributes_take_bounded_memory(self, tmp_path, monkeypatch):
        monkeypatch.setattr(memory, "_MAX_CALLS", 8)
        patched = hybridops.patch(inner(tmp_path)[1])
        for patched.gain in range(30):
            patched(data())
        assert len(memory.known) <= 8
        assert memory.Routine in map(type, memory.known.values())


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.conv(x) + x


class Stream(Reading):
    """Its float32 sum still waits as it enters the block."""

    def __init__(self):
        super().__init__()
        self.block = Reading()

    def forward(self, x):
        self.is_pure = False
        return self.block(self.conv(x) + x)


@pytest.mark.usefixtures("fusing_anywhere")
@pytest.mark.parametrize("differentiates", [False, True])
def test_an_input_with_two_readers_keeps_its_precision(followed, differentiates):
    with torch.autocast("cpu", cache_enabled=False), torch.set_grad_enabled(differentiates):
        assert_routines_keep(Stream(), data().float(), steps=ROUTINE + 3)
    assert "Reading" in followed


READS_TWICE, OPTIONS = False, types.SimpleNamespace(reads_twice=False)


class ByGlobal(Reading):
    def forward(self, x):
        if READS_TWICE:
            return self.conv(x) + x
        return self.conv(x)


class ByObject(Reading):
    def forward(self, x):
        if OPTIONS.reads_twice:
            return self.conv(x) + x
        return self.conv(x)


@pytest.mark.usefixtures("fusing_anywhere", "followed")
@pytest.mark.parametrize("calls", range(1, ROUTINE + 4))
@pytest.mark.parametrize("block", [ByGlobal, ByObject])
def test_an_input_that_gains_a_reader_is_no_longer_narrowed(monkeypatch, block, calls):
    model, x = Stream(), data().float()
    model.block = block()
    with torch.autocast("cpu", cache_enabled=False):
        patched = assert_routines_keep(model, x, steps=calls)
        monkeypatch.setitem(globals(), "READS_TWICE", True)
        monkeypatch.setattr(OPTIONS, "reads_twice", True)
        assert step(patched, x)[0][0].dtype == model(x).dtype == torch.float32


def torchvision_model(name, **options):
    model = pytest.importorskip("torchvision").models.get_model(name, num_classes=3, **options)
    return model, data((2, 3, 32, 32))


def timm_model(name, **options):
    model = pytest.importorskip("timm").create_model(name, drop_path_rate=0.2, **options)
    return model, data((2, 3, 32, 32))


def detection_body():
    models = pytest.importorskip("torchvision").models
    options = {"norm_layer": pytest.importorskip("torchvision.ops").FrozenBatchNorm2d}
    body = models.resnet._resnet(models.resnet.BasicBlock, [2, 2, 1, 1], None, False, **options)
    return models._utils.IntermediateLayerGetter(body, {"layer2": "0"}), data((2, 3, 32, 32))


def diffusion_transformer():
    model, given, _ = dit()
    return model, *given.values()


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 8], "norm_num_groups": 2, "layers_per_block": 1}
    model = pytest.importorskip("diffusers").UNet2DModel(**blocks, **sizes)
    return model, data((2, 3, 8, 8)), torch.tensor([3, 4])


def conditional_unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 4}
    model = pytest.importorskip("diffusers").UNet2DConditionModel(**blocks, **sizes)
    return model, data((2, 4, 4, 4)), torch.tensor([3, 4]), torch.randn(2, 3, 4)


@pytest.mark.usefixtures("fusing_anywhere", "small_is_large")
@pytest.mark.parametrize("mode", ["training", "autocast", "inference"])
@pytest.mark.parametrize(
    ("make", "repeated"),
    [
        (functools.partial(torchvision_model, "mobilenet_v3_small"), "MobileNetV3"),
        (functools.partial(timm_model, "test_efficientnet"), "EfficientNet"),
        (functools.partial(timm_model, "test_convnext"), "ConvNeXt"),
        (functools.partial(timm_model, "test_vit", img_size=32, depth=2), "Sequential"),
        (functools.partial(timm_model, "seresnet18"), "ResNet"),
        (detection_body, "Sequential"),
        (unet, "UNetMidBlock2D"),
        (conditional_unet, "CrossAttnDownBlock2D"),
        (diffusion_transformer, "BasicTransformerBlock"),
    ],
    ids=[
        "mobilenet",
        "efficientnet",
        "convnext",
        "vit",
        "se-resnet",
        "detection",
        "unet",
        "sd",
        "dit",
    ],
)
def test_the_usual_libraries(followed, make, repeated, mode):
    model, x, *others = make()
    model = model.to(memory_format=torch.channels_last).train(mode != "inference")
    modes = {"autocast": torch.autocast("cpu", cache_enabled=False), "inference": torch.no_grad()}
    with modes.get(mode, contextlib.nullcontext()):
        assert_routines_keep(model, lay_out(x.float(), "channels_last"), *others, steps=7)
    assert repeated in followed
