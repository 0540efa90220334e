"""What `patch` makes of a forward. These run in float64, where only a wrong fusion can show."""

import copy
import functools
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybridops
from parity import run_python
from patching import Parts, assert_patch_keeps, fuses, load, step, stirred, with_forward

pytestmark = pytest.mark.usefixtures("fusing_anywhere")

CASES = []


def case(**expected):
    def register(forward):
        CASES.append(pytest.param(forward, expected, id=forward.__name__))
        return forward

    return register


def data():
    return torch.randn(3, 4, 6, 6, dtype=torch.float64)


@case(bn="add relu", other="tanh max_pool2d", gn="add silu")
def nested_calls(self, x):
    y = F.max_pool2d(self.relu(x + self.bn(x)), 2)
    return F.silu(F.max_pool2d(torch.tanh(self.other(x)), 2) + self.gn(y), inplace=True)


@case(bn="add relu", other="add relu", gn="sigmoid")
def methods(self, x):
    y = self.bn(x).add_(x).relu_()
    return torch.add(self.other(y), x).relu(), self.gn(x).sigmoid()


@case(bn="gelu_tanh", other="leaky_relu", gn="leaky_relu(0.2)")
def options(self, x):
    y = F.gelu(self.bn(x), approximate="tanh")
    return F.leaky_relu(self.gn(F.leaky_relu(self.other(y), 0.01)), 0.2)


@case(bn="max_pool2d relu", other="max_pool2d", gn="relu")
def pool_first(self, x):
    outputs = F.relu(F.max_pool2d(self.bn(x), 2)), F.silu(F.max_pool2d(self.other(x), 2))
    return outputs, F.max_pool2d(self.relu(self.gn(x)), 2)


@case(bn="relu", other="")
def other_pools(self, x):
    return F.max_pool2d(self.relu(self.bn(x)), 4, ceil_mode=True), F.max_pool2d(
        self.other(x), 2, dilation=2
    )


@case(bn="")
def used_again(self, x):
    y = self.bn(x)
    z = self.relu(y)
    return y, z


@case(bn="")
def changed_through_an_alias(self, x):
    y = self.bn(x)
    z = y
    y = self.relu_(y)
    return z * 2, y


@case(bn="", other="", gn="")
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


@case(bn="add")
def residual_changed_meanwhile(self, x):
    skip = self.conv(x)
    y = self.bn(x) + skip
    skip += 1
    return self.relu(y), skip


@case(bn="add")
def residual_changed_afterwards(self, x):
    skip = self.conv(x)
    y = F.silu(self.bn(x) + skip)
    return y, skip.mul_(2)


@case(bn="")
def added_into_the_input(self, x):
    x += self.bn(self.conv(x * 2))
    return self.relu(x)


@case(bn="", other="")
def added_into_a_shared_result(self, x):
    y = self.bn(x)
    kept = [y]
    y += self.other(x)
    return kept, self.relu(y)


@case(bn="", other="", gn="")
def adds_that_stay(self, x):
    broadcast = self.relu(self.bn(x) + x[:, :, :1])
    return broadcast, self.relu(self.other(x) + x.float()), self.relu(self.gn(x) + 1)


@case(bn="")
def added_to_itself(self, x):
    y = self.bn(x)
    y += y
    return self.relu(y)


@case(bn="relu", other="")
def unused_and_twice(self, x):
    y = self.bn(x)
    y = self.other(x)
    y = self.bn(x * 2)
    return self.relu(y)


@case(bn="", other="")
def changed_without_gradients(self, x):
    y = self.bn(x)
    with torch.no_grad():
        y += self.other(x)
    return y


@case(bn="", other="relu")
def modes_change(self, x):
    y = self.bn(x)
    with torch.no_grad():
        z = self.relu(self.other(x))
    return self.relu(y) + z


@case(bn="")
def leaves_a_block_early(self, x):
    with torch.enable_grad():
        for _ in range(2):
            y = self.bn(x)
            break
    return self.relu(y)


@case(bn="relu", other="")
def returns_from_a_block(self, x):
    with torch.no_grad():
        y = self.bn(x)
        if x is not None:
            return self.other(self.relu(y))


@case(bn="")
def state_changes(self, x):
    y = self.bn(x)
    self.bn.eps *= 2
    y = self.relu(y)
    self.bn.eps /= 2
    return y


@case(**{"layers.0": "relu6"})
def loop_over_layers(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@case(bn="")
def read_in_each_turn(self, x):
    y, found = None, []
    y = self.bn(x)
    while len(found) < 2:
        x = F.silu(y)
        found.append(x)
    return found


@case(bn="relu", other="relu", gn="")
def comprehensions(self, x):
    x = self.bn(x)
    x = self.relu(x)
    y = self.gn(x)
    return [F.relu(norm(x)) for norm in (self.other,)], [F.silu(y) for _ in range(2)]


@case(bn="")
def closure(self, x):
    def later():
        return y * 2

    y = self.bn(x)
    return self.relu(y), later()


@case(bn="", other="relu")
def exceptions(self, x):
    try:
        y = self.bn(x)
        z = self.relu(self.other(x))
        self.conv(x[:, :1])
    except RuntimeError:
        return y, z


@case(bn="relu", other="relu")
def conditional_expressions(self, x):
    x = self.bn(x) if self.bn is not None else x
    x = self.relu(x) if isinstance(self.relu, nn.Module) else x
    y: torch.Tensor = self.other(x)
    return F.relu(self.skip(y))


@case(**{"tail.1": "add relu"})
def norm_ends_a_submodule(self, x):
    return self.relu(self.tail(x) + self.conv(x))


@case(**{"": "silu"})
def functional(self, x):
    x = F.relu(F.batch_norm(x, None, None, self.bn.weight, training=True))
    return F.silu(F.group_norm(x, 2, bias=None, eps=0.1))


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, x) * 2

    return wrapper


@case(bn="relu")
@doubling
@torch.autocast("cpu", enabled=False)
def decorated(self, x):
    return self.relu(self.bn(x))


@case(bn="")
def looks_at_its_variables(self, x):
    y = self.relu(self.bn(x))
    return locals()["y"] + y


@pytest.mark.parametrize(("forward", "expected"), CASES)
def test_fuses_what_is_safe(forward, expected):
    patched = assert_patch_keeps(stirred(with_forward(forward)).double(), data())
    assert fuses(patched, data()) == expected


@pytest.mark.portable
@pytest.mark.xdist_group("tracing")
@pytest.mark.parametrize("forward", [each.values[0] for each in CASES])
def test_what_compiled_whole_still_does(forward):
    model, x = stirred(with_forward(forward)).double(), data()
    patched = hybridops.patch(copy.deepcopy(model))
    torch.compiler.reset()
    try:
        expected = step(model, x, call=torch.compile(model, fullgraph=True, backend="eager"))
    except torch._dynamo.exc.TorchDynamoException:
        pytest.skip("the original does not compile whole")
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    torch.testing.assert_close(step(patched, x, call=compiled), expected)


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


class Sealed(Private):
    def __init_subclass__(cls):
        raise TypeError("sealed")


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Private, {"bn": "relu"}),
        (Child, {"bn": "relu", "other": "relu"}),
        (OldStyle, {"bn": "", "other": ""}),
        (Sealed, {"bn": "relu"}),
        (lambda: Activated(4), {"": "relu"}),
        (lambda: nn.BatchNorm2d(4), {"": ""}),
    ],
)
def test_classes(make, expected):
    assert fuses(assert_patch_keeps(stirred(make()).double(), data()), data()) == expected


def test_a_traceback_shows_the_line():
    def forward(self, x):
        x = self.relu(self.bn(x))
        return self.conv(x[:, :1])

    with pytest.raises(RuntimeError) as caught:
        hybridops.patch(with_forward(forward).double())(data())
    assert "return self.conv(x[:, :1])" in [each.line for each in traceback.extract_tb(caught.tb)]


HEAD = "import torch\nimport torch.nn.functional as F\n"
SOURCE = HEAD + "def forward(self, x):\n    return F.relu(self.bn(x))  # é\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (SOURCE, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ("# coding: latin-1\n" + SOURCE.replace("    ", "\t").rstrip(), {"encoding": "latin-1"}),
        ("from __future__ import annotations\n\f\n" + SOURCE, {"encoding": "utf-8"}),
    ],
)
def test_source_files_however_saved(tmp_path, text, options):
    model = with_forward(load(tmp_path / "saved.py", text, **options).forward).double()
    assert fuses(assert_patch_keeps(model, data()), data()) == {"bn": "relu"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SOURCE.replace("relu", "silu"), "not the code that was loaded"),
        (SOURCE + ")", "does not compile"),
        (None, "cannot be found"),
    ],
)
def test_without_its_true_source_a_norm_runs_alone(tmp_path, text, reason):
    path = tmp_path / "edited.py"
    model = with_forward(load(path, SOURCE).forward).double()
    path.unlink() if text is None else path.write_text(text)
    site = hybridops.patch_report(assert_patch_keeps(model, data()), data()).sites[0]
    assert (site.name, site.kernel, site.fused) == ("bn", True, ())
    assert reason in site.reason


@pytest.mark.portable
def test_a_program_on_the_command_line():
    code = """
import torch, hybridops, patching
def forward(self, x):
    return torch.relu(self.bn(x))
print(patching.fuses(hybridops.patch(patching.with_forward(forward)), torch.ones(2, 4, 2, 2)))
"""
    output = run_python(code, TRITON_INTERPRET=1, HYBRIDOPS_BACKEND="triton")
    assert output == "{'bn': 'relu'}\n"


def test_a_module_that_may_change_the_input_ends_the_wait():
    class Meddler(nn.Module):
        def forward(self, x):
            return x.mul_(2)

    def forward(self, x):
        y = self.bn(x)
        x = self.skip(x)
        return self.relu(y + x)

    model = with_forward(forward).double()
    patched = hybridops.patch(with_forward(forward).double())
    assert fuses(patched, data()) == {"bn": "add relu"}
    model.skip = patched.skip = Meddler()
    with torch.no_grad():
        x = data()
        torch.testing.assert_close(step(patched, x)[:2], step(model, x)[:2])
