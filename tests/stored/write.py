"""Stores what the hybridops on the path writes: write.py FOLDER

Run it once for each release, without a GPU and with the oldest torch that the release supports.
"""

import functools
import inspect
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import hybridops
from hybridops.compat import causal_conv1d


def signatures():
    """Each public function and method, with its parameters' names, kinds and defaults."""
    found = {name: getattr(hybridops, name) for name in hybridops.__all__ if name != "nn"}
    for name in hybridops.nn.__all__:
        for member, value in inspect.getmembers(getattr(hybridops.nn, name), inspect.isroutine):
            is_ours = str(getattr(value, "__module__", "")).startswith("hybridops")
            if is_ours and (member == "__init__" or not member.startswith("_")):
                found[f"nn.{name}.{member}"] = value
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in found.items()
    }


def schemas():
    names = (each for each in torch._C._dispatch_get_all_op_names() if "hybridops::" in each)
    ops = (getattr(torch.ops.hybridops, name.partition("::")[2]) for name in names)
    return sorted(str(each.default._schema) for each in ops)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, weight):
        return self.function(x, weight)


def write_programs(folder):
    """Each takes x and a weight, and is stored with its results and the gradients of its first."""

    def ends(x):
        return x.new_ones(3, dtype=torch.int32).cumsum(0) * 2

    norm = hybridops.nn.SyncBatchNorm(4, affine=False, track_running_stats=False)
    calls = {
        "batch_norm": lambda x, w: hybridops.batch_norm(x, None, None, w, training=True),
        "group_norm": lambda x, w: hybridops.group_norm(x, 2, w, residual=x, activation="relu"),
        "batch_norm_max_pool2d": lambda x, w: hybridops.batch_norm_max_pool2d(
            x[..., None].expand(-1, -1, -1, 2) * w[:2], None, None, w, training=True
        ),
        "batch_norm_pool_group_norm": lambda x, w: hybridops.batch_norm_pool_group_norm(
            x.view(2, 4, 2, 4), None, None, w, training=True, num_groups=2
        ),
        "depthwise_conv1d": lambda x, w: hybridops.depthwise_conv1d(x, w.outer(w), w),
        "pointwise_conv1d": lambda x, w: hybridops.pointwise_conv1d(x, w.outer(w), w),
        "linear": lambda x, w: hybridops.linear(x.mT, w.outer(w), w, activation="relu"),
        "reparameterize": lambda x, w: hybridops.reparameterize(x, w[:, None], x)[0],
        "bernoulli_nll": lambda x, w: hybridops.bernoulli_nll(x * w[:, None], x.sigmoid()),
        "sync_batch_norm": lambda x, w: norm(x * w[:, None]),
        "modulated_norm": lambda x, w: hybridops.group_norm(
            x, 2, input_bias=w[:, None], scale=x[..., :1], shift=w[:, None], activation="silu"
        ),
        "instance_norm": lambda x, w: hybridops.instance_norm(x, weight=w),
        "depthwise_conv2d": lambda x, w: hybridops.depthwise_conv2d(
            x.view(2, 4, 2, 4), w.outer(w).view(4, 2, 2), w, padding=1
        ),
        "add_layer_norm": lambda x, w: torch.mul(
            *hybridops.add_layer_norm(x, x.cos(), 4, w, w, dim=1, activation="gelu")
        ),
        "rms_norm": lambda x, w: hybridops.rms_norm(x, 8, w.repeat(2)),
        "scale_shift": lambda x, w: hybridops.scale_shift(
            x, w[:, None], 0.5, residual=x.cos(), activation="relu"
        ),
        "glu": lambda x, w: hybridops.glu(x * w[:, None], activation="gelu"),
        "gated": lambda x, w: hybridops.gated(x, x * w[:, None], activation="silu"),
        "upsample_nearest": lambda x, w: hybridops.upsample_nearest(x * w[:, None], 3),
        "causal_conv1d_fn": lambda x, w: causal_conv1d.causal_conv1d_fn(
            x, w.outer(w), w, initial_states=x[..., :3], activation="silu"
        ),
        "causal_conv1d_update": lambda x, w: (
            (x * w[:, None]) + causal_conv1d.causal_conv1d_update(x, x.detach().cos(), w.outer(w))
        ),
        "causal_conv1d_varlen_states": lambda x, w: (
            (x * w[:, None])
            + causal_conv1d.causal_conv1d_varlen_states(x.flatten(0, 1).mT[:, :4], ends(x), 8)
        ),
    }
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.get_world_size = lambda group: 2  # so that the one rank takes the path of several
    results = {}
    for name, call in calls.items():
        inputs = tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 4, 8), (4,)))
        program = torch.export.export(Calling(call), inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of this machine
        torch.export.save(program, folder / f"{name}.pt2")
        y = call(*inputs)
        results[name] = [each.detach() for each in (y, *torch.autograd.grad(y.sin().sum(), inputs))]
    torch.save(results, folder / "results.pt")


def write_model(file):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
    model = torch.nn.Sequential(*layers, hybridops.nn.GroupNorm(2, 4, activation="silu")).eval()
    model.functions = [getattr(hybridops, name) for name in hybridops.__all__ if name != "nn"]
    model.functions.append(functools.partial(hybridops.group_norm, num_groups=2))
    x = torch.randn(2, 3, 6, 6)
    torch.save((hybridops.patch(model), x, model(x).detach()), file)


class Viewing(torch.nn.Module):
    """Beside a GroupNorm, its `view` gets it a mark of its own."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.GroupNorm(2, 4)

    def forward(self, x):
        return torch.nn.functional.silu(self.norm(self.conv(x))).view(len(x), 4, -1)


def write_marked_models(file):
    """Between them, their classes have every mark."""
    from write import Viewing  # under this name, and not as a class of the main program

    rows = torch.nn.Linear(6, 8), torch.nn.LayerNorm(8), torch.nn.GELU()
    models = map(hybridops.patch, (Viewing(), torch.nn.Sequential(*rows)))
    x = torch.randn(2, 3, 6, 6)
    torch.save([(model, x, model(x).detach()) for model in models], file)


if __name__ == "__main__":
    os.environ.update(TRITON_INTERPRET="1", HYBRIDOPS_BACKEND="triton")
    target = Path(sys.argv[1])
    (target / "programs").mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    interface = {"schemas": schemas(), "signatures": signatures()}
    lines = json.dumps(interface).replace(']], "', ']],\n"').replace('", "hy', '",\n"hy')
    (target / "interface.json").write_text(lines + "\n")
    write_programs(target / "programs")
    write_model(target / "patched.pt")
    write_marked_models(target / "marked.pt")
