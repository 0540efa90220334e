"""What a family tells `patch`: which of torch's calls start its op, and what that op absorbs.

A `kind` is the name of one of torch's functions, and also stands for its module and its operator.
`options` are that call's arguments after the input, by name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# `absorber(call, kind, options)` takes a step into the call, or else tells why not. In that reason,
# {} stands for the step. Arithmetic has the options `other`, and whether that `is_spent` and
# `is_left`.
Absorber = Callable[[Any, str, dict[str, Any]], str | None]


class Site(NamedTuple):
    """What the frame knows of the place of a call."""

    # Whether a result may be channels-last where PyTorch's is not.
    keeps_layout: bool
    # Whether the method makes no further use of the input.
    is_spent: bool
    # For a rule that `takes_source`: what gives the input, of which x is then only a likeness.
    source: "Source | None" = None
    # For an operator: the stand-ins for x, if it has any.
    fork: "Fork | None" = None


class Wish(NamedTuple):
    """What the only reader of a value would first convert it to."""

    dtype: torch.dtype | None
    channels_last: bool = False


class Call:
    """An op that has not run yet: `function(x, *arguments, **options)`.

    It `reads` some tensors, and of those it `writes` some. `before` and `fused` name what it has
    absorbed, and `dtype` is that of its result.
    """

    # Whether it goes on, where it meets another op in one operator.
    leads = False
    # An absorber may name another call to take its place.
    successor: "Call | None" = None
    # What gives its input, if that has not run yet. x is then only like that input.
    source: "Source | None" = None
    # The stand-ins for x that it has used up.
    fork: "Fork | None" = None
    # Whether backward must not rely on one of its large inputs, as the model may yet change that.
    is_exposed = False
    # Whether it may go on waiting while an ordered op starts.
    outlasts_norms = False
    writes: Sequence[Tensor | None] = ()
    before: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()

    def __init__(
        self,
        op: str,
        function: Callable[..., Tensor],
        x: Tensor,
        arguments: Sequence[Any],
        absorbers: Mapping[str, Absorber],
    ) -> None:
        self.op, self.function, self.x, self.arguments = op, function, x, arguments
        self.absorbers, self.dtype = absorbers, x.dtype
        self.options: dict[str, Any] = {}
        self.reads = [x]

    def run(self) -> Tensor:
        return self.function(self.x, *self.arguments, **self.options)

    def run_and_fork(self, is_unseen: bool = False) -> "tuple[Tensor, Fork | None]":
        """For a result that the method goes on to use, perhaps in several ways.

        If that `is_unseen`, its gradient may lack the part that comes through the fork.
        """
        return self.run(), None

    def gains_if_unseen(self) -> bool:
        return False

    def take(self, step: str, option: str, value: Any) -> None:
        self.options[option], self.fused = value, (*self.fused, step)
        if isinstance(value, Tensor):
            self.reads.append(value)

    def take_source(self, source: "Source | None") -> None:
        if source is not None:
            self.source, self.dtype, self.reads = source, source.dtype, [*source.reads]

    def take_bias(self, bias: Tensor) -> None:
        self.options["input_bias"], self.before = bias, ("bias",)
        self.reads.append(bias)

    def is_open_to(self, kind: str) -> bool:
        return kind in self.absorbers and "activation" not in self.options

    def is_ours(self) -> bool:
        """False, while it is no more than one of PyTorch's ops."""
        return True

    def shape(self) -> Sequence[int] | None:
        """That of its result, if known."""
        return None if "pooling" in self.options else self.x.shape

    def bias(self) -> Tensor | None:
        """If all that it does is to add a small tensor to x, that tensor, for the next op."""
        return None

    def as_operand(self) -> dict[str, Any] | None:
        """The options with which an absorber of "add of <its op>" can do its work too, if any."""
        return None

    def is_a_source(self, is_shared: bool) -> bool:
        """Whether a later op could do its work along the way."""
        return False

    def with_norm(self, norm: Sequence[Any]) -> "Call":
        """Of a source that BatchNorm takes: both in one. `norm` has its tensors and its eps."""
        raise NotImplementedError

    def is_due(self) -> bool:
        """Whether it can wait no longer, as what it would have computed along the way has run."""
        return self.source is not None and self.source.is_due()

    def grant(self, wish: Callable[[Tensor, Any], Wish], weight: Any) -> None:
        """It may give its result as `wish(x, weight)` says."""


class Source(Call):
    """Another `call`, whose work a later op may do. It absorbs no more, so it can be shared.

    An op that computes its `result` along the way makes itself the `taker`.
    """

    result: Tensor | None = None
    taker: Call | None = None

    def __init__(self, call: Call) -> None:
        super().__init__(call.op, call.function, call.x, (), {})
        self.call, self.source, self.dtype, self.reads = call, call.source, call.dtype, call.reads
        self.before, self.fused = call.before, call.fused

    def run(self) -> Tensor:
        if self.result is None and self.taker is not None:
            self.taker.run()
        if self.result is None:
            self.result = self.call.run()
        return self.result

    def is_ours(self) -> bool:
        return self.taker is None and self.call.is_ours()

    def is_due(self) -> bool:
        return self.result is not None or super().is_due()


class Unseen(Call):
    """Another `call`, whose result has several readers, of which none can show it to other code.

    It absorbs no more, and waits to learn whether the first of them is a product.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(call.op, call.function, call.x, (), {})
        self.call, self.dtype, self.reads = call, call.dtype, call.reads
        self.before, self.fused = call.before, call.fused

    def run(self) -> Tensor:
        return self.call.run()

    def run_and_fork(self, is_unseen: bool = False) -> "tuple[Tensor, Fork | None]":
        return self.call.run_and_fork(is_unseen)


def _itself(x: Tensor) -> Tensor:
    return x


class Fork(Call):
    """Stand-ins for x, through which the gradients of its several readers meet in one of our ops.

    A product may read the one that is `narrow`, and an add the one that is `wide`. It waits like an
    op, and so ends before any code that might change x.
    """

    def __init__(
        self, x: Tensor, narrow: Tensor, wide: Tensor, *, outlasts_norms: bool = False
    ) -> None:
        super().__init__("fork", _itself, x, (), {})
        self.narrow, self.wide, self.outlasts_norms = narrow, wide, outlasts_norms

    def is_ours(self) -> bool:
        return False


class Forked(NamedTuple):
    """An op that has run at once, and has left stand-ins for its input, if that has a gradient."""

    # Empty, if it runs no kernel of ours.
    op: str
    result: Tensor
    fork: Fork | None


class Declined(NamedTuple):
    """Why PyTorch must run a call; and how, if the module's attributes have been read already."""

    reason: str
    run: Callable[[Tensor], Tensor] | None = None


# `start(x, module or options, site)`, for a plain tensor x. None leaves the call to PyTorch.
Start = Callable[[Tensor, Any, Site], Call | Forked | Declined | None]


class Rule(NamedTuple):
    """One kind of call that `patch` understands.

    Unless it `is_ordered` or works in place, the call changes no tensor, so ops can go on waiting.
    """

    kind: str
    # Their forward calls the function of this kind, or else the one that `calls` names.
    modules: tuple[type[nn.Module], ...] = ()
    # If the function is understood too, or its modules can be absorbed: the names of the options.
    parameters: tuple[str, ...] | None = None
    of_module: Start | None = None
    of_call: Start | None = None
    # The op, if that does all the work of the layer.
    op: str = ""
    # Whether it starts from a module, if not from all. Of a kind's rules, the first that suits
    # serves a module, or else the last.
    suits: Callable[[Any], bool] | None = None
    # The same for a function's options. One without it serves no function, unless it is the last.
    suits_call: Callable[[dict[str, Any]], bool] | None = None
    calls: str = ""
    # Whether all ops that wait must run before it starts.
    is_ordered: bool = False
    # Whether it also starts under a compiler, which fuses elementwise ops by itself.
    is_traced: bool = False
    # `takes_bias(bias, x)`: whether an ordered op can add that to its input.
    takes_bias: Callable[[Tensor, Tensor], bool] | None = None
    # It starts from one of these ops that has not run yet, if that `is_a_source`.
    takes_source: tuple[str, ...] = ()
    # Whether a method that has this call is worth patching for that alone.
    is_a_reason: bool = True
    # Whether it starts only from an input that may have other readers, and while no fork waits.
    is_for_branches: bool = False
    # Whether it is one of a transformer's, whose ops gain nothing from fusion on a small input.
    of_rows: bool = False
    # `wish(x, weight)`
    wish: Callable[[Tensor, Any], Wish] | None = None
    # For an input in float32 that is no op's to narrow.
    fork: Callable[[Tensor], Fork | None] | None = None
    # Whether its result may stay channels-last where PyTorch's does not.
    keeps_layout: bool = False
