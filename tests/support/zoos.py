"""How `patch` is checked on other libraries' models, at a small size.

Each fused op runs its composition in float64, so that any difference is a fault of `patch`.
"""

import pytest
import torch

from hybridops._ops.convolution import branching, sequences
from hybridops._ops.convolution import rules as convolution_rules
from hybridops._ops.gemm import rules as gemm_rules
from hybridops._ops.scale_shift import expression, squeezing
from patching import ROUTINE, assert_patch_keeps, step, stirred

_CLOSE = {"rtol": 1e-5, "atol": 1e-6}


def sampled(names, sample):
    """The default suite takes only the sample."""
    return [pytest.param(each, marks=[] if each in sample else pytest.mark.full) for each in names]


def treat_as_large(monkeypatch):
    """Rules that wait for large tensors take these small ones."""
    for module in (gemm_rules, convolution_rules, branching, sequences, squeezing):
        monkeypatch.setattr(module, "_LEAST", 64)
    monkeypatch.setattr(gemm_rules, "_LEAST_ALONE", 64)
    monkeypatch.setattr(expression, "_WORTH_A_KERNEL", 64)


def assert_stays_right(model, shape):
    """Returns the patched copy, and an input."""
    x = torch.randn(shape, dtype=torch.float64)
    patched = assert_patch_keeps(stirred(model).double(), x, **_CLOSE)
    # Some rules hold only in channels-last, and some of those only in inference.
    if x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(step(patched, x), step(model, x), **_CLOSE)
    with torch.no_grad():
        due = model.eval()(x)
        for _ in range(ROUTINE):
            torch.testing.assert_close(patched.eval()(x), due, **_CLOSE)
        # This call has routines, and a new input.
        torch.testing.assert_close(patched(-x), model(-x), **_CLOSE)
    return patched, x
