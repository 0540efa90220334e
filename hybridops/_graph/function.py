"""Runs a graph's two programs under an autograd Function, as if stock's ops had run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from hybridops._dispatch import dispatcher, operators
from hybridops._graph import saving
from hybridops._graph.again import Recomputation, Roles
from hybridops._graph.capture import Signature
from hybridops._graph.cuda_graphs.launcher import Launcher
from hybridops._graph.program import Program
from hybridops._graph.symbols import Symbols
from hybridops._runtime import override, torch_private

# Autograd's own error starts so, and programs look for these words.
_FREED = (
    "Trying to backward through the graph a second time, but the first backward has freed what "
    "this compiled graph saved. Pass retain_graph=True to the first one."
)
_TRACED_FUNCTION = (
    "torch.compile has traced an autograd Function, which then has no second derivative. "
    "For create_graph=True, use hybridops.patch instead."
)


def is_steady(x: Any) -> bool:
    """Whether autograd forbids changing it in place, and it is no parameter either."""
    return type(x) is Tensor and x.is_leaf and x.requires_grad


class Backward(NamedTuple):
    """The program for one set of arriving gradients, and the places of what it reads."""

    program: Program
    reads: frozenset[int]


@dataclass(frozen=True, eq=False)
class Compiled:
    """`backward(missing)` takes the places of the tangents that do not arrive.

    `probe` is a tensor on the device of the kernels. The `steady` inputs are saved only because
    they were so at the capture.
    """

    stock: GraphModule
    signature: Signature
    symbols: Symbols
    forward: Program
    launcher: Launcher
    backward: Callable[[frozenset[int]], Backward]
    probe: Tensor
    steady: Sequence[int]
    roles: Roles
    is_random: bool

    def run_forward(
        self, setting: str, symbols: Sequence[int], inputs: Sequence[Any], only_saves: bool = False
    ) -> Any:
        """The outputs, the saved values, and the launcher's ticket."""
        program = self.forward.saving if only_saves else self.forward

        def directly() -> Any:
            given = list(inputs)
            for place in self.signature.hidden:
                given[place] = given[place].data
            with torch.no_grad(), torch_private.without_autocast():
                return program.run(setting, symbols, given)

        outputs, saved, ticket = self.launcher.forward(setting, symbols, inputs, directly)
        if ticket and ticket.recording and self.signature.counted:
            torch.autograd.graph.increment_version([inputs[i] for i in self.signature.counted])
        return outputs, saved, ticket

    def for_autograd(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return None, None, *map(gradients.__getitem__, self.roles.wanting)

    def _has_overlap(self, inputs: Sequence[Any]) -> bool:
        """Whether an input that changes shares its memory with another, as no guard can tell."""
        storages = [*map(torch_private.storage_of, map(inputs.__getitem__, self.roles.tensors))]
        if len(set(storages)) == len(storages):
            return False
        return any(
            storages.count(torch_private.storage_of(inputs[i])) > 1 for i in self.signature.mutated
        )

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        signature, setting = self.signature, override.backend()
        is_stocks = not dispatcher.covers(self.probe, setting) or self.launcher.awaits_kernels()
        if is_stocks or (signature.mutated and self._has_overlap(inputs)):
            found: Sequence[Any] = self.stock.forward(*inputs)
            return found
        symbols = self.symbols.read(inputs)
        if signature.differentiable:
            given = list(inputs)
            for place in signature.updated:
                given[place] = given[place].clone()  # backward may need its earlier values
            device = self.probe.device if self.is_random else None
            again = Recomputation(self.stock.forward, signature, given, self.roles, device)
            wanting = map(given.__getitem__, self.roles.wanting)
            outputs = list(HybridopsGraph.apply((self, setting, symbols, given), again, *wanting))
        else:
            outputs = self.run_forward(setting, symbols, inputs)[0]
        for place, fresh in zip(signature.updated, outputs, strict=False):
            inputs[place].copy_(fresh)
        for place, (base, requires_grad) in signature.aliases.items():
            outputs[place] = _view((*inputs, *outputs)[base], outputs[place], requires_grad)
        if signature.grad_mode is not None:
            torch.set_grad_enabled(signature.grad_mode)
        return outputs[len(signature.updated) :][: signature.results]


def _view(base: Tensor, geometry: Any, requires_grad: bool) -> Tensor:
    if geometry is None:
        return base
    shape, strides, offset = geometry
    base = base if requires_grad or not base.requires_grad else base.detach()
    with torch.set_grad_enabled(requires_grad):
        return base.as_strided(shape, strides, base.storage_offset() + offset)


class HybridopsGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Compiled, str, list[int], Any], again: Any, *_: Any) -> Any:
        """Autograd sees only the inputs that want a gradient, as each one costs it time."""
        (compiled, setting, symbols, inputs), ctx.again = call, again
        signature, handed = compiled.signature, again.hand_over()
        ctx.call, ctx.is_bundled = call[:3], bool(torch_private.checkpoint_hooks())
        only_saves = ctx.is_bundled and torch_private.ends_recomputation(1 + len(handed))
        outputs, saved, ctx.ticket = compiled.run_forward(setting, symbols, inputs, only_saves)
        for x in (inputs[place] for place in compiled.steady):
            if not is_steady(x):  # which no guard tells
                saved = [each.clone() if each is x else each for each in saved]
        saving.save(ctx, saved, handed, len(signature.differentiable) > 1)
        # A view that a Function returns could not be changed in place.
        outputs = [each.detach() if isinstance(each, Tensor) else each for each in outputs]
        again.made_at = [*map(saving.version, outputs)]
        fixed = (each for i, each in enumerate(outputs) if i not in signature.differentiable)
        ctx.mark_non_differentiable(*(each for each in fixed if isinstance(each, Tensor)))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        compiled, setting, symbols = ctx.call
        tangents = [incoming[place] for place in compiled.signature.differentiable]
        arrived = [each for each in tangents if each is not None]
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        is_unusual = operators.is_traced(*arrived) or any(each.is_sparse for each in arrived)
        if is_unusual or operators.composes_backward():
            if ctx.again is None:
                raise RuntimeError(_FREED)
            if torch.is_grad_enabled() and "autograd_function_apply" in compiled.stock.code:
                raise RuntimeError(_TRACED_FUNCTION)
            handed = [each for place, each in saving.restore(ctx).items() if place >= ctx.count]
            return compiled.for_autograd(ctx.again.gradients(handed, tangents))
        missing = frozenset(i for i, each in enumerate(tangents) if each is None)
        program, reads = compiled.backward(missing)
        # If nothing is read, stock does not run a checkpoint's function, nor move its statistics.
        saved = saving.restore(ctx) if reads or not ctx.is_bundled else {}
        if not reads <= saved.keys():
            if ctx.left is None:
                _ = ctx.saved_tensors  # which raises for the one that has changed
            raise RuntimeError(_FREED)
        ticket, ctx.ticket = ctx.ticket, None
        found = ticket.backward(program, reads, saved, tangents) if ticket else None
        given = [saved[i] if i in reads else None for i in range(ctx.count)] + tangents
        if not torch_private.keeps_graph():
            saving.free(ctx, saved, reads, bool(missing))
        elif ticket:  # which may have moved tensors out of its pool
            ctx.others = {place: saved[place] for place in ctx.others}
        pace = ticket and ticket.pace
        del saved, arrived, tangents, ticket
        if found is None:
            with torch_private.without_autocast(), override.use_backend(setting):
                found = program.run(setting, symbols, given)
        if pace:
            pace.stop()
        return compiled.for_autograd(found)
