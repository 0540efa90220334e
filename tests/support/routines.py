"""A small model, and how a user's routine on it is held to the same routine on a stock one."""

import random

import numpy as np
import torch
from torch import nn

import hybridops
from parity import DEVICE

# On a GPU, enough for CUDA graphs to replay.
CALLS = 9 if DEVICE == "cuda" else 3


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gain = (
            nn.Conv2d(4, 4, 3, 1, 1, bias=False),
            nn.BatchNorm2d(4),
            1.5,
        )

    def forward(self, x):
        return (self.gain * self.norm(self.conv(x)) + x).relu()


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Small(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.first, self.second, self.head = Unit(), Unit(), nn.Linear(4, 3)
        self.between = Doing(between) if between else nn.Dropout(0.0)

    def forward(self, x, features=False):
        early = self.first(x)
        scores = self.head(self.second(self.between(early)).mean((2, 3)))
        return (scores, early) if features else scores


def image(count=2, side=4):
    return torch.randn(count, 4, side, side, device=DEVICE)


def gradients(model):
    return [None if each.grad is None else each.grad.clone() for each in model.parameters()]


def assert_as_stock(routine, make=Small, tolerance=1e-3):
    """`routine(model)` yields what its user looks at. The generators must end alike too."""
    found = []
    for prepare in (hybridops.patch, lambda model: model):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        model = prepare(make().to(DEVICE))
        seen = [*routine(model)]
        draws = random.random(), np.random.rand(), torch.rand(2, device=DEVICE)
        found.append((seen, model.state_dict(), draws))
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance, equal_nan=True)


def training(model):
    for _ in range(CALLS):
        model.zero_grad()
        (y := model(image())).float().square().sum().backward()
        yield y, gradients(model)
