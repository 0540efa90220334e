"""Forwards that alias, change in place, switch modes and use much of Python, as stock runs them."""

import functools
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from parity import DEVICE
from patching import Parts, assert_patch_keeps, fuses, stirred, with_forward

pytestmark = pytest.mark.usefixtures("full_precision")
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
CASES = []


def case(forward):
    CASES.append(forward)
    return forward


def data():
    return torch.randn(2, 4, 4, 4, device=DEVICE)


@case
def nested_calls(self, x):
    y = F.max_pool2d(self.relu(x + self.bn(x)), 2)
    return F.silu(F.max_pool2d(torch.tanh(self.other(x)), 2) + self.gn(y), inplace=True)


@case
def used_again(self, x):
    y = self.bn(x)
    z = self.relu(y)
    return y, z


@case
def changed_through_an_alias(self, x):
    y = self.bn(x)
    z = y
    y = self.relu_(y)
    return z * 2, y


@case
def input_changed_meanwhile(self, x):
    with torch.no_grad():
        x = x.clone()
        a = self.bn(x)
        x = self.relu_(x)
        a = self.relu(a)
        b = self.other(x)
        x *= x
        b = self.relu(b)
        c = self.gn(x)
        x[0] = 1
    return self.conv(a + b + self.relu(c))


@case
def residual_changed_meanwhile(self, x):
    skip = self.conv(x)
    y = self.bn(x) + skip
    skip += 1
    return self.relu(y), skip


@case
def residual_changed_afterwards(self, x):
    skip = self.conv(x)
    y = F.silu(self.bn(x) + skip)
    return y, skip.mul_(2)


@case
def added_into_the_input(self, x):
    x += self.bn(self.conv(x * 2))
    return self.relu(x)


@case
def added_into_a_shared_result(self, x):
    y = self.bn(x)
    kept = [y]
    y += self.other(x)
    return kept, self.relu(y)


@case
def adds_that_stay(self, x):
    broadcast = self.relu(self.bn(x) + x[:, :, :1])
    return broadcast, self.relu(self.other(x) + x.float()), self.relu(self.gn(x) + 1)


@case
def added_to_itself(self, x):
    y = self.bn(x)
    y += y
    return self.relu(y)


@case
def unused_and_twice(self, x):
    y = self.bn(x)
    y = self.other(x)
    y = self.bn(x * 2)
    return self.relu(y)


@case
def changed_without_gradients(self, x):
    y = self.bn(x)
    with torch.no_grad():
        y += self.other(x)
    return y


@case
def modes_change(self, x):
    y = self.bn(x)
    with torch.no_grad():
        z = self.relu(self.other(x))
    return self.relu(y) + z


@case
def leaves_a_block_early(self, x):
    with torch.enable_grad():
        for _ in range(2):
            y = self.bn(x)
            break
    return self.relu(y)


@case
def returns_from_a_block(self, x):
    with torch.no_grad():
        y = self.bn(x)
        if x is not None:
            return self.other(self.relu(y))


@case
def state_changes(self, x):
    y = self.bn(x)
    self.bn.eps *= 2
    y = self.relu(y)
    self.bn.eps /= 2
    return y


@case
def loop_over_layers(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@case
def read_in_each_turn(self, x):
    y, found = None, []
    y = self.bn(x)
    while len(found) < 2:
        x = F.silu(y)
        found.append(x)
    return found


@case
def comprehensions(self, x):
    x = self.bn(x)
    x = self.relu(x)
    y = self.gn(x)
    return [F.relu(norm(x)) for norm in (self.other,)], [F.silu(y) for _ in range(2)]


@case
def closure(self, x):
    def later():
        return y * 2

    y = self.bn(x)
    return self.relu(y), later()


@case
def exceptions(self, x):
    try:
        y = self.bn(x)
        z = self.relu(self.other(x))
        self.conv(x[:, :1])
    except RuntimeError:
        return y, z


@case
def conditional_expressions(self, x):
    x = self.bn(x) if self.bn is not None else x
    x = self.relu(x) if isinstance(self.relu, nn.Module) else x
    y: torch.Tensor = self.other(x)
    return F.relu(self.skip(y))


@case
def norm_ends_a_submodule(self, x):
    return self.relu(self.tail(x) + self.conv(x))


@case
def functional(self, x):
    x = F.relu(F.batch_norm(x, None, None, self.bn.weight, training=True))
    return F.silu(F.group_norm(x, 2, bias=None, eps=0.1))


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, x) * 2

    return wrapper


@case
@doubling
@torch.autocast("cpu", enabled=False)
def decorated(self, x):
    return self.relu(self.bn(x))


@case
def looks_at_its_variables(self, x):
    y = self.relu(self.bn(x))
    return locals()["y"] + y


@pytest.mark.parametrize("forward", CASES)
def test_a_forward(programs, forward):
    assert_patch_keeps(stirred(with_forward(forward)).to(DEVICE), data(), **CLOSE)
    assert programs


class Private(Parts):
    def forward(self, x, /, scale=2, *, shift=1):
        return self.__finish(x) * scale + shift

    def __finish(self, x):
        return self.relu(self.bn(x))


class Child(Private):
    def forward(self, x):
        return self.relu(self.other(super().forward(x)))


class OldStyle(Private):
    def forward(self, x):
        return self.relu(self.other(super(self.__class__, self).forward(x)))


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("make", [Private, Child, OldStyle, lambda: Activated(4)])
def test_classes(programs, make):
    assert_patch_keeps(stirred(make()).to(DEVICE), data(), **CLOSE)
    assert len(programs) == 2


def test_a_traceback_shows_the_line(programs):
    def forward(self, x):
        x = self.relu(self.bn(x))
        return self.conv(x[:, :1])

    with pytest.raises(RuntimeError) as caught:
        hybridops.patch(with_forward(forward).to(DEVICE))(data())
    assert "return self.conv(x[:, :1])" in [each.line for each in traceback.extract_tb(caught.tb)]


def test_a_forward_needs_no_source(programs):
    exec("def forward(self, x):\n    return self.relu(self.bn(x))", scope := {})
    model = hybridops.patch(with_forward(scope["forward"]).to(DEVICE))
    assert fuses(model, data()) == {"bn": "relu"}


def test_numpys_function_of_a_number_joins_the_graph_only_beside_a_tensor(programs):
    def attend(x):
        width = x.shape[-1]
        return (x.sin() / np.sqrt(width)).softmax(-1) * -(np.log(1e4) / (width - x.ndim))

    def widen(x):
        return torch.tensor(np.sqrt(2)), x.sin() * np.log(0)

    def root(x):
        return x.sin() * np.log(0.5) ** 0.5

    def divide(x, count=0):
        return x.sin() * (np.log(2) / count)

    x = torch.randn(3, 8, device=DEVICE)
    torch.testing.assert_close(hybridops.patch(attend)(x), attend(x))
    assert len(programs) == 1
    with np.errstate(all="ignore"):
        for each in (widen, root, divide):
            torch.testing.assert_close(hybridops.patch(each)(x), each(x), equal_nan=True)


class Skipping(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        for _ in range(4):
            if torch.rand([]) < self.rate:
                continue
            skips = torch.rand([]) < self.rate
            x = x if skips else x.sin()
        return x


def test_layers_that_are_never_skipped_share_a_graph_which_still_draws(programs):
    stock, x = Skipping(0.0), torch.randn(3, 8, device=DEVICE)
    model = hybridops.patch(Skipping(0.0))
    for seed, rate in enumerate([0.0] * 6 + [0.5] * 6):
        found = []
        for each in (stock, model):
            each.rate = rate
            torch.manual_seed(seed)
            found.append((each(x), torch.rand(2)))
        torch.testing.assert_close(*found)
        assert rate or len(programs) == seed + 1


def test_a_draw_that_is_changed_or_returned_is_really_compared(programs):
    def changed(x):
        (draw := torch.rand([])).data.sub_(1)
        return x.sin() if draw < 0 else x.cos()

    def returned(x):
        skips = torch.rand([]) < 0
        return x.sin(), skips

    x = torch.randn(3, 8, device=DEVICE)
    for function in (changed, returned):
        torch.testing.assert_close(hybridops.patch(function)(x), function(x))
