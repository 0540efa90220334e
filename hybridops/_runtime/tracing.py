"""Writes one tape for many sizes. It runs a call again, with traced sizes and without its launches.

That takes only calls which allocate, reorder axes and launch. Any other keeps a tape for each size.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hybridops._runtime import traced
from hybridops._runtime.recording import Recorder, Step, Tensors
from hybridops._runtime.traced import Formulas, Traced, value_of

# What a signature's form has settled, and functions that do nothing or else call one of ATen's ops.
_HARMLESS = {
    *("dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "is_cuda", "is_cpu"),
    *("dim", "is_floating_point", "is_nested", "is_neg", "get_device", "element_size", "data_ptr"),
    *("_is_zerotensor", "_set_grad_enabled", "promote_types", "to", "float"),
}
_REORDERING = {"detach", "movedim", "permute", "transpose", "t", "mT", "unsqueeze", "squeeze"}
_CHANNELS_LAST = torch.channels_last, torch.channels_last_3d


class Untraceable(Exception):
    pass


class _Layout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    @classmethod
    def dense(cls, shape: Sequence[Any], order: Sequence[int] | None = None) -> "_Layout":
        """Its dimensions lie in this order, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return cls(tuple(shape), tuple(strides))

    def lies_in(self, order: Sequence[int] | None) -> bool:
        axes = zip(*self, self.dense(self.shape, order).strides, strict=True)
        return all(size == 1 or has == due for size, has, due in axes)

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        if memory_format == torch.contiguous_format:
            return self.lies_in(None)
        rank = 4 + _CHANNELS_LAST.index(memory_format)
        return len(self.shape) == rank and self.lies_in([0, *range(2, rank), 1])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def like(self) -> "_Layout":
        order = sorted(range(len(self.shape)), key=lambda axis: -value_of(self.strides[axis]))
        if not self.lies_in(order):
            raise Untraceable
        return self

    def reordered(self, function: Callable[[Tensor], Tensor]) -> "_Layout":
        """What the function does shows on a tensor whose axes have telling strides."""
        sizes = [1 if size == 1 else 2 for size in self.shape]
        marks = range(3, 3 + 2 * len(sizes), 2)
        found = function(torch.empty_strided(sizes, [*marks], device="meta"))
        meant = {1: (1, 1)}
        for mark, size, stride in zip(marks, *self, strict=True):
            meant |= {mark: (size, stride), 2 * mark: (1, size * stride)}
        shape, strides = ([meant[mark][i] for mark in found.stride()] for i in range(2))
        return _Layout(tuple(shape), tuple(strides))

    def reshaped(self, shape: Sequence[Any]) -> "_Layout":
        known = math.prod(size for size in shape if size != -1)
        found = self.dense([self.numel() // known if size == -1 else size for size in shape])
        if not (self.is_contiguous() and found.numel() == self.numel()):
            raise Untraceable
        return found


def _sizes(arguments: Sequence[Any]) -> Sequence[Any]:
    return arguments[0] if isinstance(arguments[0], tuple | list) else arguments


class _Listening(TorchFunctionMode):
    def __init__(self, hear: Callable[..., Any]) -> None:
        self._hear = hear

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._hear(function, args, kwargs or {})


class Tracer(Recorder):
    """Gives the `arguments` of a call with a traced number wherever its form has left one open."""

    def __init__(self, runtime: ModuleType, tensors: Tensors, numbers: Sequence[float]) -> None:
        super().__init__(runtime, tensors)
        self._formulas, self._layouts = Formulas(numbers), dict[int, _Layout]()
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
            self._layouts.setdefault(id(given), _Layout(shape, strides))
        elif type(given) is dict:
            return {name: self.opened(each, 1) for name, each in given.items()}
        elif type(given) in (tuple, list):
            return type(given)(self.opened(each, depth + 1) for each in given)
        return self._next(given) if depth > 1 and type(given) in (int, float) else given

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # A checkpoint must not count what this run saves.
        unseen = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)
        with unseen, super().watching(), _Listening(self._hear):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.listening and op is not torch.ops.aten.promote_types.default:
            raise Untraceable
        return op(*args, **kwargs or {})

    def _hear(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if (name in _HARMLESS and "memory_format" not in kwargs) or not self.listening:
            return function(*args, **kwargs)
        x, *rest = args
        own = self._layouts[id(x)] if isinstance(x, Tensor) else _Layout((), ())
        if name in ("shape", "size", "stride", "numel", "is_contiguous"):
            return own.shape if name == "shape" else getattr(own, name)(*rest, **kwargs)
        if name == "contiguous" and own.is_contiguous(**kwargs):
            return x
        with self._deaf():
            layout = self._layout_after(name, function, args, kwargs)
            made: Tensor = function(*traced.mapped(value_of, args), **kwargs)
            self._adopt(made, layout)
            if "empty" in name:
                slot = self._slot(made)
                self._note(Step("allocate", (slot, *layout, made.dtype), (), [slot], pure=True))
            else:
                self._note_view(made, x, function, rest)
        return made

    def _layout_after(self, name: str, function: Any, args: Any, kwargs: Any) -> _Layout:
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
            return _Layout.dense(x, traced.fixed(rest[0]))
        if name == "new_empty_strided":
            return _Layout(*map(tuple, rest))
        if name in ("empty", "new_empty"):
            return _Layout.dense(_sizes(args if name == "empty" else rest))
        raise Untraceable

    def _adopt(self, made: Tensor, layout: _Layout) -> None:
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
