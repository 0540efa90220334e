"""A patched module's class stays, for its user, the class that they wrote."""

import abc
import copy
import functools
import inspect
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import hybridops
from hybridops._patch import derive
from patching import Block, Net, assert_patch_keeps, fuses, load, with_forward

pytestmark = pytest.mark.usefixtures("fusing_anywhere")


def data():
    return torch.randn(2, 4, 3, 3)


@pytest.fixture
def pair():
    """A block inside a model, and a patched copy."""

    class Inner(nn.Sequential):
        def forward(self, x, scale=1):
            return self[0](x).relu() * scale

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner(nn.GroupNorm(2, 4))

        def forward(self, x):
            return self.inner(x)

    stock = Outer()
    return stock, hybridops.patch(copy.deepcopy(stock))


def assert_alike(stock, patched):
    x = data()
    for call in (lambda m: m(x), lambda m: m.inner(x), lambda m: m.inner.forward(x)):
        torch.testing.assert_close(call(patched), call(stock))


@pytest.mark.parametrize("through", [0, 1], ids=["original", "subclass"])
def test_a_forward_that_is_wrapped_and_restored(pair, through):
    kind, x = type(pair[through].inner), data()
    before, old = pair[0](x), kind.forward
    with mock.patch.object(kind, "forward", functools.wraps(old)(lambda self, x: -old(self, x))):
        torch.testing.assert_close(pair[0](x), -before)
        assert_alike(*pair)
        assert "replaced after" in hybridops.patch_report(pair[1], x).sites[0].reason
    torch.testing.assert_close(pair[0](x), before)
    assert_alike(*pair)
    assert fuses(pair[1], x) == {"inner.0": "relu"}


def other_forward(self, x, scale=1):
    return self[0](x).tanh() * scale


@pytest.mark.parametrize(
    ("name", "value", "fused"),
    [("__code__", other_forward.__code__, "tanh"), ("__defaults__", (3,), "relu")],
)
def test_a_forward_that_autoreload_changes_in_place(pair, name, value, fused):
    setattr(type(pair[0].inner).forward, name, value)
    assert_alike(*pair)
    assert fuses(hybridops.patch(pair[1]), data()) == {"inner.0": fused}
    assert_alike(*pair)


@pytest.mark.parametrize("kind", [nn.Sequential, nn.BatchNorm2d, nn.ReLU])
def test_a_forward_of_torchs_that_is_replaced(kind, monkeypatch):
    stock, x = (
        nn.ModuleList([nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), nn.BatchNorm2d(4)]),
        data(),
    )
    patched, old = hybridops.patch(copy.deepcopy(stock)), kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: old(self, x) + 1)
    torch.testing.assert_close([each(x) for each in patched], [each(x) for each in stock])


def test_no_registry_hears_of_the_subclass():
    heard = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *arguments, **options):
            heard.append(cls)

    class Base(nn.Module, metaclass=Registering):
        def __init_subclass__(cls, *, name):
            heard.append(name)

    class Named(Base, Block, name="block"):
        pass

    patched = hybridops.patch(Named())
    assert heard == [Base, "block", Named]
    assert fuses(patched, torch.randn(2, 8, 3, 3)) == {"bn1": "relu", "bn2": "add relu"}
    assert isinstance(Named(), type(patched))
    assert not isinstance(Block(), Base)


def test_a_class_attribute_is_set_on_the_original():
    def forward(self, x):
        type(self).count += 1
        self.__class__.latest = type(self).count
        del type(self).latest
        return self.relu(self.bn(x))

    kind = type(model := with_forward(forward))
    kind.count = 0
    assert fuses(hybridops.patch(model), data()) == {"bn": "relu"}
    kind()(data())
    assert kind.count == type(model).count == 2


def test_a_patched_layer_can_still_be_parametrised():
    patched, spare = (hybridops.patch(nn.BatchNorm2d(4)) for _ in range(2))
    parametrizations.weight_norm(patched)
    assert isinstance(spare.weight, nn.Parameter)
    torch.testing.assert_close(patched(x := data()), spare(x))
    parametrize.remove_parametrizations(patched, "weight")
    assert type(patched) is type(spare)


def test_the_source_of_the_class():
    assert inspect.getsource(type(hybridops.patch(Block()))) == inspect.getsource(Block)


@pytest.mark.parametrize("error", [NameError, KeyboardInterrupt])
def test_a_patch_that_fails_changes_nothing(monkeypatch, error):
    def failing(self, function, init=derive.Derived.__init__):
        if function is Net.forward:
            raise error
        init(self, function)

    monkeypatch.setattr(derive, "_derived", {})
    monkeypatch.setattr(derive.Derived, "__init__", failing)
    model = Net()
    before = list(map(type, model.modules()))
    with pytest.raises(error):
        hybridops.patch(model)
    assert list(map(type, model.modules())) == before


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_that_only_a_type_checker_knows(tmp_path):
    text = (
        "def forward(self, x: Absent) -> Absent:\n    y: Absent = self.bn(x)\n    return y.relu()\n"
    )
    model = with_forward(load(tmp_path / "annotated.py", text).forward)
    assert fuses(assert_patch_keeps(model, data()), data()) == {"bn": "relu"}


def test_bytecode_with_another_table_of_lines(tmp_path):
    def blurred(code):
        inner = (blurred(each) if inspect.iscode(each) else each for each in code.co_consts)
        return code.replace(co_linetable=code.co_linetable[:2], co_consts=tuple(inner))

    text = "def forward(self, x):\n    return self.bn((lambda: x)()).relu()\n"
    forward = load(tmp_path / "compiled.py", text).forward
    forward.__code__ = blurred(forward.__code__)
    assert fuses(hybridops.patch(with_forward(forward)), data()) == {"bn": "relu"}
