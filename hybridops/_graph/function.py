"""Runs a graph's two programs under an autograd Function, as if stock's ops had run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from hybridops._base import graphs
from hybridops._dispatch import dispatcher, operators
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


def _bundled(values: Sequence[Any]) -> Tensor:
    """One tensor whose memory holds on to them all, since a checkpoint spends long on each."""
    bundle = torch.empty(1, device="cpu")
    detached = [each.detach() if isinstance(each, Tensor) else each for each in values]
    vars(bundle.untyped_storage())["values"] = detached
    return bundle


def _save(ctx: Any, own: Sequence[Any], handed: Sequence[Any], has_several_results: bool) -> None:
    """The program's `own` values need no history, unlike those that are `handed` over."""
    ctx.count, ctx.is_bundled = len(own), bool(torch_private.checkpoint_hooks())
    if ctx.is_bundled:
        ctx.others, ctx.strides, ctx.versions = {}, {}, None
        ctx.save_for_backward(_bundled(own), *handed)
        return
    values = [*own, *handed]
    tensors = [each if isinstance(each, Tensor) else None for each in values]
    ctx.others = {place: each for place, each in enumerate(values) if tensors[place] is None}
    # A hook may give a tensor back in another layout, and a mask follows the one that it had.
    has_hooks = torch_private.saved_tensor_hooks()
    ctx.strides = (
        {i: e.stride() for i, e in enumerate(tensors) if e is not None} if has_hooks else {}
    )
    ctx.versions = [*map(_version, tensors)] if has_several_results and not has_hooks else None
    ctx.save_for_backward(*tensors)


def _saved(ctx: Any) -> dict[int, Any]:
    """By their places. After a backward that has freed its share, only the others are left."""
    if ctx.left is not None:
        return {
            place: each for place, (each, version) in ctx.left.items() if _version(each) == version
        }
    if ctx.is_bundled:
        bundle, *handed = [ctx.unpack()] if ctx.unpack else ctx.saved_tensors
        return dict(enumerate([*vars(bundle.untyped_storage())["values"], *handed]))
    try:
        found: dict[int, Any] = dict(enumerate(ctx.saved_tensors)) | ctx.others
    except RuntimeError:
        if ctx.versions is None:
            raise
        # One has changed in place. That does no harm if only an unused result's gradient reads it.
        pairs = enumerate(zip(torch_private.saved_unchecked(ctx), ctx.versions, strict=True))
        found = {place: x for place, (x, due) in pairs if _version(x) == due} | ctx.others
    for place, strides in ctx.strides.items():
        if found[place].stride() != strides and 0 not in strides:
            found[place] = graphs.pin(found[place], strides)
    return found


def _free(ctx: Any, unread: dict[int, Any]) -> None:
    """Stock frees only what this backward reads. Another output's may yet come."""
    ctx.left = {
        i: (e.detach() if isinstance(e, Tensor) else e, _version(e)) for i, e in unread.items()
    }
    ctx.again = ctx.others = ctx.unpack = None
    ctx.maybe_clear_saved_tensors()


def _postpone(ctx: Any) -> None:
    """The bundle outlasts a backward that does not open it, as another output's may yet come."""
    if ctx.again and ctx.count:
        ctx.unpack = torch_private.first_saved_later(ctx)
    ctx.again = None


def _version(saved: Any) -> int:
    return torch_private.version_of(saved) if isinstance(saved, Tensor) else 0


class HybridopsGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Compiled, str, list[int], Any], again: Any, *_: Any) -> Any:
        """Autograd sees only the inputs that want a gradient, as each one costs it time."""
        (compiled, setting, symbols, inputs), ctx.again = call, again
        signature, handed = compiled.signature, again.hand_over()
        only_saves = torch_private.ends_recomputation(1 + len(handed))  # with the bundle
        outputs, saved, ctx.ticket = compiled.run_forward(setting, symbols, inputs, only_saves)
        for x in (inputs[place] for place in compiled.steady):
            if not is_steady(x):  # which no guard tells
                saved = [each.clone() if each is x else each for each in saved]
        ctx.call, ctx.left, ctx.unpack = call[:3], None, None
        _save(ctx, saved, handed, len(signature.differentiable) > 1)
        # A view that a Function returns could not be changed in place.
        outputs = [each.detach() if isinstance(each, Tensor) else each for each in outputs]
        again.made_at = [*map(_version, outputs)]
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
            handed = [each for place, each in _saved(ctx).items() if place >= ctx.count]
            return compiled.for_autograd(ctx.again.gradients(handed, tangents))
        program, reads = compiled.backward(
            frozenset(i for i, each in enumerate(tangents) if each is None)
        )
        # Stock would not run a checkpoint's function again, nor move its statistics.
        is_postponed = ctx.is_bundled and not reads
        saved = {} if is_postponed else _saved(ctx)
        if not reads <= saved.keys():
            if ctx.left is None:
                _ = ctx.saved_tensors  # which raises for the one that has changed
            raise RuntimeError(_FREED)
        ticket, ctx.ticket = ctx.ticket, None
        found = ticket.backward(program, reads, saved, tangents) if ticket else None
        given = [saved[i] if i in reads else None for i in range(ctx.count)] + tangents
        if is_postponed and not torch_private.keeps_graph():
            _postpone(ctx)
        elif not torch_private.keeps_graph():
            _free(ctx, {i: saved[i] for i in saved.keys() - reads if i < ctx.count})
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
