"""One step of a model or a function: its call, and backward if gradients are on."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridops._compare.copies import copy_of, tensors_in
from hybridops._patch.keeping import Held, same_draws


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Results(NamedTuple):
    """The floating outputs, and the gradients of the parameters and the inputs, on the CPU."""

    outputs: list[Tensor]
    gradients: list[Tensor | None]
    draws: bool


class Step:
    """`held` has what the call works on. Each step gets a copy of all else among the inputs."""

    def __init__(
        self, call: Callable[..., Any], held: Held, inputs: Inputs, device: torch.device
    ) -> None:
        self.call, self.held, self._inputs, self.device = call, held, inputs, device
        self._gradients: dict[object, Tensor] = {}
        self._leaves = [each for each in held.tensors if each.is_leaf and each.requires_grad]
        # Unknown until the first call. The user's training step has a backward of its own.
        self._has_backward: bool | None = None

    @contextlib.contextmanager
    def prepared(self) -> Iterator[Inputs]:
        """Gives what `run` needs. Every step has the same input and the same random numbers."""
        # Within one block of autocast, later steps would otherwise be spared the weights' casts.
        torch.clear_autocast_cache()
        try:
            with same_draws([self.device.index] if self.device.type == "cuda" else []):
                inputs = copy_of(self._inputs, sharing=self.held.objects())
                self._wait()
                yield inputs
        finally:
            for each in self._leaves:
                each.grad = None
            torch.clear_autocast_cache()

    def run(self, inputs: Inputs) -> list[Tensor]:
        """Returns the floating outputs, once the GPU is idle. Any losses go backward alone."""
        if self._has_backward is None:
            with self._noting(inputs) as gradients:
                result = self.call(*inputs.args, **inputs.kwargs)
            self._has_backward = any(each is not None for each in gradients)
        else:
            result = self.call(*inputs.args, **inputs.kwargs)
        outputs = [each for each in tensors_in(result) if each.is_floating_point()]
        is_due = torch.is_grad_enabled() and not self._has_backward
        roots = [each for each in outputs if each.requires_grad and is_due]
        if roots := [each for each in roots if each.dim() == 0] or roots:
            with torch.autocast(self.device.type, enabled=False):
                torch.autograd.backward(roots, [self._gradient(*e) for e in enumerate(roots)])
        self._wait()
        return outputs

    @contextlib.contextmanager
    def _noting(self, inputs: Inputs) -> Iterator[list[Tensor | None]]:
        """The gradients of the parameters and of the inputs, which a step may clear by itself."""
        given = tensors_in(inputs, set(map(id, self.held.objects())))
        leaves = [*self._leaves, *(each for each in given if each.is_leaf and each.requires_grad)]
        found: list[Tensor | None] = [None] * len(leaves)

        def note(place: int, gradient: Tensor | None) -> None:
            if gradient is not None:
                own, earlier = gradient.detach().to_dense().to("cpu", copy=True), found[place]
                found[place] = own if earlier is None else earlier + own

        with contextlib.ExitStack() as stack:
            for place, each in enumerate(leaves):
                stack.enter_context(each.register_hook(functools.partial(note, place)))
            yield found

    def results(self) -> Results:
        with self.held.kept(), self.prepared() as inputs, self._noting(inputs) as gradients:
            before = self._random_state()
            outputs = [each.detach().to("cpu", copy=True) for each in self.run(inputs)]
            return Results(outputs, gradients, not torch.equal(before, self._random_state()))

    def _gradient(self, number: int, output: Tensor) -> Tensor:
        """1 for a loss. Otherwise random, with a norm of about 1, and the same in every dtype."""
        key = number, output.shape
        if key not in self._gradients:
            generator = torch.Generator(output.device).manual_seed(number)
            values = torch.randn(output.shape, generator=generator, device=output.device)
            scale = 2.0 ** -round(math.log2(max(output.numel(), 1)) / 2)
            values = values.bfloat16() * scale if output.dim() else values.fill_(1)
            self._gradients[key] = torch.empty_like(output).copy_(values)
        return self._gradients[key]

    def _random_state(self) -> Tensor:
        is_gpu = self.device.type == "cuda"
        return torch.cuda.get_rng_state(self.device) if is_gpu else torch.get_rng_state()

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
