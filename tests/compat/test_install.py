"""`install`, and the models of transformers that it serves. Each case has a process of its own."""

import pytest
import torch

from parity import ROOT, output_of, run_python, start_python

OURS = "from hybridops.compat import causal_conv1d as ours\n"


def test_the_package_is_found_by_every_means():
    run_python(
        OURS
        + """
import importlib.metadata, importlib.util
assert ours.install() and ours.install()
import causal_conv1d
import causal_conv1d.causal_conv1d_interface
from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
assert causal_conv1d.causal_conv1d_interface.causal_conv1d_fn is ours.causal_conv1d_fn
assert causal_conv1d_varlen_states is ours.causal_conv1d_varlen_states
from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref, causal_conv1d_update_ref
from causal_conv1d.cpp_functions import (
    causal_conv1d_bwd_function, causal_conv1d_fwd_function, causal_conv1d_update_function
)
assert importlib.util.find_spec("causal_conv1d")
assert importlib.metadata.version("causal-conv1d") == causal_conv1d.__version__ == "1.7.0"
assert importlib.metadata.packages_distributions()["causal_conv1d"] == ["causal_conv1d"]
"""
    )


def test_a_real_installation_stays_unless_forced_and_a_late_call_says_so(tmp_path):
    (tmp_path / "causal_conv1d.py").write_text("def causal_conv1d_fn(): pass")
    (tmp_path / "early_model.py").write_text("from causal_conv1d import causal_conv1d_fn")
    run_python(
        OURS
        + f"""
import sys, pytest
sys.path.insert(0, {str(tmp_path)!r})
assert not ours.install()
import early_model
assert not ours.install() and early_model.causal_conv1d_fn is not ours.causal_conv1d_fn
with pytest.warns(RuntimeWarning, match="too late for early_model, which"):
    assert ours.install(force=True)
import causal_conv1d
assert causal_conv1d is ours
"""
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mamba2", "lfm2", "qwen3_next"])
def test_language_models_train_and_generate_as_stock(tmp_path, name):
    pytest.importorskip(f"transformers.models.{name}")
    script = str(ROOT / "tests/support/language_models.py")
    for each in [
        start_python(script, name, side, str(tmp_path / side)) for side in ("stock", "ours")
    ]:
        output_of(each)
    stock, ours = (torch.load(tmp_path / side) for side in ("stock", "ours"))
    assert not stock.pop("problems")
    assert {"DecodeProblem"} < ours.pop("problems")
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4)
