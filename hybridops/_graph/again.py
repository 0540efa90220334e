"""Gradients by stock's own ops, which run forward again. So they have gradients of their own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridops._graph.capture import Signature
from hybridops._runtime import torch_private

_DEVICE_TYPES = "cpu", "cuda"
# How many graphs may have to run again to give one its inputs.
_MAX_DEPTH = 8


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


class _Graft(torch.autograd.Function):
    """The values of one tensor, with the history of another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Dropped(NamedTuple):
    """An input that an earlier graph can make again, so that its memory need not be held."""

    maker: "Recomputation"
    output: int
    geometry: tuple[Any, Any, Any]
    history: Tensor

    @classmethod
    def of(cls, x: Any) -> "_Dropped | None":
        if type(x) is not Tensor:
            return None
        base = x if (found := torch_private.base_of(x)) is None else found
        maker = getattr(base.grad_fn, "again", None)
        if not isinstance(maker, Recomputation) or maker.depth >= _MAX_DEPTH:
            return None
        if x.dtype != base.dtype or maker.made_at[base.output_nr] != torch_private.version_of(x):
            return None
        history = _Graft.apply(x, x.new_empty(()).expand_as(x))
        return cls(maker, base.output_nr, (x.shape, x.stride(), x.storage_offset()), history)


class Roles(NamedTuple):
    """Places among a graph's inputs."""

    tensors: Sequence[int]
    # Those that want a gradient.
    wanting: Sequence[int]
    # Those that have a version, and that the graph does not change.
    unchanged: Sequence[int]
    # Those that it changes, and on whose earlier values a gradient depends.
    consulted: Sequence[int]
    # The activations that forward does not save.
    unsaved: Sequence[int]


class Recomputation:
    """Holds what forward is about to see. A graph that draws numbers does so on the `device`."""

    def __init__(
        self,
        stock: Callable[..., Any],
        signature: Signature,
        inputs: Sequence[Any],
        roles: Roles,
        device: torch.device | None,
    ) -> None:
        self._stock, self._signature, self._inputs = stock, signature, list(inputs)
        self._has_hooks = bool(torch_private.saved_tensor_hooks())
        for place in roles.consulted:
            self._inputs[place] = inputs[place].clone()
        self.depth = _MAX_DEPTH * self._has_hooks
        versions = map(torch_private.version_of, map(inputs.__getitem__, roles.unchanged))
        self._versions = dict(zip(roles.unchanged, versions, strict=True))
        for place in () if self._has_hooks else roles.unsaved:
            if dropped := _Dropped.of(inputs[place]):
                self._inputs[place], self.depth = dropped, max(self.depth, dropped.maker.depth + 1)
                self._versions.pop(place, None)
        self._autocasts = [
            (e, torch.get_autocast_dtype(e), torch.is_autocast_enabled(e)) for e in _DEVICE_TYPES
        ]
        self._draws = []
        if device and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            self._draws = [(each, each.get_state()) for each in _generators(device)]
        self._handed: list[int] = []
        # The versions of the outputs, as forward has left them.
        self.made_at: list[int] = []

    def hand_over(self) -> list[Tensor]:
        """The activations that a checkpoint or an offloading around this call must get to free."""
        if self._has_hooks:
            self._handed = [
                i for i in self._versions if not isinstance(self._inputs[i], nn.Parameter)
            ]
        found = [self._inputs[place] for place in self._handed]
        for place in self._handed:
            self._inputs[place] = None
            del self._versions[place]
        return found

    def _restored(self) -> list[Any]:
        inputs, made = list(self._inputs), dict[Recomputation, dict[int, Any]]()
        if any(torch_private.version_of(inputs[i]) != seen for i, seen in self._versions.items()):
            raise RuntimeError(
                "an input of this compiled graph has been modified by an inplace operation, and a "
                "backward with create_graph=True needs its earlier values"
            )
        for place, each in enumerate(inputs):
            if isinstance(each, _Dropped):
                if (other := each.maker) not in made:
                    made[other] = other._outputs(other._restored())
                values = made[other][each.output].detach().as_strided(*each.geometry)
                with torch.enable_grad():
                    inputs[place] = _Graft.apply(each.history, values)
        return inputs

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for kind, dtype, is_enabled in self._autocasts:
                if is_enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            for generator, state in self._draws:
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield

    def _outputs(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """By their places. What changes in place does so on copies."""
        signature, given = self._signature, list(inputs)
        with self._as_in_forward():
            for place in signature.mutated:
                given[place] = given[place].clone()
            outputs = dict(
                enumerate([*(given[i] for i in signature.updated), *self._stock(*given)])
            )
        for place, alias in signature.aliases.items():
            outputs.setdefault(alias.base - len(given), torch_private.base_of(outputs[place]))
        return outputs

    def gradients(
        self, handed: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Those of the inputs."""
        inputs, deeper = self._restored(), torch.is_grad_enabled()
        for place, each in zip(self._handed, handed, strict=True):
            inputs[place] = each
        with torch.enable_grad():
            # Fresh views keep apart inputs of which one was made from another.
            wanted = {
                i: e.view_as(e)
                for i, e in enumerate(inputs)
                if isinstance(e, Tensor) and e.requires_grad
            }
        outputs = self._outputs([wanted.get(place, each) for place, each in enumerate(inputs)])
        pairs = zip(self._signature.differentiable, tangents, strict=True)
        roots, incoming = zip(*((outputs[i], e) for i, e in pairs if e is not None), strict=True)
        found = torch.autograd.grad(
            roots, [*wanted.values()], incoming, create_graph=deeper, allow_unused=True
        )
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place.get(place) for place in range(len(inputs))]
