"""The collectives of SyncBatchNorm. A process group goes by its name, which an op can be given."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hybridops._runtime.torch_private import is_fake, process_group


def group_of(norm: Any) -> Any:
    return norm.process_group or dist.group.WORLD


def has_company(norm: Any) -> bool:
    """Whether this call of the module must share its statistics."""
    if not (norm.training and dist.is_available() and dist.is_initialized()):
        return False
    return bool(dist.get_world_size(group_of(norm)) > 1)


def gathered(message: Tensor, name: str) -> Tensor:
    """Every rank's message, each in a row."""
    group = process_group(name)
    messages = message.new_empty(group.size(), message.numel())
    if not is_fake(message):
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(messages.view(-1), message.view(-1), group)
    return messages


def add_up(totals: Tensor, name: str) -> Tensor:
    """In place."""
    if not is_fake(totals):
        dist.all_reduce(totals, group=process_group(name))
    return totals


class Sum(torch.autograd.Function):
    """The sum over all ranks, with derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, name: str) -> Tensor:
        ctx.group_name = name
        return add_up(values.clone(memory_format=torch.contiguous_format), name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(gradient, ctx.group_name), None
