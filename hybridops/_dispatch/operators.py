"""Joins an op's two directions to autograd and to `torch.library`, once for all ops.

Eager calls take a `Node`, because a registered op costs too much host time.
Whatever traces gets the registered op, whose fake kernel is the real one without its launches.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hybridops._dispatch import flops, precompile
from hybridops._runtime import torch_private
from hybridops._runtime.replaying import recording
from hybridops._runtime.replaying.replay import Node, from_tape, replayed

Results = Sequence[Tensor | None]
# A function, and the number of its results.
Direction = tuple[Callable[..., Results], int]
Save = Callable[[Any, Sequence[Any], Results], None]
Gradients = Callable[..., Results]

_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    Sequence[int]: "int[]",
    Sequence[bool]: "bool[]",
    **{each: each.__name__ for each in (bool, int, float, str)},
}


# By their ops, those that a program may replay.
REGISTERED: dict[Any, "Registered"] = {}


def wants_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # `torch.jit.trace` traces once more without gradients, and must get the same graph.
    return not torch.compiler.is_compiling() and torch_private.is_jit_tracing()


def composes_backward() -> bool:
    """Whether the backward that is running is itself differentiated, in either mode."""
    return torch.is_grad_enabled() or torch_private.in_forward_mode()


def _is_memory(tensor: Tensor) -> bool:
    """Whether its values are what lies at its address. Those of a batched gradient, of a lazy
    negation and of autograd's zeros are not.
    """
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and torch_private.has_storage(tensor)
        and not (torch_private.is_lazy_zero(tensor) or tensor.is_neg())
    )


def is_traced(*values: object) -> bool:
    """Whether the call must be a registered op, and pass through torch's dispatcher: either that
    is being watched, or it must first bring one of the tensors into memory.
    """
    return (
        torch.compiler.is_compiling()
        or torch_private.count_dispatch_modes() > (recording.thread.recorder is not None)
        or torch_private.is_jit_tracing()
        or not all(_is_memory(each) for each in values if isinstance(each, Tensor))
    )


def _filled(value: Any) -> Any:
    """For autograd's zeros, the dispatcher would hand a kernel one element with strides of 0."""
    is_eager = not torch.compiler.is_compiling() and isinstance(value, Tensor)
    return value.clone() if is_eager and torch_private.is_lazy_zero(value) else value


def _restore_absent(results: Sequence[Tensor]) -> Results:
    """A schema has no absent results, so they travel as empty tensors. No real one is empty."""
    return [None if each.numel() == 0 else each for each in results]


def _arguments_of(function: Callable[..., Results], mutated: Sequence[str]) -> str:
    """Its parameters as a schema writes them. Those with a default are for eager calls alone."""
    parameters = inspect.signature(function).parameters.values()
    types = {p.name: _TYPES[p.annotation] for p in parameters if p.default is p.empty}
    types |= {name: f"Tensor({name}!)" for name in mutated}
    return ", ".join(f"{kind} {name}" for name, kind in types.items())


class Registered:
    """`function`, which gives so many `results`, as the op `hybridops::name`.

    Exported programs hold the name and the schema. So once it is released, neither the names nor
    the types of the function's parameters can change. One that `mutates` some has no gradient.
    """

    # Whether what it does follows from the signature of its call, so that a tape can repeat it.
    recurs = True

    def __init__(
        self, name: str, function: Callable[..., Results], results: int, mutates: Sequence[str] = ()
    ) -> None:
        def kernel(*inputs: Any) -> Tensor | tuple[Tensor, ...]:
            found = [inputs[0].new_empty(0) if each is None else each for each in function(*inputs)]
            return found[0] if results == 1 else tuple(found)

        def real(*inputs: Any) -> Tensor | tuple[Tensor, ...]:
            for place in changed:
                torch.autograd.graph.increment_version(inputs[place])
            may_replay = self.recurs and recording.thread.recorder is None
            return (taped if may_replay else kernel)(*inputs)

        taped = replayed(kernel)
        schema = f"({_arguments_of(function, mutates)}) -> ({', '.join(['Tensor'] * results)})"
        self.function, self.kernel, self._mutates = function, real, bool(mutates)
        changed = list(map([*inspect.signature(function).parameters].index, mutates))
        # `custom_op` would put three more layers of Python around each call in a compiled graph.
        qualified = f"hybridops::{name}"
        torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
        self.op = getattr(torch.ops.hybridops, name).default
        self.names = [each.name for each in torch_private.schema_of(self.op).arguments]
        if not mutates:
            # A tape shows that the dispatcher has brought a call with this signature to the kernel.
            torch_private.offer_calls(self.op, functools.partial(from_tape, taped))
            REGISTERED[self.op] = self  # only now, as that has changed the op's hash
        torch.library.impl(qualified, "default", torch_private.without_dynamo(real))
        torch.library.register_fake(qualified, kernel)

    def __call__(self, *inputs: Any) -> Results:
        if is_traced(*inputs):
            if not torch.compiler.is_compiling():
                flops.enter_formulas()
                inputs = tuple(map(_filled, inputs))
            if self._mutates:
                inputs = tuple(
                    each.detach() if isinstance(each, Tensor) else each for each in inputs
                )
            found = self.op(*inputs)
            return (found,) if isinstance(found, Tensor) else _restore_absent(found)
        return self.function(*inputs)


class Operator:
    """The ops `hybridops::name` and `hybridops::name_backward`, joined by autograd.

    `forward` returns so many `outputs`, and then what it saves. `save(ctx, inputs, results)` and
    `gradients(ctx, *incoming)` are as in any autograd Function, but the gradients may stop after
    the last tensor's. An output that was not used gets None. Only the last outputs may be absent.
    `gradients` does its work through `self.backward`.
    """

    def __init__(
        self,
        name: str,
        forward: Direction,
        backward: Direction,
        save: Save,
        gradients: Gradients,
        outputs: int = 1,
    ) -> None:
        def eager_forward(ctx: Any, *inputs: Any) -> Sequence[Tensor]:
            precompile.thread.differentiates = True
            try:
                results = self._run(*inputs)
            finally:
                precompile.thread.differentiates = False
            save(ctx, inputs, results)
            return tuple(each for each in results[:outputs] if each is not None)

        def eager_backward(ctx: Any, *incoming: Tensor | None) -> Results:
            return gradients(ctx, *incoming, *[None] * (outputs - len(incoming)))

        def set_up_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            results = (output,) if isinstance(output, Tensor) else output
            absent = (each for each in results[1:outputs] if each.numel() == 0)
            ctx.mark_non_differentiable(*absent, *results[outputs:])
            ctx.set_materialize_grads(False)
            save(ctx, inputs, _restore_absent(results))

        self._name, self.forward = name, Registered(name, *forward)
        self.backward = Registered(f"{name}_backward", *backward)
        self._node = Node(name.title().replace("_", ""), eager_forward, eager_backward)
        torch.library.register_autograd(
            self.forward.op,
            lambda ctx, *incoming: self._node.backward(ctx, *incoming[:outputs]),
            setup_context=set_up_context,
        )
        for each in (self.forward, self.backward):
            torch_private.shorten_calls_without_gradients(each.op, each.kernel)

    def count_flops(self, forward: Callable[..., int], backward: Callable[..., int]) -> None:
        flops.FORMULAS[getattr(torch.ops.hybridops, self._name)] = forward
        flops.FORMULAS[getattr(torch.ops.hybridops, f"{self._name}_backward")] = backward

    def _run(self, *inputs: Any) -> Results:
        return self.forward.function(*inputs)

    def outputs(self, differentiable: bool, *inputs: Any) -> Sequence[Tensor]:
        """What was saved may follow them."""
        found: Any
        if is_traced(*inputs):
            found = self.forward(*inputs)
        else:
            found = self._node(*inputs) if differentiable else self._run(*inputs)
        return cast("Sequence[Tensor]", found)

    def __call__(self, differentiable: bool, *inputs: Any) -> Tensor:
        return self.outputs(differentiable, *inputs)[0]


class StatefulOperator(Operator):
    """An op whose inputs are x, the running mean and variance (or None), and then its others.

    Autograd is refused to a registered op that mutates. So unless `forward` is told `in_place`, it
    returns the next mean and variance after y. `save` gets none of these three.
    """

    def __init__(
        self, name: str, forward: Direction, backward: Direction, save: Save, gradients: Gradients
    ) -> None:
        def past_statistics(ctx: Any, grad_y: Tensor) -> Results:
            grad_x, *others = gradients(ctx, grad_y)
            return grad_x, None, None, *others

        def save_the_rest(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
            save(ctx, inputs, results[3:])

        super().__init__(name, forward, backward, save_the_rest, past_statistics)

    def _run(self, *inputs: Any) -> Results:
        return self.forward.function(*inputs, in_place=True)

    def __call__(self, differentiable: bool, *inputs: Any) -> Tensor:
        mean, var = inputs[1:3]
        in_place = mean is None or (mean.is_contiguous() and var.is_contiguous())
        if in_place and not is_traced(*inputs):
            return super().__call__(differentiable, *inputs)
        results: Sequence[Tensor] = self.forward.op(*inputs)
        y, next_mean, next_var, *_ = results
        if next_mean.numel() == 0:
            return y
        if torch.compiler.is_compiling():
            # Inductor then stores both in one launch. `_foreach_copy_` refuses a lazy negation.
            next_mean, next_var = torch_private.FOR_EACH["mul"]([next_mean, next_var], 1)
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
