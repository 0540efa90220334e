"""Takes Python out of eager calls that recur.

The second call with one signature is recorded, and later ones are replayed by the host runtime,
checks and all: they have passed for that signature. The same goes for each node's backward. Where
sizes keep changing, a call is traced instead, and its tape serves sizes that have never come.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hybridops._runtime import override, torch_private
from hybridops._runtime.replaying import recording, tapes, traced
from hybridops._runtime.replaying.recording import Tensors
from hybridops._runtime.replaying.tapes import Call, Library

_Function = TypeVar("_Function", bound=Callable[..., Any])

_library: Library | None = None
_watcher: Callable[[], None] | None = None
_tokens = itertools.count()
# Counts the changes in how ops are launched.
epoch = 0


def enable(runtime: ModuleType) -> None:
    global _library
    _library = Library(runtime, records_at_once=False)
    forget()


def runtime() -> ModuleType | None:
    """The host runtime, once it is loaded."""
    return _library.runtime if _library else None


def watch(watcher: Callable[[], None] | None) -> None:
    """It is called before each call that may be replayed."""
    global _watcher
    _watcher = watcher


def forget() -> None:
    global epoch
    epoch += 1
    if _library is not None:
        _library.clear()


def settle(guess: object, is_replaced: bool) -> None:
    """The guess is over. Unless it has turned out to be the winner, its tapes go."""
    global epoch
    epoch += is_replaced
    for tape in tapes.release(guess):
        if is_replaced:
            tape.retire()


def _settings(is_told: bool = False) -> tuple[str | None, bool]:
    """What a signature must hold, and the host runtime cannot read by itself.

    No override reaches a function that `is_told` its setting.
    """
    return None if is_told else override.current(), torch_private.uses_nccl()


def replayed(function: _Function) -> _Function:
    """For a function of tensors and plain values that returns a tensor, or a tuple of them.

    What it does must follow from its signature, and it must change nothing but tensors.
    """
    token = next(_tokens)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _library is None:
            return function(*args, **kwargs)
        if (watcher := _watcher) is not None:
            watcher()
        setting = _settings("setting" in kwargs)
        result = _library.table.replay(token, setting, args, kwargs)
        if result is None:
            described = Call(*_library.runtime.description(token, setting, args, kwargs))
            return _library.run(described, lambda a, k: function(*a, **k), args, kwargs)
        return result

    # Dynamo counts recompilations for each code object, and tracebacks show its name.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    vars(functools.update_wrapper(call, function))["_token"] = token
    return cast(_Function, call)


def from_tape(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The result of a function that is `replayed`, if this call has a tape; or else None."""
    if torch.compiler.is_compiling() or _library is None:
        return None
    if (watcher := _watcher) is not None:
        watcher()
    return _library.table.replay(vars(function)["_token"], _settings(), args, {})


class Node:
    """An autograd Function that a tape can hold. Call it where a gradient is wanted.

    `forward(ctx, *inputs)` returns a tuple of tensors, and may set plain attributes of `ctx`.
    `backward(ctx, *gradients)` gets None for an output that was not used, and may leave out the
    gradients after the last tensor's.
    """

    def __init__(
        self, name: str, forward: Callable[..., Sequence[Tensor]], backward: Callable[..., Tensors]
    ) -> None:
        # Compiled autograd can trace a plain function, but no method.
        def padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            # A lookup into the output, as by an embedding, may send a sparse gradient.
            given = [
                g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients
            ]
            found = () if all(each is None for each in given) else backward(ctx, *given)
            return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

        self._forward, self.backward = forward, padded
        methods = {"forward": staticmethod(self._begin), "backward": staticmethod(padded)}
        self._function: Any = type(f"Hybridops{name}", (torch.autograd.Function,), methods)

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        return cast("Sequence[Tensor]", self._function.apply(*inputs))

    def _begin(self, ctx: Any, *inputs: Any) -> Sequence[Tensor]:
        ctx.set_materialize_grads(False)
        recording.thread.costly_steps += 1
        if (recorder := recording.current()) is None:
            return self._forward(ctx, *inputs)
        places = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
        return recorder.node(
            lambda: self._forward(ctx, *inputs),
            [inputs[place] for place in places],
            functools.partial(self._describe, ctx, places),
        )

    def _describe(
        self, ctx: Any, places: Sequence[int], runtime: ModuleType
    ) -> tuple[Tensors, Any, Callable[..., Tensors]]:
        saved, library = ctx.to_save or (), Library(runtime, records_at_once=True)
        attributes = traced.fixed(vars(ctx)) | {"needs_input_grad": ctx.needs_input_grad}
        count = len(saved)

        def call(tensors: Tensors) -> Tensors:
            context = SimpleNamespace(**attributes, saved_tensors=tensors[:count])
            found = self.backward(context, *tensors[count:])
            return [found[place] for place in places]

        def backward(described: tuple[Any, ...], tensors: Tensors) -> Tensors:
            return cast(Tensors, library.run(Call(*described), call, tensors))

        return saved, library.table, backward
