"""`patch` beside other libraries' pipelines and hooks, in either order."""

import copy
import functools
import types

import pytest
import torch
from torch import nn

import hybridops
from parity import DEVICE
from routines import assert_as_stock, gradients

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="its models are on the CPU"),
    pytest.mark.usefixtures("kernels"),
]
either_order = pytest.mark.parametrize("patches_first", [True, False])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


def data():
    return torch.linspace(-1, 1, 128).view(2, 4, 4, 4).sin()


def fusions(model, *inputs, **options):
    sites = hybridops.patch_report(model, *inputs, **options).sites
    return [(site.name, site.kernel, site.fused) for site in sites if site.op.endswith("norm")]


def in_order(patches_first, model, hook):
    model = hook(hybridops.patch(model) if patches_first else model) or model
    return model if patches_first else hybridops.patch(model)


def small_unet():
    return pytest.importorskip("diffusers").UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )


def test_a_pipeline():
    def draw():
        return pipeline(**options, generator=torch.Generator().manual_seed(0)).images

    diffusers, options = pytest.importorskip("diffusers"), {"num_inference_steps": 1}
    pipeline = diffusers.DDPMPipeline(small_unet(), diffusers.DDPMScheduler())
    options["output_type"] = "np"
    expected = draw()
    assert hybridops.patch(pipeline) is pipeline
    torch.testing.assert_close(draw(), expected, atol=1e-4, rtol=1e-4)
    assert ("unet.conv_norm_out", True, ("silu",)) in fusions(pipeline, **options)
    assert hybridops.unpatch(pipeline) is pipeline
    assert not any(kernel for _, kernel, _ in fusions(pipeline, **options))


@pytest.mark.parametrize(
    "hold", [lambda m: [m, m], lambda m: {"a": (m,)}, lambda m: types.SimpleNamespace(n=1, net=m)]
)
def test_anything_that_holds_modules(hold):
    holder = hold(block := Block())
    assert hybridops.patch(holder) is holder
    assert fusions(block, data()) == [("norm", True, ("add", "relu"))]
    hybridops.unpatch(holder)
    assert fusions(block, data()) == [("norm", False, ())]


@either_order
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading(patches_first, level):
    def offload(model):
        hooks = pytest.importorskip("diffusers.hooks")
        hooks.apply_group_offloading(model, "cpu", "cpu", level, num_blocks_per_group=1)

    model, inputs = small_unet().eval(), (torch.randn(1, 3, 8, 8), 5)
    expected, unhooked = model(*inputs).sample, hybridops.patch(copy.deepcopy(model))
    in_order(patches_first, model, offload)
    torch.testing.assert_close(model(*inputs).sample, expected, atol=1e-4, rtol=1e-4)
    found, best = (fusions(each, *inputs) for each in (model, unhooked))
    assert {each[:2] for each in found} == {each[:2] for each in best}
    # Nothing is fused across the hook that each leaf has.
    assert level == "leaf_level" or {e for e in best if "resnets" in e[0]} <= set(found)


@either_order
def test_accelerates_prepare_and_then_unpatch(patches_first):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, mixed_precision="bf16")
    plain = accelerator.prepare(copy.deepcopy(block := Block()))
    model = in_order(patches_first, block, accelerator.prepare)
    assert fusions(model, data().bfloat16())[0][2][:2] == ("add", "relu")
    (site,) = hybridops.patch_report(hybridops.unpatch(model), data()).sites
    assert (site.kernel, site.reason) == (False, "the model is not patched")
    assert torch.equal(model(data()), plain(data()))


@either_order
def test_accelerates_hooks(patches_first):
    hooks, block = pytest.importorskip("accelerate.hooks"), Block()
    expected = block(data())
    in_order(patches_first, block, lambda m: hooks.add_hook_to_module(m, hooks.ModelHook()))
    for _ in range(2):
        assert fusions(block, data()) == [("norm", True, ("add", "relu"))]
        torch.testing.assert_close(block(data()), expected)
        hooks.remove_hook_from_module(block)


def test_a_wrapper_still_runs():
    def wrap(forward):
        return functools.wraps(forward)(lambda x: 2 * forward(x))

    wrapped, replaced = Block(), Block()
    expected = 2 * wrapped(data())
    wrapped.forward, replaced.forward = wrap(wrapped.forward), wrap(wrapped.forward)
    hybridops.patch([wrapped, replaced])
    assert fusions(wrapped, data()) == [("norm", True, ("add", "relu"))]
    for model in (wrapped, replaced):
        torch.testing.assert_close(model(data()), expected)


def test_a_norm_that_gets_a_hook_later_keeps_its_kernel():
    seen, block = [], hybridops.patch(Block())
    block.norm.register_forward_hook(lambda _, inputs, y: seen.append((inputs[0], y.clone())))
    assert fusions(block, data()) == [("norm", True, ())]
    torch.testing.assert_close(seen[0][1], torch.group_norm(seen[0][0], 2))
    assert type(hybridops.unpatch(block).norm) is nn.GroupNorm


def test_the_report_opens_with_a_summary_and_groups_like_sites():
    model = hybridops.patch(nn.Sequential(nn.Sequential(*(Block() for _ in range(12)))))
    model.append(nn.PReLU())
    report = hybridops.patch_report(model, data())
    assert report.others == (("Conv2d", 12), ("PReLU", 1))
    summary, _, *like, others, _, _, left = str(report).splitlines()
    assert summary == "12 fused, 0 alone on a kernel, 0 not ours"
    assert like[0].split()[:5] == ["*.*.norm", "11", "bias", "+", "group_norm"]
    assert others == "On PyTorch: 12 Conv2d, 1 PReLU"
    assert left.startswith("PyTorch's ops in those graphs: 12 convolution")


def test_a_cache_that_looks_blocks_up_by_their_class(programs):
    diffusers = pytest.importorskip("diffusers")

    def make():
        widths = {"attention_head_dim": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}
        counts = {"num_layers": 2, "num_single_layers": 1, "num_attention_heads": 1}
        return diffusers.FluxTransformer2DModel(1, 4, axes_dims_rope=[2, 2, 4], **widths, **counts)

    @torch.no_grad()
    def denoise(model):
        model.eval().enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
        inputs = [*map(torch.randn, [(1, 3, 4), (1, 2, 8), (1, 8), 1, (3, 3), (2, 3)])]
        with model.cache_context("cond"):
            return [model(*inputs).sample for _ in range(2)]

    assert_as_stock(denoise, make)
    assert programs


def language_model(family, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generate_and_a_loss_beside_the_cache(programs, family):
    def using(model):
        ids = torch.arange(3, 11).view(2, 4)
        found = model(ids, labels=ids)
        yield torch.autograd.grad(found.loss, [found.logits, found.past_key_values.layers[0].keys])
        yield model.eval().generate(ids, max_new_tokens=4, do_sample=False, pad_token_id=0)

    assert_as_stock(using, lambda: language_model(family))
    assert len(programs) > 3


@pytest.mark.long
@pytest.mark.parametrize("end", ["a checkpoint", "many blocks"])
def test_the_loss_of_a_lora_model_is_fused_after_its_graph_ends(programs, monkeypatch, end):
    peft, ids = pytest.importorskip("peft"), torch.arange(3, 11, device=DEVICE).view(2, 4)
    monkeypatch.setattr("hybridops._graph.rewrites.heads._LEAST", 0)
    if end == "many blocks":
        monkeypatch.setattr("hybridops._patch.cases._VOCABULARY", 32)
        monkeypatch.setattr("hybridops._patch.cases._DEEP", 4)

    def make():
        model = language_model("llama", num_hidden_layers=4 if end == "many blocks" else 2)
        if end == "a checkpoint":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        options = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(**options)).train()

    def using(model):
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        yield loss, gradients(model)

    assert_as_stock(using, make)
    model = hybridops.patch(make().to(DEVICE))
    report = hybridops.patch_report(model, input_ids=ids, labels=ids, use_cache=False)
    assert "linear_cross_entropy" in {each.op for each in report.sites}


@either_order
def test_accelerates_offloading(patches_first, programs):
    accelerate, model = pytest.importorskip("accelerate"), nn.Sequential(Block(), Block()).eval()
    expected = model(data())
    in_order(patches_first, model, lambda m: accelerate.cpu_offload(m, torch.device("cpu")))
    for _ in range(2):
        torch.testing.assert_close(model(data()), expected, atol=1e-4, rtol=1e-4)
    assert programs
