"""linear_cross_entropy beside float64, and the heads of language models in a graph."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import hybridops
from compiling import assert_as_eager, assert_near, calls_in, compiled, families, shown
from hybridops import linear_cross_entropy
from hybridops._graph.rewrites import heads
from hybridops._ops.entropy import linear
from parity import DEVICE, DTYPES, compare

pytestmark = pytest.mark.usefixtures("full_precision")
CLASSES = 40


@pytest.fixture(autouse=True)
def _in_small_chunks(monkeypatch, request):
    if not request.function.__name__.startswith(("test_many", "test_the_logits")):
        monkeypatch.setattr(linear, "_ROWS", 8)
        monkeypatch.setattr(linear, "_LEAST_BYTES", 0)
        monkeypatch.setattr(heads, "_LEAST", 0)


def stock(input, linear_weight, target, linear_bias=None, weight=None, softcap=None, **options):
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    weight = weight if weight is None else weight.to(logits)
    loss = F.cross_entropy(logits, target.flatten(), weight, **options)
    return loss.view(target.shape) if loss.dim() else loss


def labelled(dtype=torch.float32, rows=(2, 10), features=16, classes=CLASSES):
    """Every third target is ignored."""
    target = torch.randint(classes, rows, device=DEVICE)
    target.view(-1)[1::3] = -100
    x, matrix = (torch.randn(e, features, device=DEVICE) for e in (target.numel(), classes))
    layer = x.view(*rows, features), matrix / features**0.5
    return *(each.to(dtype).requires_grad_() for each in layer), target


def rows_of_each_launch(launches, direction="both"):
    ours = (each.problem for each in launches if families([each]) == ["entropy"])
    return [each.rows for each in ours if each.direction == direction]


def check(given, has_bias=False, **options):
    tensors = dict(zip(("input", "linear_weight", "target"), given, strict=True))
    tensors |= {"linear_bias": torch.randn_like(given[1][:, 0])} if has_bias else {}
    shape = given[2].shape if options.get("reduction") == "none" else ()
    functions = (functools.partial(each, **options) for each in (linear_cross_entropy, stock))
    compare(*functions, tensors, torch.randn(shape, device=DEVICE))


@pytest.mark.options(
    dtype=DTYPES,
    reduction=["mean", "sum", "none"],
    has_bias=[False, True],
    weighted=[False, True],
    label_smoothing=[0.0, 0.2],
    softcap=[None, 3.0],
)
def test_options(backend, launches, case):
    options = {k: case[k] for k in ("reduction", "has_bias", "label_smoothing", "softcap")}
    weight = torch.rand(CLASSES, device=DEVICE) + 0.5 if case["weighted"] else None
    check(labelled(case["dtype"]), weight=weight, **options)
    is_early = case["reduction"] != "none" and case["dtype"] != torch.float16
    assert rows_of_each_launch(launches, "both") == [8, 8, 4]
    assert rows_of_each_launch(launches, "forward") == [8, 8, 4] * (not is_early)


@pytest.mark.options(
    dtype=DTYPES[1:], reduction=["mean", "none"], has_bias=[False, True], softcap=[None, 3.0]
)
def test_odd_classes_get_spare_ones_that_change_nothing(backend, launches, monkeypatch, case):
    monkeypatch.setattr(linear, "_LEAST_PADDED", 0)
    options = {k: case[k] for k in ("reduction", "has_bias", "softcap")}
    check(labelled(case["dtype"], classes=37), **options)
    assert launches[families(launches).index("entropy")].problem.classes == (
        37 if case["softcap"] else 40
    )


def test_spare_classes_beside_returned_logits_and_a_second_derivative(
    kernels, launches, monkeypatch
):
    monkeypatch.setattr(linear, "_LEAST_PADDED", 0)
    x, matrix, target = given = labelled(torch.bfloat16, classes=37)

    def model(x, matrix, target):
        logits = F.linear(x, matrix)
        return F.cross_entropy(logits.float().flatten(0, 1), target.flatten()), logits

    assert_as_eager(model, *given, tolerance=0.02)
    assert launches[families(launches).index("entropy")].problem.classes == 40
    found = []
    for function in (linear_cross_entropy, stock):
        (first,) = torch.autograd.grad(function(x, matrix, target), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), matrix))
    torch.testing.assert_close(*found, atol=2e-3, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.triton_too
@pytest.mark.parametrize("classes", [50257, 32000])
def test_many_rows(backend, classes):
    check(labelled(torch.bfloat16, (9000,), 256, classes))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4500, 8192, 8500, 20000])
def test_the_logits_take_under_a_quarter_of_their_memory(kernels, rows):
    x, matrix, target = labelled(torch.bfloat16, (rows,), 64, 64000)
    linear_cross_entropy(x, matrix, target).backward()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    linear_cross_entropy(x, matrix, target).backward()
    taken = torch.cuda.max_memory_allocated() - before - x.nbytes - matrix.nbytes
    assert taken < rows * 64000 * 2 / 4


def test_a_loss_scale_comes_before_the_rounding(backend):
    x, matrix, target = labelled(torch.float16, (64,), classes=3000)
    wide = [each.detach().double().requires_grad_() for each in (x, matrix)]
    (linear_cross_entropy(x, matrix, target) * 65536).backward()
    (stock(*wide, target) * 65536).backward()
    for ours, due in zip((x, matrix), wide, strict=True):
        assert (ours.grad - due.grad).norm() < 2e-3 * due.grad.norm()


def test_a_frozen_weight_gets_no_product(backend, monkeypatch):
    shapes, matmul = [], linear.products.matmul

    def noting(*args, **kwargs):
        shapes.append((found := matmul(*args, **kwargs)).shape)
        return found

    monkeypatch.setattr(linear.products, "matmul", noting)
    x, matrix, target = labelled(rows=(8,))
    linear_cross_entropy(x, matrix.detach(), target).backward()
    assert shapes == [(8, CLASSES), (8, 16)]


@pytest.mark.parametrize("second", [False, True])
def test_a_tied_weight_and_a_second_backward(backend, second):
    _, matrix, target = labelled()
    found = []
    for function in (linear_cross_entropy, stock):
        loss = function(F.embedding(target.clamp(min=0).flip(1), matrix), matrix, target)
        (first,) = torch.autograd.grad(3 * loss, matrix, retain_graph=True, create_graph=second)
        found.append(
            [first, *torch.autograd.grad(first.square().sum() if second else loss, matrix)]
        )
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_every_target_is_ignored(backend):
    x, matrix, target = labelled()
    (loss := linear_cross_entropy(x, matrix, target.fill_(-100))).backward()
    assert loss.isnan()
    assert not torch.cat([x.grad.flatten(), matrix.grad.flatten()]).any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"linear_weight": torch.zeros(5, 3)}, "linear_weight .* must be .outputs, 4"),
        ({"input": torch.zeros(())}, "input must have features"),
        ({"linear_weight": torch.zeros(0, 4)}, "not empty"),
        ({"linear_weight": torch.zeros(5, 4).double()}, "linear_weight is torch.float64"),
        ({"linear_bias": torch.zeros(4)}, "linear_bias should contain 5"),
        ({"target": torch.zeros(3).long()}, "target has shape"),
    ],
)
def test_bad_arguments(options, words):
    given = {"input": torch.zeros(2, 4), "linear_weight": torch.zeros(5, 4)}
    with pytest.raises((ValueError, RuntimeError), match=words):
        linear_cross_entropy(**given | {"target": torch.zeros(2).long()} | options)


def test_the_module(backend):
    x, _, target = labelled()
    loss = hybridops.nn.LinearCrossEntropyLoss(16, CLASSES, bias=True, device=DEVICE, softcap=2.0)
    weight, bias = (loss.state_dict()[f"linear.{each}"] for each in ("weight", "bias"))
    torch.testing.assert_close(loss(x, target), stock(x, weight, target, bias, softcap=2.0))


def _padded(logits, labels):
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, CLASSES), shifted.view(-1), reduction="sum") / 7


def _sliced(logits, labels, **options):
    rows = logits[..., :-1, :].contiguous().view(-1, CLASSES)
    return F.cross_entropy(rows, labels[:, 1:].reshape(-1), **options)


LOSSES = {
    "padded": _padded,
    "sliced": _sliced,
    "each row": functools.partial(_sliced, reduction="none"),
    "capped": lambda logits, labels: _padded(torch.tanh(logits / 3.0) * 3.0, labels),
    "transposed": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "smoothed": lambda z, labels: F.cross_entropy(
        z[:, 2:].flatten(0, 1), labels[:, 2:].flatten(), label_smoothing=0.1
    ),
}


def language_model(name="padded", returns_logits=True):
    def model(x, matrix, labels):
        loss = LOSSES[name](logits := F.linear(x.sin(), matrix), labels)
        return (loss, logits) if returns_logits else loss

    return model


@pytest.mark.options(name=[*LOSSES], returns_logits=[False, True], dynamic=[False, True])
def test_a_graph_takes_each_spelling(kernels, launches, case):
    model = language_model(case["name"], case["returns_logits"])
    assert_as_eager(model, *labelled(), dynamic=case["dynamic"])
    is_left = case["dynamic"] and case["name"] in ("capped", "smoothed")
    direction = "forward" if case["name"] == "each row" else "both"
    assert is_left or rows_of_each_launch(launches, direction)[:3] == [8, 8, 4]


def test_a_tied_weight_takes_no_product_for_logits_without_a_gradient(kernels, monkeypatch):
    def model(matrix, labels):
        return language_model()(F.embedding(labels.clamp(min=0), matrix), matrix, labels)

    monkeypatch.setattr("hybridops._ops.gemm.patterns._LEAST", 0)
    loss, _ = compiled(model)(*labelled()[1:])
    with shown() as graphs:
        loss.backward()
    assert not {"mm", "product"} & set(calls_in(graphs["backward, fused"]))


def test_a_product_under_autocast(kernels, launches):
    x, matrix, labels = labelled()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_as_eager(lambda x, w: _padded(x @ w.T, labels), x, matrix, tolerance=0.02)
    assert rows_of_each_launch(launches) == [8, 8, 4]


def test_logits_that_change_in_place_are_left(kernels, launches):
    def model(x, matrix, labels):
        (logits := F.linear(x, matrix)).mul_(0.5)
        return _padded(logits, labels)

    assert_as_eager(model, *labelled())
    assert 8 not in rows_of_each_launch(launches)


def test_a_bias_that_is_broadcast_is_left(kernels, launches):
    x, matrix, labels = labelled()
    assert_as_eager(lambda x, w: _padded(F.linear(x, w, w[:1, 0]), labels), x, matrix)
    assert not rows_of_each_launch(launches)


def capped_model(x, matrix, labels):
    logits = torch.tanh(F.linear(x.sin(), matrix) / 3.0) * 3.0
    return _padded(logits, labels), logits


@pytest.mark.parametrize("returns_logits", [False, True])
def test_no_logits_are_kept_under_a_soft_cap(kernels, launches, returns_logits):
    def model(*given):
        return capped_model(*given)[: 1 + returns_logits]

    def pack(saved):
        shapes.append(saved.shape[-1:])
        return saved

    given, shapes = labelled(features=4), []
    assert_as_eager(model, *given)
    assert rows_of_each_launch(launches)[:3] == [8, 8, 4]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        compiled(model)(*given)
    assert shapes
    assert (CLASSES,) not in shapes


def test_capped_logits_that_are_read_before_the_loss_are_left(kernels, launches):
    def model(x, matrix, labels):
        logits = torch.tanh(F.linear(x, matrix) / 3.0) * 3.0
        return logits.square().mean() + _padded(logits, labels)

    assert_as_eager(model, *labelled())
    assert 8 not in rows_of_each_launch(launches)


def _by_a_hook(loss, logits, seen):
    logits.register_hook(seen.append)
    return loss + logits.square().mean()


def _retained(loss, logits, seen):
    logits.retain_grad()
    loss.backward(retain_graph=True)
    seen.append(logits.grad)
    return loss


def _asked_for(loss, logits, seen):
    seen += torch.autograd.grad(loss + logits.sum(), logits, create_graph=True)
    return seen[0].square().sum()


def _overwritten(loss, logits, seen):
    logits.register_hook(seen.append)
    logits.data.zero_()
    return loss


@pytest.mark.parametrize("use", [_by_a_hook, _retained, _asked_for, _overwritten])
@pytest.mark.parametrize(
    "function",
    [language_model(), language_model("capped"), capped_model],
    ids=["plain", "before a cap", "capped"],
)
def test_returned_logits_get_their_whole_gradient(kernels, launches, function, use):
    found, given = [], labelled()
    for model in (compiled(function), function):
        x, matrix = (each.detach().requires_grad_() for each in given[:2])
        use(*model(x, matrix, given[2]), seen := []).backward()
        found.append([x.grad, matrix.grad, *seen])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert rows_of_each_launch(launches)[:3] == [8, 8, 4]


def test_float16_logits_that_are_returned_are_not_kept(kernels, launches):
    found, (*given, labels) = [], labelled()
    for model in (compiled(language_model()), language_model()):
        x, matrix = (each.detach().half().requires_grad_() for each in given)
        loss, logits = model(x, matrix, labels)
        logits.data.zero_()
        (loss * 1024).backward()
        found.append((x.grad, matrix.grad))
    assert_near(*found, 2e-3)
    assert rows_of_each_launch(launches) == [8, 8, 4]


@pytest.mark.parametrize("holds_them", [False, True])
def test_returned_logits_get_no_gradient_that_nobody_sees(kernels, launches, holds_them):
    results = compiled(language_model())(*labelled())[: 1 + holds_them]
    results[0].backward()
    assert families(launches).count("entropy") == len(rows_of_each_launch(launches)) == 3


def test_fsdps_hook_does_not_ask_for_the_gradient_of_the_logits(kernels, launches, tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(16, 16), torch.nn.Linear(16, CLASSES)

        def forward(self, x, labels):
            return _padded(logits := self.head(self.body(x).sin()), labels), logits

    (x, _, labels), stock_model = labelled(), Model().to(DEVICE)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{tmp_path}/0", rank=0, world_size=1
    )
    try:
        mesh = torch.distributed.init_device_mesh(DEVICE, (1,))
        model = hybridops.patch(fully_shard(copy.deepcopy(stock_model), mesh=mesh))
        for each in (model, stock_model):
            each(x, labels)[0].backward()
        for ours, due in zip(model.parameters(), stock_model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.to_local(), due.grad, atol=1e-4, rtol=1e-4)
    finally:
        torch.distributed.destroy_process_group()
    assert families(launches).count("entropy") == len(rows_of_each_launch(launches)) == 3


@pytest.mark.options(trains=[False, True], has_loss=[False, True], dynamic=[False, True])
def test_returned_logits_are_made_in_a_program_of_their_own(programs, monkeypatch, case):
    def model(tokens, matrix, inner):
        x = F.embedding(tokens, matrix)
        for _ in range(2):
            x = F.linear(x, inner).tanh()
        logits = F.linear(x, matrix)
        loss = case["has_loss"] and F.cross_entropy(logits.view(-1, CLASSES), tokens.view(-1))
        return loss, logits

    monkeypatch.setattr(heads, "_FEWEST_LAYERS", 2)
    _, matrix, target = labelled(features=4)
    weights = (each.detach().requires_grad_(case["trains"]) for each in (matrix, matrix[:4] * 2))
    assert_as_eager(model, target.clamp(min=0), *weights, dynamic=case["dynamic"])
    assert "embedding" in programs[0].source
    assert len(programs) == 2


@pytest.mark.options(returns_logits=[False, True], divides=[False, True], changes=[False, True])
def test_scaled_logits_go_to_the_fused_loss(kernels, launches, case):
    def model(x, matrix, target):
        logits = F.linear(x, matrix) / 8 if case["divides"] else F.linear(x, matrix) * 0.3
        if case["changes"]:
            logits[..., 0] += 1
        loss = F.cross_entropy(logits.view(-1, CLASSES), target.view(-1))
        return (loss, logits) if case["returns_logits"] else loss

    assert_as_eager(model, *labelled(features=4))
    assert rows_of_each_launch(launches)[:3] == [8, 8, 4] * (not case["changes"])
