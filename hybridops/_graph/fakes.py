"""Pickles what a graph holds of torch's: ops, fake tensors and symbolic sizes."""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from hybridops._graph.symbols import SYMBOLIC
from hybridops._runtime.torch_private import is_fake


def name_of_op(target: Any) -> str | None:
    """For one of torch's registered ops or ours, its path below `torch.ops`."""
    if isinstance(target, HigherOrderOperator) and target.name() == "autograd_function_apply":
        return f"higher_order.{target.name()}"
    is_op = isinstance(target, OpOverload | OpOverloadPacket)
    return str(target) if is_op and str(target).startswith(("aten.", "hybridops.")) else None


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return "op", str(value)
        if isinstance(value, SYMBOLIC):
            if not (isinstance(value, torch.SymInt) and value.node.has_hint()):
                raise pickle.PicklingError("it has a number that depends on a tensor's values")
            return "size", value.node.expr
        if is_fake(value):
            geometry = [*value.shape], [*value.stride()], value.storage_offset()
            return "tensor", geometry, value.dtype, value.device
        return None


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class Shapes:
    """What is known of the sizes in the trace that is now going on."""

    def __init__(self) -> None:
        mode: Any = TracingContext.get().fake_mode
        self._mode, self._facts, self._count = mode, mode.shape_env, len(mode.shape_env.guards)

    def known(self) -> str:
        ranges = sorted(map(str, self._facts.var_to_range.items()))
        return str([ranges, [each.expr for each in self._facts.guards]])

    def learned(self) -> list[Any]:
        """The conditions that have come since this was made."""
        return [each.expr for each in self._facts.guards[self._count :]]

    def _example(self, formula: Any) -> Any:
        return formula.xreplace(self._facts.backed_var_to_val)

    def assume(self, conditions: Sequence[Any]) -> bool:
        """If they hold for the example, they become guards."""
        if not all(self._example(each) == True for each in conditions):  # noqa: E712
            return False
        return all(map(self._facts.evaluate_expr, conditions))

    def _restore(self, kind: str, what: Any, dtype: Any = None, device: Any = None) -> Any:
        if kind == "op":
            return functools.reduce(getattr, what.split("."), torch.ops)
        if kind == "size":
            return self._facts.create_symintnode(what, hint=int(self._example(what)))
        with self._mode, self._facts.suppress_guards():
            made = torch.empty_strided(*what[:2], dtype=dtype, device=device)
            return made if type(what[2]) is int and not what[2] else made.as_strided(*what)

    def loads(self, content: bytes) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(_, name: Any) -> Any:
                return self._restore(*name)

        return Unpickler(io.BytesIO(content)).load()
