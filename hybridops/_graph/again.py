"""Gradients by stock's own ops, which run forward again. So they have gradients of their own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybridops._graph.capture import Signature
from hybridops._runtime import torch_private

_DEVICE_TYPES = "cpu", "cuda"


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


class Recomputation:
    """Holds what forward is about to see. A graph that draws numbers does so on the `device`."""

    def __init__(
        self,
        stock: Callable[..., Any],
        signature: Signature,
        inputs: Sequence[Any],
        consulted: Sequence[int],
        device: torch.device | None,
    ) -> None:
        self._stock, self._signature, self._inputs = stock, signature, list(inputs)
        for place in consulted:
            self._inputs[place] = inputs[place].clone()
        fixed = (each for each in enumerate(inputs) if each[0] not in signature.mutated)
        self._versions = {
            i: torch_private.version_of(e)
            for i, e in fixed
            if isinstance(e, Tensor) and not e.is_inference()
        }
        self._autocasts = [
            (e, torch.get_autocast_dtype(e), torch.is_autocast_enabled(e)) for e in _DEVICE_TYPES
        ]
        is_capturing = (
            device is not None
            and device.type == "cuda"
            and torch.cuda.is_current_stream_capturing()
        )
        self._draws = (
            [(each, each.get_state()) for each in _generators(device)]
            if device and not is_capturing
            else []
        )
        self._handed: list[int] = []

    def hand_over(self) -> list[Tensor]:
        """The activations that a checkpoint or an offloading around this call must get to free."""
        if torch_private.saved_tensor_hooks():
            self._handed = [
                i for i in self._versions if not isinstance(self._inputs[i], nn.Parameter)
            ]
        found = [self._inputs[place] for place in self._handed]
        for place in self._handed:
            self._inputs[place] = None
            del self._versions[place]
        return found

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

    def gradients(
        self, handed: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Those of the inputs. What changes in place does so on copies."""
        signature, inputs, deeper = self._signature, list(self._inputs), torch.is_grad_enabled()
        if any(torch_private.version_of(inputs[i]) != seen for i, seen in self._versions.items()):
            raise RuntimeError(
                "an input of this compiled graph has been modified by an inplace operation, and a "
                "backward with create_graph=True needs its earlier values"
            )
        for place, each in zip(self._handed, handed, strict=True):
            inputs[place] = each
        with self._as_in_forward():
            # Fresh views keep apart inputs of which one was made from another.
            wanted = {
                i: e.view_as(e)
                for i, e in enumerate(inputs)
                if isinstance(e, Tensor) and e.requires_grad
            }
            given = [wanted.get(place, each) for place, each in enumerate(inputs)]
            for place in signature.mutated:
                given[place] = given[place].clone()
            outputs = dict(
                enumerate([*(given[place] for place in signature.updated), *self._stock(*given)])
            )
        for place, alias in signature.aliases.items():
            outputs.setdefault(alias.base - len(inputs), torch_private.base_of(outputs[place]))
        pairs = [
            (outputs[i], e)
            for i, e in zip(signature.differentiable, tangents, strict=True)
            if e is not None
        ]
        roots, incoming = [each for each, _ in pairs], [each for _, each in pairs]
        found = torch.autograd.grad(
            roots, [*wanted.values()], incoming, create_graph=deeper, allow_unused=True
        )
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place.get(place) for place in range(len(inputs))]
