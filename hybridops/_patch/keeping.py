"""Lets a user's callable run for a report or a comparison, and puts back what it has changed."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hybridops._patch import holders


@contextlib.contextmanager
def same_draws(gpus: Iterable[int]) -> Iterator[None]:
    """Afterwards, the generators of torch, of numpy and of Python are where they were."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(gpus)):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class Held:
    """The modules, the tensors and the optimizers that a callable and its arguments reach."""

    def __init__(self, function: object, *arguments: object) -> None:
        found = [*holders.held_by(function, follows_code=True)]
        others = [each for given in arguments for _, each in holders.held_by(given)]
        found += (("", each) for each in others if not isinstance(each, Tensor))
        # Only the user's own step changes parameters.
        self._may_train = not isinstance(getattr(function, "__self__", function), nn.Module)
        self.modules = [(path, each) for path, each in found if isinstance(each, nn.Module)]
        self._stateful: list[Any] = [
            each
            for _, each in found
            if hasattr(type(each), "load_state_dict") and not isinstance(each, nn.Module)
        ]
        tensors = [each for _, each in found if isinstance(each, Tensor)]
        tensors += (x for _, each in self.modules for x in (*each.parameters(), *each.buffers()))
        self.tensors = [*{id(x): x for x in tensors if not nn.parameter.is_lazy(x)}.values()]

    def objects(self) -> list[object]:
        return [*(each for _, each in self.modules), *self._stateful]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Meanwhile no tensor has an earlier gradient."""
        changing = (x for x in self.tensors if self._may_train or not isinstance(x, nn.Parameter))
        values = [(x, x.detach().to("cpu", copy=True)) for x in changing if not x.is_meta]
        states = [(each, copy.deepcopy(each.state_dict())) for each in self._stateful]
        modes = [(each, each.training) for _, root in self.modules for each in root.modules()]
        gradients = [(x, x.grad) for x in self.tensors if x.is_leaf and x.requires_grad]
        with same_draws({x.device.index for x in self.tensors if x.is_cuda}):
            try:
                for x, _ in gradients:
                    x.grad = None
                yield
            finally:
                for x, gradient in gradients:
                    x.grad = gradient
                for x, before in values:
                    if x.shape == before.shape and not torch.equal(x.detach().cpu(), before):
                        with torch.inference_mode(x.is_inference()):
                            x.data.copy_(before)
                for each, state in states:
                    each.load_state_dict(state)
                for module, training in modes:
                    module.training = training
