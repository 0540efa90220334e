"""DepthwiseSeparableBlock1d beside the plain PyTorch model."""

import copy

import pytest
import torch
import torch.nn.functional as F

import hybridops
from hybridops.nn import DepthwiseSeparableBlock1d
from parity import DEVICE, DTYPES, LAYOUTS, assert_accurate, assert_ran, run_python, sample
from test_conv_block import assert_same, step

pytestmark = [
    pytest.mark.usefixtures("full_precision"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


class Plain(torch.nn.Module):
    def __init__(self, channels, wide, width):
        super().__init__()
        self.pointwise = torch.nn.Conv1d(channels, wide, 1)
        self.depthwise = torch.nn.Conv1d(wide, wide, width, padding="same", groups=wide)
        self.project_back = torch.nn.Conv1d(wide, channels, 1)

    def forward(self, x):
        return x + self.project_back(F.gelu(self.depthwise(self.pointwise(x))))


def pair(channels=8, dtype=torch.float32):
    plain, block = (kind(channels, 2 * channels, 4) for kind in (Plain, DepthwiseSeparableBlock1d))
    block.load_state_dict(plain.state_dict(), strict=True)
    return block.to(DEVICE, dtype), plain.to(DEVICE, dtype)


@pytest.mark.options(dtype=DTYPES, layout=LAYOUTS, autocast=[False, True])
def test_parity(backend, launches, case):
    dtype = torch.float32 if case["autocast"] else case["dtype"]
    (block, plain), x = pair(dtype=dtype), sample((2, 8, 24), dtype, case["layout"])
    exact = step(copy.deepcopy(plain).double(), x.double())
    narrow = torch.float16 if case["dtype"] == torch.float16 else torch.bfloat16
    with torch.autocast(DEVICE, narrow, enabled=case["autocast"]):
        ours, stock = step(block, x), step(plain, x)
    for name, result in ours.items():
        assert result.dtype == stock[name].dtype
        assert_accurate(result, stock[name], exact[name], name)
    assert ours["y"].stride() == x.stride()
    assert_ran(launches, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tf32_is_as_accurate_as_torchs(backend, monkeypatch, layout):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    (block, plain), x = pair(128), sample((8, 128, 512), layout=layout)
    exact = step(copy.deepcopy(plain).double(), x.double())
    ours, stock = step(block, x), step(plain, x)
    for name, result in ours.items():
        assert_accurate(result, stock[name], exact[name], name)


def test_training_keeps_two_expanded_tensors(backend):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        pair()[0](sample((2, 8, 24)).requires_grad_())
    assert [size for size in kept if size > 2 * 8 * 24] == [2 * 16 * 24] * 2


def test_a_hook_is_never_passed_over():
    models, x = pair(), sample((2, 8, 24))
    for model in models:
        model.depthwise.register_forward_hook(lambda _, __, y: -y)
    assert_same(*(step(model, x) for model in models))
    with hybridops.use_backend("triton"), pytest.raises(RuntimeError, match="depthwise has hooks"):
        models[0](x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.xdist_group("compiled blocks")
@pytest.mark.slow_on_a_gpu
def test_full_graph_and_export(launches, layout):
    torch.compiler.reset()
    (block, plain), name = pair(), "auto" if DEVICE == "cuda" else "triton"

    def whole(x):
        return hybridops.linear(block(x), x[0], activation="relu")

    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(whole, fullgraph=True, dynamic=True, backend=compiler)
    with hybridops.use_backend(name):
        for length in (24, 32):
            x = sample((2, 8, length), layout=layout)
            expected = step(plain, x, lambda x: F.relu(F.linear(plain(x), x[0])))
            assert_same(step(block, x, compiled), expected)
        assert_ran(launches, name)
        program = torch.export.export(block, (x,))
        assert "hybridops.depthwise" in str(program.graph)
        assert_same(step(program.module(), x), step(plain, x))


CAPTURE = """
import torch
from test_separable_block import assert_same, pair, sample, step
torch.backends.cudnn.allow_tf32 = False
(block, plain), x, graph = pair(), sample((2, 8, 24)), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = step(block, x)
x.normal_()
graph.replay()
assert_same(captured, step(plain, x))
print("same")
"""


@pytest.mark.gpu
@pytest.mark.long
def test_a_process_whose_first_product_is_inside_a_capture():
    assert run_python(CAPTURE, HYBRIDOPS_AUTOTUNE=1).split() == ["same"]
