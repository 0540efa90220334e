"""`patch` on torchvision's classifiers, and on a small model of each of timm's families."""

import importlib.util
import re

import pytest
import torch

from zoos import assert_stays_right, sampled

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.usefixtures("full_precision")]
SAMPLE = {"shufflenet_v2_x0_5", "squeezenet1_1", "ghostnet", "edgenext"}
# The smallest side, for those of torchvision's models that need more than 64.
SIDES = {"inception_v3": 299, "maxvit_t": 224, "vit_h_14": 70}


def cases(package, names):
    if importlib.util.find_spec(package) is None:
        return []
    return sampled(names(importlib.import_module(package)), SAMPLE)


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


def check(model, side, programs):
    if sum(each.numel() for each in model.parameters()) > 30e6:
        shorten(model)
    assert_stays_right(model, (2, 3, side, side))
    assert programs


@pytest.mark.parametrize("name", cases("torchvision", lambda t: t.models.list_models(t.models)))
def test_torchvision(programs, name):
    from torchvision.models import get_model

    side = SIDES.get(name, 64)
    options = {"image_size": side} if name.startswith("vit") else {}
    options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    check(get_model(name, num_classes=10, **options), side, programs)


@pytest.mark.parametrize("family", cases("timm", lambda timm: timm.list_modules()))
def test_timm(programs, family):
    import timm

    names = timm.list_models(module=family)
    names = ([name for name in names if re.search("atto|pico|nano|tiny|small", name)] or names)[:8]
    name = min(names, key=lambda name: size_of(lambda: timm.create_model(name)))
    model = timm.create_model(name, num_classes=10)
    config = model.pretrained_cfg
    smallest = config.get("min_input_size") or (3, 96, 96)
    check(
        model, (config["input_size"] if config.get("fixed_input_size") else smallest)[-1], programs
    )
