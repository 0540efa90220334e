"""How `patch` runs torch's SyncBatchNorm."""

import functools
from typing import Any

from torch import Tensor, nn

from hybridops._base.rules import Call, Declined, Rule, Site
from hybridops._ops.norm.batch_norm import State
from hybridops._ops.norm.rules import ENDING, of_batch_module, waiting_norm
from hybridops._ops.sync_norm import ranks
from hybridops._ops.sync_norm.op import sync_batch_norm
from hybridops._runtime.torch_private import check_rank

_OP = "sync_batch_norm"


def _of_module(x: Tensor, module: Any, site: Site) -> Call | Declined:
    """All ranks must send the same messages, whatever each has kernels for."""
    if not ranks.has_company(module):
        return of_batch_module(x, module, site, _OP)
    check_rank(module, x)
    state = State(module)
    op = functools.partial(sync_batch_norm, group=ranks.group_of(module).group_name)
    x = x if x.dim() in (4, 5) else x.contiguous()
    return waiting_norm(_OP, state.step, x, (op,), ENDING, state.arguments, state.counter)


_MODULES = (nn.SyncBatchNorm,)
RULES = (
    Rule(
        _OP, _MODULES, None, _of_module, op=_OP, calls="batch_norm", is_ordered=True, is_traced=True
    ),
)
