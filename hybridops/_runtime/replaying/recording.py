"""Watches one eager call, and writes the tape by which cuda/host/replay.cpp repeats it.

A tape holds allocations, views, launches and autograd nodes. Any other of torch's ops is called
again as it was. Whatever the recorder does not understand leaves the call without a tape.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._runtime import torch_private
from hybridops._runtime.replaying import calls

Tensors = Sequence[Tensor | None]

_ALLOCATING = {
    f"aten::{name}"
    for name in (
        "empty",
        "empty_like",
        "empty_permuted",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
    )
}


class Step(NamedTuple):
    """A method of the runtime's Tape, with its arguments. A `pure` step only makes its outputs."""

    method: str
    arguments: tuple[Any, ...]
    inputs: Sequence[int]
    outputs: Sequence[int]
    pure: bool = False
    # It ran without gradients, as if in an autograd Function that the recorder does not know.
    suspect: bool = False


class _Thread(threading.local):
    recorder: "Recorder | None" = None
    # The launches and the autograd nodes so far. A call without any needs no tape.
    costly_steps = 0
    # The problems so far that have come to a bucket with several others.
    resizes = 0


thread = _Thread()


def current() -> "Recorder | None":
    recorder = thread.recorder
    return recorder if recorder is not None and recorder.is_recording else None


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        return tensors_in([*value.values()])
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


class Recorder(torch_private.QuietMode):
    def __init__(self, runtime: ModuleType, arguments: Tensors) -> None:
        super().__init__()
        self.is_recording, self.spoiled, self.may_retry = True, False, False
        self._runtime, self._grad_mode = runtime, torch.is_grad_enabled()
        self._in_node = False
        # What stands for each guess that the tape will hold.
        self.guesses: list[object] = []
        # By slot. Holding them keeps their identities apart.
        self._tensors = list(arguments)
        self._slots = {id(each): slot for slot, each in enumerate(arguments)}
        self._aliases: list[Tensor] = []
        self._roots: dict[int, int] = {}
        self._steps: list[Step] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if hooks := torch_private.saved_tensor_hooks():
                # A replay calls the hook by itself.
                pack = self._paused()(hooks[0])
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]))
            stack.enter_context(self.pushed())
            thread.recorder = self
            stack.callback(setattr, thread, "recorder", None)
            yield

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        is_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = is_recording and not self.spoiled

    def close(self) -> None:
        """A graph holds its pack hook, and so this recorder, which must not hold that graph."""
        self._tensors.clear()
        self._aliases.clear()

    def spoil(self, may_retry: bool = False) -> None:
        """The first cause decides whether another try could succeed. Later ones follow from it."""
        if not self.spoiled:
            self.is_recording, self.spoiled, self.may_retry = False, True, may_retry

    def _slot(self, tensor: Tensor | None) -> int:
        if tensor is not None and id(tensor) not in self._slots:
            self.spoil()
        return -1 if tensor is None else self._slots.get(id(tensor), -1)

    def _enter(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        return self._slots[id(tensor)]

    def _note(self, step: Step) -> None:
        unseen = self._grad_mode and not torch.is_grad_enabled() and not self._in_node
        self._steps.append(step._replace(suspect=unseen))

    def _call(self, function: Callable[..., Any], inputs: list[int], outputs: list[int]) -> Step:
        return Step(
            "call", (function, inputs, outputs, torch.is_grad_enabled(), ()), inputs, outputs
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with self._paused():
            result = op(*args, **(kwargs or {}))
        # What dtypes promote to follows from the signature.
        if self.is_recording and op is not torch.ops.aten.promote_types.default:
            self._note_op(op, args, kwargs or {}, result)
        return result

    def _note_op(self, op: Any, args: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        given, made = tensors_in(args), tensors_in(result)
        inputs = list(map(self._slot, given))
        parts = result if isinstance(result, list | tuple) else [result]
        absent = sum(each is None for each in parts)
        only_tensors = result is not None and len(made) + absent == len(parts)
        reshapes = torch.Tag.inplace_view in op.tags
        if not only_tensors or reshapes or tensors_in(options):
            self.spoil()
        if self.spoiled:
            return
        if op is torch.ops.aten.detach.default and self._was_just_made(inputs[0]):
            self._slots[id(result)] = inputs[0]
            self._aliases.append(result)
            return
        outputs = list(map(self._enter, made))
        if (boxed := None if absent else calls.boxed(op, args, options, inputs)) is None:
            caller = calls.caller(op, args, options)
            call = self._call(lambda *tensors: tensors_in(caller(*tensors)), inputs, outputs)
        else:
            call = Step("dispatch", (*boxed, outputs, torch.is_grad_enabled()), inputs, outputs)
        if torch_private.schema_of(op).name in _ALLOCATING:
            layout = result.shape, result.stride(), result.dtype
            self._note(Step("allocate", (*outputs, *layout), (), outputs, pure=True))
        # Ops such as `contiguous` may copy, or return their argument.
        elif not (op.is_view and given[0].untyped_storage() is made[0].untyped_storage()):
            self._note(call)
        elif result is not given[0]:
            self._note_views(given[0], made, call)

    def _was_just_made(self, slot: int) -> bool:
        """Torch's factories detach a result that a dispatch mode has kept. That must not make it a
        view on the tape, because nothing could then change it in place.
        """
        last = self._steps[-1] if self._steps else None
        tensor = self._tensors[slot]
        fresh = (
            last is not None and slot in last.outputs and slot not in (*last.inputs, *self._roots)
        )
        return fresh and tensor is not None and not tensor.requires_grad

    def _note_views(self, base: Tensor, views: Sequence[Tensor], call: Step) -> None:
        slot, grad_mode = call.inputs[0], torch.is_grad_enabled()
        self._roots |= dict.fromkeys(call.outputs, self._roots.get(slot, slot))
        # The gradient of as_strided is slow.
        if (grad_mode and base.requires_grad) or views[0].dtype != base.dtype:
            self._note(call._replace(pure=True))
            return
        for output, view in zip(call.outputs, views, strict=True):
            layout = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
            self._note(Step("view", (output, slot, *layout, grad_mode), [slot], [output], True))

    def _address(self, tensor: Tensor | None) -> tuple[int, int]:
        """A launch needs no view to be made, only its offset from what it is a view of."""
        slot = self._slot(tensor)
        root = self._roots.get(slot, slot)
        base = self._tensors[root]
        if slot < 0 or tensor is None or base is None:
            return -1, 0
        return root, tensor.data_ptr() - base.data_ptr()

    def launch(
        self,
        enqueue: Callable[[Tensors, Sequence[float]], None],
        native: tuple[Any, int] | None,
        tensors: Tensors,
        scalars: Sequence[float],
    ) -> None:
        """Calls `enqueue`. `native` is the same as a Runner, with the bytes of its workspace."""
        with self._paused():
            enqueue(tensors, scalars)
        if native:
            operands = list(map(self._address, tensors))
            arguments = native[0], operands, scalars, native[1]
            self._note(Step("launch", arguments, [slot for slot, _ in operands], ()))
        else:
            inputs = list(map(self._slot, tensors))
            self._note(self._call(lambda *operands: enqueue(operands, scalars), inputs, []))

    def node(
        self,
        forward: Callable[[], Sequence[Tensor]],
        inputs: Sequence[Tensor],
        describe: Callable[[ModuleType], tuple[Tensors, Any, Callable[..., Tensors]]],
    ) -> Sequence[Tensor]:
        """Calls the forward of an autograd Function.

        `describe` then tells what it saved, the table for its backward, and what to call on a miss.
        """
        self._in_node = True
        outputs = forward()
        saved, *backward = describe(self._runtime)
        slots = [list(map(self._slot, each)) for each in (inputs, outputs, saved)]
        used = [slot for each in slots for slot in each]
        self._note(Step("attach", (*slots, *backward), used, ()))
        self._in_node = False
        return outputs

    def tape(self, result: Tensor | Tensors) -> Any:
        """The tape of the call that has given this result, or None."""
        single = isinstance(result, Tensor)
        results = list(map(self._slot, [result] if isinstance(result, Tensor) else result))
        devices = {each.get_device() for each in self._tensors if each is not None}
        # Going backwards finds the steps that matter, and the last use of each slot.
        needed, additions = {-2, -1, *results}, []
        for step in reversed(self._steps):
            if step.pure and needed.isdisjoint(step.outputs):
                continue
            self.spoiled |= step.suspect
            last_uses = {*step.inputs, *step.outputs} - needed
            needed |= last_uses
            additions += [*(("drop", (slot,)) for slot in last_uses), step[:2]]
        if self.spoiled or len(devices) != 1:
            return None
        tape = self._runtime.Tape(len(self._tensors), results, single, *devices)
        for method, arguments in reversed(additions):
            getattr(tape, method)(*arguments)
        return tape
