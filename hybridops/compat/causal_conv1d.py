"""The interface of the package `causal_conv1d`, version 1.7. docs/causal-conv1d.md describes it."""

import inspect
import operator
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridops._base.tensors import dtype_of, is_integer
from hybridops._dispatch import dispatcher
from hybridops._ops.causal import op as causal
from hybridops._ops.causal.reference import compose
from hybridops._ops.decode.op import decode
from hybridops._ops.depthwise.op import depthwise_conv1d
from hybridops._ops.last_tokens.op import last_tokens
from hybridops._runtime.override import use_backend
from hybridops._runtime.replaying.replay import replayed
from hybridops.compat import _checks, _install

__all__ = [
    "causal_conv1d_bwd_function",
    "causal_conv1d_fn",
    "causal_conv1d_fwd_function",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_function",
    "causal_conv1d_update_ref",
    "causal_conv1d_varlen_states",
    "install",
]
__version__ = "1.7.0"

_NAME = "causal_conv1d"
_SUBMODULES = "causal_conv1d_interface", "causal_conv1d_varlen", "cpp_functions"


def _checked_states(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, states: Tensor | None
) -> Tensor | None:
    """Checks all of these, and gives the initial states as the kernels read them."""
    _checks.check_x(x, 3, form="(batch, channels, length)")
    (batch, channels, length), width = x.shape, _checks.width_of(weight, bias, x)
    _checks.check("seq_idx", seq_idx, x, batch, length, integers=True)
    _checks.check("initial_states", states, x, batch, channels, width - 1)
    return None if states is None or width == 1 else states.to(x.dtype).mT


@replayed
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    activation: str | None,
) -> Tensor:
    initial = _checked_states(x, weight, bias, seq_idx, initial_states)
    activation, setting = _checks.activation_named(activation), dispatcher.kernel_setting(x)
    is_wide = weight.shape[1] > causal.MAX_WIDTH
    if setting is None or x.numel() == 0 or (is_wide and seq_idx is not None):
        return compose(x, weight, bias, initial, seq_idx, activation)
    if is_wide or (x.is_contiguous() and seq_idx is None and initial is None):
        return _as_depthwise(x, weight, bias, initial, activation)
    return causal.convolve(x, weight, bias, initial, seq_idx, activation, setting)


def _as_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None, activation: str | None
) -> Tensor:
    """Those kernels take any width, and are the faster for dense rows of positions."""
    if weight.dtype != x.dtype or dtype_of(bias) not in (None, x.dtype):
        weight, bias = weight.float(), None if bias is None else bias.float()
    x, padding = (x, "causal") if initial is None else (torch.cat((initial.mT, x), -1), "valid")
    with torch.autocast(x.device.type, enabled=False):
        return depthwise_conv1d(x, weight, bias, padding=padding, activation=activation)


def _final_states(x: Tensor, initial_states: Tensor | None, reach: int) -> Tensor:
    """A new channels-last tensor, as in the original."""
    length = x.shape[2]
    own = x.mT[:, max(length - reach, 0) :]
    if initial_states is None:
        return F.pad(own, (0, 0, max(reach - length, 0), 0)).contiguous().mT
    return torch.cat((initial_states.mT[:, length:].to(x.dtype), own), 1).contiguous().mT


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolves each channel of x, which is (B, D, L), with its row of `weight`, which is (D, W).

    `initial_states` are the W - 1 positions before the first, as (B, D, W - 1), and the final
    states are the last W - 1. With `seq_idx`, which is (B, L), a tap counts only if its index is
    the output's, and an output whose index is negative is zero. The initial states have the index
    of the first position.
    """
    if seq_idx is not None and return_final_states:
        raise RuntimeError("seq_idx cannot be combined with return_final_states")
    if not return_final_states:
        return _convolve(x, weight, bias, seq_idx, initial_states, activation)
    if final_states_out is not None and isinstance(initial_states, Tensor):
        # They may be one tensor, and backward needs what it held.
        initial_states = initial_states.clone()
    y = _convolve(x, weight, bias, None, initial_states, activation)
    final = _final_states(x, initial_states, weight.shape[1] - 1)
    _checks.check("final_states_out", final_states_out, x, *final.shape)
    return y, final if final_states_out is None else final_states_out.copy_(final)


@replayed
def _update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    _checks.check_x(x, 2, 3, form="(batch, channels) or (batch, channels, tokens)")
    (batch, channels), width = x.shape[:2], _checks.width_of(weight, bias, x)
    _checks.require(conv_state=conv_state)
    rows = batch if conv_state_indices is None else "rows"
    _checks.check("conv_state", conv_state, x, rows, channels, "positions")
    _checks.check_writable("conv_state", conv_state)
    if conv_state.shape[2] < width - 1:
        raise RuntimeError(
            f"conv_state holds {conv_state.shape[2]} positions, "
            f"but a weight of width {width} needs at least {width - 1}"
        )
    _checks.check("cache_seqlens", cache_seqlens, x, batch, integers=True)
    _checks.check("conv_state_indices", conv_state_indices, x, batch, integers=True)
    activation = _checks.activation_named(activation)
    return decode(x, conv_state, weight, bias, cache_seqlens, conv_state_indices, activation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves the next tokens, (B, D) or (B, D, T), and takes them into `conv_state`.

    The state is (B, D, S), with S of at least W - 1, and is shifted in place. With `cache_seqlens`
    it is a ring, whose next place is that count modulo S. `conv_state_indices` names each sample's
    row of the state; a negative one gives zeros. The result has no gradient.
    """
    y = _update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(conv_state)
    return y


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` tokens of each sequence in x, which is (tokens, D), as (B, D, S).

    Sequence i is `x[cu_seqlens[i] : cu_seqlens[i + 1]]`. Zeros precede one that is too short.
    """
    _checks.check_x(x, 2, form="(tokens, channels)")
    _checks.require(cu_seqlens=cu_seqlens)
    _checks.check("cu_seqlens", cu_seqlens, x, "sequences + 1", integers=True)
    if cu_seqlens.shape[0] == 0:
        raise RuntimeError("cu_seqlens is empty, but must hold at least the first sequence's start")
    if not is_integer(state_len):
        raise TypeError(f"state_len must be an integer, not {type(state_len).__name__}")
    if state_len < 0:
        raise RuntimeError(f"state_len is {state_len}, but must not be negative")
    return last_tokens(x, cu_seqlens, operator.index(state_len)).mT


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`causal_conv1d_fn` by PyTorch's ops, on any device and under any backend."""
    states = initial_states, return_final_states, final_states_out
    with use_backend("torch"):
        return causal_conv1d_fn(x, weight, bias, seq_idx, *states, activation)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` by PyTorch's ops, on any device and under any backend."""
    with use_backend("torch"):
        return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens)


# The fused scans of mamba_ssm call the next three from autograd Functions of their own.


def _silu_if(is_wanted: bool) -> str | None:
    return "silu" if is_wanted else None


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """The result of `causal_conv1d_fn`, with no gradient."""
    states = initial_states, final_states_out is not None, final_states_out
    found = causal_conv1d_fn(x, weight, bias, seq_idx, *states, _silu_if(silu_activation))
    return found if isinstance(found, Tensor) else found[0]


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight, bias and the initial states. The first goes to any `dx`."""
    initial = _checked_states(x, weight, bias, seq_idx, initial_states)
    (batch, channels, length), reach = x.shape, weight.shape[1] - 1
    _checks.require(dout=dout)
    _checks.check("dout", dout, x, *x.shape)
    _checks.check("dx", dx, x, *x.shape)
    _checks.check("dfinal_states", dfinal_states, x, batch, channels, reach)
    if initial is None and return_dinitial_states and reach:
        initial = x.new_zeros(batch, reach, channels)
    options = seq_idx, _silu_if(silu_activation), dispatcher.kernel_setting(x)
    of_x, *others, of_initial = causal.gradients(
        dout.to(x.dtype), (x, weight, bias, initial), *options
    )
    assert of_x is not None
    of_states = x.new_zeros(batch, channels, reach) if of_initial is None else of_initial.mT
    if dfinal_states is not None:
        own = min(length, reach)
        of_x[..., length - own :] += dfinal_states[..., reach - own :]
        of_states[..., own:] += dfinal_states[..., : reach - own]
    of_x = of_x if dx is None else dx.copy_(of_x)
    return of_x, *others, of_states if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """The result of `causal_conv1d_update`."""
    options = _silu_if(silu_activation), cache_seqlens, conv_state_indices
    return causal_conv1d_update(x, conv_state, weight, bias, *options)


def _bound_already() -> list[str]:
    """The modules that have chosen their convolution. Each has a global of the function's name."""
    ours = causal_conv1d_fn
    return sorted(
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in (_NAME, "hybridops")
        and inspect.getattr_static(module, "causal_conv1d_fn", ours) is not ours
    )


def install(force: bool = False) -> bool:
    """Makes `import causal_conv1d` give this module, and returns whether it now does.

    A real installation stays in place unless `force` is set. Call this before importing models:
    they choose their convolution at import, and a warning names those that already have.
    """
    ours = sys.modules[__name__]
    if sys.modules.get(_NAME) is ours:
        return True
    if _install.is_taken(_NAME) and not force:
        return False
    if late := _bound_already():
        warnings.warn(
            f"install() came too late for {', '.join(late)}, which chose a causal convolution at "
            "import and will keep it. Call install() before importing them.",
            RuntimeWarning,
            stacklevel=2,
        )
    _install.stand_in(ours, _NAME, _SUBMODULES)
    return True
