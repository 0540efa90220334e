"""Joins an op's two directions to autograd and to `torch.library`, once for all ops.

Eager calls take a `Node`, because a registered op costs too much host time.
Whatever traces gets the registered op, whose fake kernel is the real one without its launches.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hybridops import _flops, _recorder
from hybridops._shortcut import Node

Results = Sequence[Tensor | None]


def wants_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def composes_backward() -> bool:
    """Whether the backward that is running is itself differentiated, in either mode."""
    return torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0


def _is_memory(tensor: Tensor) -> bool:
    """Whether its values are what lies at its address. Those of a batched gradient, of a lazy
    negation and of autograd's zeros are not.
    """
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor._is_zerotensor() or tensor.is_neg())
    )


def is_traced(*values: object) -> bool:
    """Whether the call must be a registered op, and pass through torch's dispatcher: either that
    is being watched, or it must first bring one of the tensors into memory.
    """
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > (_recorder.thread.recorder is not None)
        or torch._C._get_tracing_state() is not None
        or not all(_is_memory(each) for each in values if isinstance(each, Tensor))
    )


def _filled(value: Any) -> Any:
    """For autograd's zeros, the dispatcher would hand a kernel one element with strides of 0."""
    is_eager = not torch.compiler.is_compiling() and isinstance(value, Tensor)
    return value.clone() if is_eager and value._is_zerotensor() else value


def _restore_absent(results: Sequence[Tensor]) -> Results:
    """A schema has no absent results, so they travel as empty tensors. No real one is empty."""
    return [None if each.numel() == 0 else each for each in results]


class Registered:
    """`function` as the op `hybridops::name`. Exported programs hold the name and the schema."""

    def __init__(
        self, name: str, function: Callable[..., Results], arguments: str, results: int
    ) -> None:
        def kernel(*inputs: Any) -> Tensor | tuple[Tensor, ...]:
            found = [inputs[0].new_empty(0) if each is None else each for each in function(*inputs)]
            return found[0] if results == 1 else tuple(found)

        schema = f"({arguments}) -> ({', '.join(['Tensor'] * results)})"
        self.function = function
        self.op = torch.library.custom_op(
            f"hybridops::{name}", kernel, mutates_args=(), schema=schema
        )
        self.op.register_fake(kernel)

    def __call__(self, *inputs: Any) -> Results:
        if is_traced(*inputs):
            if not torch.compiler.is_compiling():
                _flops.enter_formulas()
                inputs = tuple(map(_filled, inputs))
            found = self.op(*inputs)
            return (found,) if isinstance(found, Tensor) else _restore_absent(found)
        return self.function(*inputs)


class Operator:
    """An op whose `forward` returns so many `outputs`, and then what it wants to save.

    `save(ctx, inputs, results)` and `backward(ctx, *gradients)` are as in any autograd Function,
    but the gradients may stop after the last tensor's. An output that was not used gets None.
    Only the last outputs may be absent.
    """

    def __init__(
        self,
        forward: Registered,
        save: Callable[[Any, Sequence[Any], Results], None],
        backward: Callable[..., Results],
        outputs: int = 1,
    ) -> None:
        def eager_forward(ctx: Any, *inputs: Any) -> Sequence[Tensor]:
            results = self._run(*inputs)
            save(ctx, inputs, results)
            return tuple(each for each in results[:outputs] if each is not None)

        def eager_backward(ctx: Any, *gradients: Tensor | None) -> Results:
            return backward(ctx, *gradients, *[None] * (outputs - len(gradients)))

        def set_up_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            results = (output,) if isinstance(output, Tensor) else output
            ctx.mark_non_differentiable(*results[outputs:])
            ctx.set_materialize_grads(False)
            save(ctx, inputs, _restore_absent(results))

        name = forward.op._name.title().replace("_", "")
        self._forward, self._node = forward, Node(name, eager_forward, eager_backward)
        forward.op.register_autograd(
            lambda ctx, *gradients: self._node.backward(ctx, *gradients[:outputs]),
            setup_context=set_up_context,
        )

    def _run(self, *inputs: Any) -> Results:
        return self._forward.function(*inputs)

    def outputs(self, recorded: bool, *inputs: Any) -> Sequence[Tensor]:
        """What was saved may follow them."""
        found: Any
        if is_traced(*inputs):
            found = self._forward(*inputs)
        else:
            found = self._node(*inputs) if recorded else self._run(*inputs)
        return cast("Sequence[Tensor]", found)

    def __call__(self, recorded: bool, *inputs: Any) -> Tensor:
        return self.outputs(recorded, *inputs)[0]


class StatefulOperator(Operator):
    """An op whose inputs are x, the running mean and variance (or None), and then its others.

    Autograd is refused to a registered op that mutates. So unless `forward` is told `in_place`, it
    returns the next mean and variance after y. `save` gets none of these three.
    """

    def __init__(
        self,
        forward: Registered,
        save: Callable[[Any, Sequence[Any], Results], None],
        backward: Callable[[Any, Tensor], Results],
    ) -> None:
        def past_statistics(ctx: Any, grad_y: Tensor) -> Results:
            grad_x, *others = backward(ctx, grad_y)
            return grad_x, None, None, *others

        super().__init__(
            forward, lambda ctx, inputs, saved: save(ctx, inputs, saved[3:]), past_statistics
        )

    def _run(self, *inputs: Any) -> Results:
        return self._forward.function(*inputs, in_place=True)

    def __call__(self, recorded: bool, *inputs: Any) -> Tensor:
        mean, var = inputs[1:3]
        in_place = mean is None or (mean.is_contiguous() and var.is_contiguous())
        if in_place and not is_traced(*inputs):
            return super().__call__(recorded, *inputs)
        y: Tensor
        y, next_mean, next_var, *_ = self._forward.op(*inputs)
        if next_mean.numel() != 0:
            mean.copy_(next_mean)
            var.copy_(next_var)
        return y


def next_statistics(
    mean: Tensor | None, var: Tensor | None, frozen: bool, in_place: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Where a kernel writes the running statistics."""
    if mean is None or var is None or frozen:
        return None, None
    return (mean, var) if in_place else (mean.new_empty(mean.shape), var.new_empty(var.shape))


def differentiate(
    compose: Callable[..., Tensor], inputs: Results, grad_output: Tensor
) -> list[Tensor | None]:
    """The gradients of `compose(*inputs)`, by PyTorch's ops, so that they have gradients too."""
    deeper, grad_output = torch.is_grad_enabled(), _filled(grad_output)
    with torch.enable_grad(), torch.autocast(grad_output.device.type, enabled=False):
        # Fresh views keep apart inputs that are one tensor, or of which one was made from another.
        views = [None if each is None else each.view_as(each) for each in inputs]
        wanted = [each for each in views if each is not None and each.requires_grad]
        if not wanted:
            return [None] * len(views)
        found = iter(torch.autograd.grad(compose(*views), wanted, grad_output, create_graph=deeper))
    return [next(found) if each is not None and each.requires_grad else None for each in views]


def empty_result(x: Tensor, *others: Tensor | None) -> Tensor:
    """A copy of the empty x, through which the other tensors get gradients of zero."""
    y = x.clone()
    for other in others:
        if other is not None:
            y = y + other.sum().to(x.dtype)
    return y
