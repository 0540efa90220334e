"""Writes one tape for many sizes. It runs a call again, with traced sizes and without its launches.

That takes only calls which allocate, reorder axes and launch. Any other keeps a tape for each size.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hybridops._runtime.replaying import traced
from hybridops._runtime.replaying.recording import Recorder, Step, Tensors
from hybridops._runtime.replaying.traced import Formulas, Traced, Untraceable, value_of
from hybridops._runtime.replaying.traced_layout import TracedLayout

# What a signature's form has settled, and functions that do nothing or else call one of ATen's ops.
_HARMLESS = {
    *("dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "is_cuda", "is_cpu"),
    *("dim", "is_floating_point", "is_nested", "is_neg", "get_device", "element_size", "data_ptr"),
    *("_is_zerotensor", "_set_grad_enabled", "promote_types", "to", "float"),
}
_REORDERING = {"detach", "movedim", "permute", "transpose", "t", "mT", "unsqueeze", "squeeze"}


def _sizes(arguments: Sequence[Any]) -> Sequence[Any]:
    return arguments[0] if isinstance(arguments[0], tuple | list) else arguments


class _Intercepting(TorchFunctionMode):
    def __init__(self, intercept: Callable[..., Any]) -> None:
        self._intercept = intercept

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._intercept(function, args, kwargs or {})


class Tracer(Recorder):
    """`opened` gives a call's arguments a traced number wherever its form has left one out."""

    def __init__(self, runtime: ModuleType, tensors: Tensors, numbers: Sequence[float]) -> None:
        super().__init__(runtime, tensors)
        self._formulas, self._layouts = Formulas(numbers), dict[int, TracedLayout]()
        self._unused = iter(self._formulas.inputs)

    def _next(self, number: Any) -> Any:
        if type(number) is int and number <= 1:
            return number
        found = next(self._unused)
        if found.value != number:
            raise Untraceable
        found.value = number
        return found

    def opened(self, given: Any, depth: int = 0) -> Any:
        """In the order of cuda/host/signature.h."""
        if isinstance(given, Tensor):
            shape, strides = (tuple(map(self._next, e)) for e in (given.shape, given.stride()))
            self._layouts.setdefault(id(given), TracedLayout(shape, strides))
        elif type(given) is dict:
            return {name: self.opened(each, 1) for name, each in given.items()}
        elif type(given) in (tuple, list):
            return type(given)(self.opened(each, depth + 1) for each in given)
        return self._next(given) if depth > 1 and type(given) in (int, float) else given

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # A checkpoint must not count what this run saves.
        unseen = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)
        with unseen, super().watching(), _Intercepting(self._intercept):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_recording and op is not torch.ops.aten.promote_types.default:
            raise Untraceable
        return op(*args, **kwargs or {})

    def _intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if (name in _HARMLESS and "memory_format" not in kwargs) or not self.is_recording:
            return function(*args, **kwargs)
        x, *rest = args
        own = self._layouts[id(x)] if isinstance(x, Tensor) else TracedLayout((), ())
        if name in ("shape", "size", "stride", "numel", "is_contiguous"):
            return own.shape if name == "shape" else getattr(own, name)(*rest, **kwargs)
        if name == "contiguous" and own.is_contiguous(**kwargs):
            return x
        with self._paused():
            layout = self._layout_after(name, function, args, kwargs)
            made: Tensor = function(*traced.mapped(value_of, args), **kwargs)
            self._adopt(made, layout)
            if "empty" in name:
                slot = self._slot(made)
                self._note(Step("allocate", (slot, *layout, made.dtype), (), [slot], pure=True))
            else:
                self._note_view(made, x, function, rest)
        return made

    def _layout_after(self, name: str, function: Any, args: Any, kwargs: Any) -> TracedLayout:
        x, *rest = args
        if not kwargs.keys() <= {"dtype", "device"} or (kwargs and "empty" not in name):
            raise Untraceable
        if name in _REORDERING:
            return self._layouts[id(x)].reordered(lambda x: function(x, *traced.fixed(rest)))
        if name in ("view", "reshape"):
            return self._layouts[id(x)].reshaped(_sizes(rest))
        if name == "empty_like":
            return self._layouts[id(x)].like()
        if name == "empty_permuted":
            return TracedLayout.dense(x, traced.fixed(rest[0]))
        if name == "new_empty_strided":
            return TracedLayout(*map(tuple, rest))
        if name in ("empty", "new_empty"):
            return TracedLayout.dense(_sizes(args if name == "empty" else rest))
        raise Untraceable

    def _adopt(self, made: Tensor, layout: TracedLayout) -> None:
        shape, strides = traced.mapped(value_of, layout)
        axes = zip(shape, strides, made.stride(), strict=True)
        if made.shape != shape or any(size > 1 and due != has for size, due, has in axes):
            raise Untraceable
        self._layouts[id(made)] = layout
        self._enter(made)

    def _note_view(self, view: Tensor, base: Tensor, function: Any, rest: Sequence[Any]) -> None:
        slot, source = self._slot(view), self._slot(base)
        self._roots[slot] = self._roots.get(source, source)
        if view.grad_fn is None:
            arguments = slot, source, *self._layouts[id(view)], 0, torch.is_grad_enabled()
            step = Step("view", arguments, [source], [slot])
        else:  # the gradient of as_strided is slow
            options = traced.fixed(rest)
            step = self._call(lambda x: function(x, *options), [source], [slot])
        self._note(step._replace(pure=True))

    def launch(self, *_: Any) -> None:
        """That of a plan for one size."""
        raise Untraceable

    def launch_resizable(
        self, work: Any, tensors: Tensors, extras: Sequence[tuple[int, Any]], *others: Any
    ) -> None:
        """`work` is a Runner, and the `others` are its scalars and the bytes of its workspace."""
        operands = [*map(self._address, tensors), *extras]
        self._note(Step("launch", (work, operands, *others), [slot for slot, _ in operands], ()))

    def call(self, function: Callable[..., None], tensors: Tensors, numbers: list[Traced]) -> None:
        """A replay gives the function these tensors, and then the numbers' values."""
        inputs = [*map(self._slot, tensors)]
        self._note(Step("call", (function, inputs, [], False, numbers), inputs, ()))

    def tape(self, result: Tensor | Tensors) -> Any:
        if tape := super().tape(result):
            tape.set_formulas(self._formulas.lines)
        return tape
