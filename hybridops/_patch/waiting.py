"""An op that has not run yet: what it can absorb, and what must not happen meanwhile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hybridops._base.activations import is_gate, is_monotonic
from hybridops._base.tensors import is_dense
from hybridops._patch import purity, rules
from hybridops._patch.calls import Call
from hybridops._runtime.torch_private import PLAIN_TENSORS, share_memory, version_of


def _version(tensors: Sequence[Tensor]) -> int:
    """It rises with each change in place. Inference mode and compilers keep no such count."""
    if torch.compiler.is_compiling():
        return 0
    try:
        return sum(map(version_of, tensors))
    except RuntimeError:
        return sum(version_of(each) for each in tensors if not each.is_inference())


class Waiting:
    """Stands for the result of an op. Until `shared`, no other code has seen that result."""

    def __init__(self, module: Module, call: Call, line: str) -> None:
        self.module, self.call, self._line = module, call, line
        self.tensor = call.x  # the input, and later the result
        self.absorbed: dict[str, Any] = {}
        self.shared = False
        self._keeps_residual = True
        self._operands = [call.x, *call.reads]
        self._version = _version(self._operands)

    def run(self) -> None:
        call, absorbed, operands = self.call, self.absorbed, self._operands
        # Only the result may outlive this, and no input may be mistaken for it if it fails.
        del self.tensor, self.call, self.absorbed, self._operands
        if _version(operands) != self._version:
            raise RuntimeError(
                f"hybridops.patch held back the {call.op} at {self._line} to fuse it with what "
                "follows, and meanwhile one of its tensors was changed in place. Use "
                "hybridops.unpatch on the module with that line."
            )
        self.tensor = call.function(call.x, *call.arguments, **absorbed)

    def writes(self, tensor: Tensor) -> bool:
        """Whether the op may change the tensor. A compiler does not tell what shares memory."""
        written = (each for each in self.call.writes if each is not None)
        return any(torch.compiler.is_compiling() or share_memory(tensor, each) for each in written)

    def permits(self, operand: Any) -> bool:
        """Whether arithmetic on the operand may run before the op does."""
        kind = purity.class_of(operand)
        if kind in PLAIN_TENSORS:
            return not self.writes(operand)
        if kind is tuple or kind is list:
            return all(self.permits(each) for each in operand)
        return kind in purity.SCALARS

    def add(self, other: Any, is_spent: bool) -> str | None:
        """Takes in an add, or tells why not."""
        x = self.tensor
        if self.absorbed or self.call.op == "depthwise_conv1d":
            return "its kernel has no add in this place"
        if not purity.is_plain(other):
            return "what is added is not a plain tensor"
        if other.dtype != x.dtype or other.device != x.device:
            return "the add promotes"
        if other.shape != x.shape:
            return "the add broadcasts"
        contiguous = x.is_contiguous()
        if other.is_contiguous() != contiguous or not (
            contiguous or (is_dense(other) and is_dense(x))
        ):
            return "the add mixes layouts"
        self.absorbed["residual"], self._keeps_residual = other, is_spent
        self._operands.append(other)
        self._version += _version((other,))
        return None

    def absorb(self, kind: str, options: dict[str, Any]) -> str | None:
        """Takes in an activation or a pool, or tells why not."""
        absorbed = self.absorbed
        if kind == "max_pool2d":
            fits = self.call.op == "batch_norm" and self.tensor.dim() == 4
            if not fits or "residual" in absorbed or "pooling" in absorbed:
                return "its kernel has no pool in this place"
            if (pooling := rules.pooling_of(options)) is None:
                return "{} has a dilation, ceil_mode or return_indices, or sizes of no kernel"
            absorbed["pooling"] = pooling
            return None
        if (activation := rules.activation_of(kind, options)) is None:
            return "no kernel has the options of {}"
        if "activation" in absorbed or ("pooling" in absorbed and not is_monotonic(activation)):
            return "its kernel has no activation in this place"
        if not (self._keeps_residual or is_gate(activation)) and torch.is_grad_enabled():
            return "the gradient of {} would need the added tensor, which may yet be changed"
        absorbed["activation"] = activation
        return None

    def steps(self) -> tuple[str, ...]:
        names = {"residual": "add", "pooling": "max_pool2d"}
        return tuple(names.get(name) or value for name, value in self.absorbed.items())
