"""Routines that reach into code which is not patched, such as an attention and its processor."""

import copy
import gc
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hybridops
from hybridops._patch.short import limit
from parity import DEVICE, lay_out, sample
from patching import ROUTINE, assert_routines_keep, load, step, stirred

SOURCE = """\
import inspect
import logging
import random
import torch
import torch.nn.functional as F
from torch import nn
GAIN, LOG = 2.0, []
PUSH, LOGGER = LOG.append, logging.getLogger("written")
def scaled(x, by=2.0, *, plus=0.0):
    return x * by * GAIN + plus
def turned(x, by=2.0, *, plus=0.0):
    return x.cos()
def making(gains):
    def closed(x):
        return x * gains[0]
    return closed
class Processor:
    factor = 2.0
    def __init__(self):
        self.gain, self.maps, self.table = 2.0, [], torch.ones(4, 1, 1)
    @property
    def computed(self):
        return len(LOG) + 1
    @staticmethod
    def fixed(x):
        return x * GAIN
    def other(self, owner, x, extra=None):
        return x.cos()
    def __call__(self, owner, x):
        {}
        return x
class Layered(Processor, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        Processor.__init__(self)
SHARED = Processor()
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.processor, self.mix = Processor(), nn.Conv2d(4, 4, 1, bias=False)
        self.gains = [2.0]
    def forward(self, x, **options):
        known = set(inspect.signature(self.processor.__call__).parameters.keys())
        y = self.processor(self, x, **{{k: v for k, v in options.items() if k in known}})
        return y * len(known)
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gn, self.attention = nn.GroupNorm(2, 4), Attention()
    def forward(self, x):
        return F.silu(self.gn(self.attention(x=self.gn(x), extra=1) + x))
CLOSED = making(GAINS := [2.0])
"""
HOOK = "lambda *given: given[-1] * 2"
# A statement of the processor `p` in the attention `a`, and a change once the routine runs.
CHANGES = [
    ("x = x * self.gain", "p.gain = 3.0"),
    ("x = x * self.factor", "p.factor = 3.0"),
    ("x = x * self.factor", "code.Processor.factor = 3.0"),
    ("x = x * self.table", "p.table = p.table + 1"),
    ("x = x * getattr(self, 'absent', 2)", "p.absent = 3"),
    ("x = x * (2 + (self is SHARED))", "a.processor = code.SHARED"),
    ("x = self.fixed(x)", "code.GAIN = 3.0"),
    ("x = self.fixed(x)", "p.fixed = torch.cos"),
    ("x = owner.mix(x)", "a.mix.weight.data.add_(1)"),
    ("x = owner.mix(x)", f"a.mix.register_forward_hook({HOOK})"),
    ("x = scaled(x)", "code.GAIN = 3.0"),
    ("x = scaled(x)", "code.scaled = code.turned"),
    ("x = scaled(x)", "code.scaled.__code__ = code.turned.__code__"),
    ("x = scaled(x)", "code.scaled.__defaults__ = (3.0,)"),
    ("x = scaled(x)", "code.scaled.__kwdefaults__['plus'] = 3.0"),
    ("x = scaled(x)", "code.scaled.__kwdefaults__ = {'plus': 3.0}"),
    ("pass", "code.Processor.__call__ = code.Processor.other"),
    ("pass", "code.Processor.__call__.__wrapped__ = code.scaled"),
    ("pass", "a.processor = lambda owner, x: x.cos()"),
    ("x = x * self.gain", "a.processor = code.Layered(); a.processor.gain = 3.0"),
    ("pass", f"a.register_forward_hook({HOOK})"),
    ("pass", "a.forward = lambda x, extra: x.cos()"),
    ("pass", "code.Attention.forward = lambda self, x, extra: x.cos()"),
]
# What no routine may repeat, and a change that would show it.
IMPURE = [
    ("self.gain += 1; x = x * self.gain", "pass"),
    ("self.maps.append(x.detach()); x = x * len(self.maps)", "pass"),
    ("z = owner.gains; old = z[0]; z[0] = x.detach(); x = x * old", "pass"),
    ("x = x * self.computed", "code.LOG.append(1)"),
    ("x = x * SHARED.gain", "code.SHARED.gain = 3.0"),
    ("x = CLOSED(x)", "code.GAINS[0] = 3.0"),
    ("PUSH(1)", "pass"),
    ("random.random()", "pass"),
    ("x = x * x.abs().mean().item()", "pass"),
    ("x = x * inspect.signature(scaled).parameters['by'].default", "code.scaled.__defaults__ = 3,"),
]


def data():
    return torch.randn(3, 4, 5, 5, dtype=torch.float64)


def outer(tmp_path, statement):
    code = load(tmp_path / "written.py", SOURCE.format(statement))
    return code, stirred(code.Outer()).double()


@pytest.mark.usefixtures("fusing_anywhere", "followed")
class TestOnPyTorchsOps:
    @pytest.mark.parametrize(("statement", "change"), CHANGES + IMPURE)
    def test_a_change_takes_effect_at_once(self, tmp_path, followed, statement, change):
        code, model = outer(tmp_path, statement)
        patched = hybridops.patch(copy.deepcopy(model))
        assert type(patched.attention) is code.Attention
        for number in range(3 * ROUTINE):
            if number == 2 * ROUTINE:
                assert ("Outer" in followed) == ((statement, change) in CHANGES)
                for each in (patched.attention, model.attention):
                    exec(change, {"code": code, "torch": torch, "a": each, "p": each.processor})
            x = data() + number
            torch.testing.assert_close(step(patched, x), step(model, x))

    def test_a_processor_that_is_a_module(self, tmp_path, followed):
        code, model = outer(tmp_path, "x = owner.mix(x) * self.gain")
        model.attention.processor = code.Layered()
        assert_routines_keep(model, data())
        assert "Outer" in followed

    def test_each_message_is_logged_from_its_own_line(self, tmp_path, caplog):
        patched = hybridops.patch(outer(tmp_path, "LOGGER.warning('hello')")[1])
        with caplog.at_level(logging.WARNING):
            for _ in range(2 * ROUTINE):
                patched(data())
        assert [each.funcName for each in caplog.records] == ["__call__"] * 2 * ROUTINE

    def test_nothing_is_kept_alive(self, tmp_path, followed):
        patched = assert_routines_keep(outer(tmp_path, "x = x * self.table")[1], data())
        processor = patched.attention.processor
        held = [*map(weakref.ref, (processor, processor.table, *patched.modules()))]
        assert followed
        del patched, processor
        gc.collect()
        assert not [each() for each in held if each() is not None]


class Attending(nn.Module):
    """One of Stable Diffusion's transformers, and one of its decoder's attentions."""

    def __init__(self):
        super().__init__()
        diffusers = pytest.importorskip("diffusers")
        self.transformer = diffusers.Transformer2DModel(
            2, 8, in_channels=16, norm_num_groups=2, cross_attention_dim=8
        )
        self.attention = diffusers.models.attention_processor.Attention(
            16,
            heads=1,
            dim_head=16,
            norm_num_groups=2,
            residual_connection=True,
            qk_norm="rms_norm",
        )

    def forward(self, x, prompt):
        y = self.transformer(x, encoder_hidden_states=prompt, return_dict=False)[0]
        return self.attention(y)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("mode", ["training", "inference", "short"])
def test_the_attention_of_diffusers_on_the_kernels(followed, monkeypatch, mode):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(limit, "_LEAST", (1000 * (mode == "short"),) * 2)
    model = stirred(Attending()).to(DEVICE, memory_format=torch.channels_last)
    x, prompt = lay_out(sample((2, 16, 2, 2)), "channels_last"), sample((2, 3, 8))
    with torch.set_grad_enabled(mode == "training"), sdpa_kernel(SDPBackend.MATH):
        assert_routines_keep(model.train(mode == "training"), x, prompt.detach())
    assert "Attending" in followed
