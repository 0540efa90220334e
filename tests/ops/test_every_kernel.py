"""Every kind of CUDA kernel is right, and free of races as far as repeating it can tell."""

import pytest
import torch

import every_kernel
from hybridops._runtime import backends
from parity import GPUS


def test_the_cases_have_every_form_of_a_norm():
    small = GPUS[1]._replace(multiprocessors=3)
    plans = (backends.plan(*case, small) for case in every_kernel.cases(GPUS[1]))
    traits = {trait for plan in plans for trait in every_kernel.traits_of(plan)}
    flags = "held", "relays", "rereads", "takes_turns"
    forms = [("meeting", each) for each in ("none", "cluster", "mail")]
    for name in ("norm_forward", "norm_backward"):
        assert ((name, True, "fused"), "ragged", True) in traits
        for planar in (False, True):
            for trait in forms + [(flag, True) for flag in flags]:
                assert ((name, planar, "fused"), *trait) in traits


@pytest.mark.gpu
@pytest.mark.long
def test_a_thousand_repeats_give_the_same_bits():
    for bench, executable in every_kernel.loaded():
        assert bench.fault(executable) is None
        outputs, call = (
            [each.view(torch.uint8) for each in bench.outputs.values()],
            bench.call(executable),
        )
        first, differs = torch.cat(outputs), torch.zeros((), dtype=torch.bool, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(10):
                bench.restore()
                call()
                differs |= (torch.cat(outputs) != first).any()
        for _ in range(100):
            graph.replay()
        assert not differs, executable.candidate
