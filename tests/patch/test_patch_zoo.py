"""`patch` on torchvision's classifiers, and on a small model of each of timm's families.

Each fused op runs its composition in float64, so that any difference is a fault of `patch`. The
default suite takes a sample.
"""

import importlib.util
import re

import pytest
import torch

from hybridops._ops.convolution import rules as convolution_rules
from hybridops._ops.gemm import rules as gemm_rules
from hybridops._ops.scale_shift import expression, squeezing
from patching import ROUTINE, assert_patch_keeps, stirred

pytestmark = pytest.mark.portable
SAMPLE = {"shufflenet_v2_x0_5", "squeezenet1_1", "ghostnet", "edgenext"}
# The smallest side, for those of torchvision's models that need more than 64.
SIDES = {"inception_v3": 299, "maxvit_t": 224, "vit_h_14": 70}


def cases(package, names):
    if importlib.util.find_spec(package) is None:
        return []
    found = names(importlib.import_module(package))
    return [pytest.param(each, marks=[] if each in SAMPLE else pytest.mark.full) for each in found]


@pytest.fixture(autouse=True)
def _as_if_large(fusing_anywhere, host_runtime, monkeypatch):
    """Rules that wait for large tensors take these small ones."""
    for module, name in (
        *((gemm_rules, "_LEAST"), (gemm_rules, "_LEAST_ALONE"), (convolution_rules, "_LEAST")),
        *((squeezing, "_LEAST"), (expression, "_WORTH_A_KERNEL")),
    ):
        monkeypatch.setattr(module, name, 64)


def size_of(build):
    with torch.device("meta"):
        return sum(each.numel() for each in build().parameters())


def shorten(model):
    """A stack of like blocks keeps its first two, so that the largest models fit in memory."""
    kinds = torch.nn.Sequential | torch.nn.ModuleList
    for stack in [each for each in model.modules() if isinstance(each, kinds)]:
        shapes = {tuple(each.shape for each in block.parameters()) for block in [*stack][1:]}
        while len(shapes) == 1 and len(stack) > 2 and () not in shapes:
            del stack[-1]


def check(model, side):
    if sum(each.numel() for each in model.parameters()) > 30e6:
        shorten(model)
    x = torch.randn(2, 3, side, side, dtype=torch.float64)
    patched = assert_patch_keeps(stirred(model).double(), x, rtol=1e-5, atol=1e-6)
    # Some rules hold only in channels-last inference. The last call has routines, and a new input.
    x = x.contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        due = model.eval()(x)
        for _ in range(ROUTINE):
            torch.testing.assert_close(patched.eval()(x), due, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(patched(-x), model(-x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", cases("torchvision", lambda t: t.models.list_models(t.models)))
def test_torchvision(name):
    from torchvision.models import get_model

    side = SIDES.get(name, 64)
    options = {"image_size": side} if name.startswith("vit") else {}
    options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    check(get_model(name, num_classes=10, **options), side)


@pytest.mark.parametrize("family", cases("timm", lambda timm: timm.list_modules()))
def test_timm(family):
    import timm

    names = timm.list_models(module=family)
    names = ([name for name in names if re.search("atto|pico|nano|tiny|small", name)] or names)[:8]
    name = min(names, key=lambda name: size_of(lambda: timm.create_model(name)))
    model = timm.create_model(name, num_classes=10)
    config = model.pretrained_cfg
    smallest = config.get("min_input_size") or (3, 96, 96)
    check(model, (config["input_size"] if config.get("fixed_input_size") else smallest)[-1])
