"""Training a patched model under DDP, FSDP2, accelerate, peft and a CUDA graph."""

import copy

import pytest
import torch
import torch.distributed as dist

import hybridops
from parity import DEVICE, ROOT, output_of, start_python
from patching import stirred
from training import Hybrid, assert_trains_alike, batches, optimizer_of, replicated, sharded, train

pytestmark = pytest.mark.usefixtures("full_precision")
either_order = pytest.mark.parametrize("patches_first", [True, False])


@pytest.mark.long
@pytest.mark.portable
def test_ddp_and_fsdp2_on_two_ranks():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    program = "--nproc-per-node=2", ROOT / "tests/support/training.py", "triton"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1}
    assert output_of(start_python(*torchrun, *program, **environment)).count("passed") == 8


@pytest.mark.gpu
@either_order
@pytest.mark.parametrize("tool", [replicated, sharded])
def test_ddp_and_fsdp2_on_one_gpu(kernels, tool, patches_first):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_trains_alike(tool, patches_first)
    finally:
        dist.destroy_process_group()


@either_order
def test_accelerate(backend, patches_first):
    accelerate = pytest.importorskip("accelerate")
    assert_trains_alike(accelerate.Accelerator().prepare, patches_first)


@either_order
def test_lora(backend, patches_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["up", "down", "conv1"], init_lora_weights=False)
    model = assert_trains_alike(lambda each: peft.get_peft_model(each, config), patches_first)
    x = batches(0)[0]
    torch.testing.assert_close(model.eval()(x), model.merge_and_unload()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_whole_step_in_a_cuda_graph():
    stock, data = stirred(Hybrid()).to(DEVICE), batches(0)
    model, x = hybridops.patch(copy.deepcopy(stock)), data[0].clone()
    optimizer, graph, side = optimizer_of(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        optimizer.zero_grad()
        (loss := model(x).sin().mean()).backward()
        optimizer.step()
        return loss.detach()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first = step()
    torch.cuda.current_stream().wait_stream(side)
    hybridops.finish_tuning()
    with torch.cuda.graph(graph):
        loss = step()
    losses = [first]
    for each in data[1:]:
        x.copy_(each)
        graph.replay()
        losses.append(loss.clone())
    torch.testing.assert_close(
        (losses, model.state_dict()), train(stock, data), rtol=1e-4, atol=1e-5
    )
