"""A step of decoding in plain PyTorch."""

import torch
from torch import Tensor

from hybridops._ops.causal import reference as causal
from hybridops._ops.decode.problem import DecodeProblem


def compose(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    indices: Tensor | None,
    activation: str | None,
) -> Tensor:
    """x is (batch, channels, tokens). The state is written last."""
    if indices is not None:
        (live,) = ((indices >= 0) & (indices < len(state))).nonzero(as_tuple=True)
        y, rows = torch.zeros_like(x), indices[live].long()
        own, counts = state[rows], None if counts is None else counts[live]
        y[live] = compose(x[live], own, weight, bias, counts, None, activation)
        state[rows] = own
        return y
    tokens, kept, reach = x.shape[-1], state.shape[-1], weight.shape[-1] - 1

    def places(shift: int) -> Tensor:
        """Where a ring has its positions, from the oldest on, after so many more tokens."""
        assert counts is not None
        found = counts.long()[:, None, None] + shift + torch.arange(kept, device=x.device)
        return (found % max(kept, 1)).expand(state.shape)

    past = state if counts is None else state.gather(-1, places(0))
    y = causal.compose(x, weight, bias, past[..., kept - reach :].mT, None, activation)
    latest = torch.cat((past, x.to(state.dtype)), -1)[..., tokens:]
    if counts is None:
        state.copy_(latest)
    else:
        state.scatter_(-1, places(tokens), latest)
    return y


def expected(problem: DecodeProblem, given: dict[str, Tensor]) -> dict[str, Tensor]:
    x = given["x"].as_strided(problem.shape, problem.x_strides).float()
    state = given.get("state", x.new_empty(0)).clone()
    indices = given.get("indices")
    if indices is not None:
        # The rows in reverse, with every third sample left out.
        samples = torch.arange(problem.batch, device=x.device)
        indices.copy_((problem.rows - 1 - samples).where(samples % 3 != 2, -1))
    rows = state.as_strided(problem.state_shape, problem.state_strides)
    weight, others = given["weight"].view(-1, problem.width), ("bias", "counts", "indices")
    bias, counts, indices = map(given.get, others)
    y = compose(x, rows, weight, bias, counts, indices, problem.activation)
    return {"y": y.mT if problem.channels_last else y, "state": state}
