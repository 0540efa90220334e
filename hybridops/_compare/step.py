"""One step of a copy of the user's model: forward, and backward if gradients are on."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridops._compare.copies import copy_of, same_draws, tensors_in


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Results(NamedTuple):
    """The floating outputs, and the gradients of the parameters and the inputs, on the CPU."""

    outputs: list[Tensor]
    gradients: list[Tensor | None]
    draws: bool


class Step:
    def __init__(self, model: nn.Module, inputs: Inputs, device: torch.device) -> None:
        self.model, self._inputs, self.device = model, inputs, device
        self._gradients: dict[object, Tensor] = {}

    @contextlib.contextmanager
    def prepared(self) -> Iterator[Inputs]:
        """Gives what `run` needs. Every step has the same input and the same random numbers."""
        # Within one block of autocast, later steps would otherwise be spared the weights' casts.
        torch.clear_autocast_cache()
        try:
            with same_draws([self.device.index] if self.device.type == "cuda" else []):
                inputs = copy_of(self._inputs)
                self._wait()
                yield inputs
        finally:
            self.model.zero_grad()
            torch.clear_autocast_cache()

    def run(self, inputs: Inputs) -> list[Tensor]:
        """Returns the floating outputs, once the GPU is idle. Any losses go backward alone."""
        result = self.model(*inputs.args, **inputs.kwargs)
        outputs = [each for each in tensors_in(result) if each.is_floating_point()]
        roots = [each for each in outputs if each.requires_grad and torch.is_grad_enabled()]
        if roots := [each for each in roots if each.dim() == 0] or roots:
            with torch.autocast(self.device.type, enabled=False):
                torch.autograd.backward(roots, [self._gradient(*e) for e in enumerate(roots)])
        self._wait()
        return outputs

    def results(self) -> Results:
        with self.prepared() as inputs:
            leaves = [*self.model.parameters(), *tensors_in(inputs)]
            before = self._random_state()
            outputs = [each.detach().cpu() for each in self.run(inputs)]
            gradients = [each.grad if each.is_leaf else None for each in leaves]
            on_cpu = [each if each is None else each.to_dense().cpu() for each in gradients]
            return Results(outputs, on_cpu, not torch.equal(before, self._random_state()))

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
