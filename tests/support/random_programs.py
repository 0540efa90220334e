"""Seeded programs of branches, broadcasts, views, changes in place, reductions and layers.

python tests/support/random_programs.py FIRST END runs those seeds, and prints the ones that fail.
"""

import contextlib
import random
import sys
import traceback

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import hybridops
from compiling import assert_same_layouts, compiled, step
from parity import DEVICE

UNARY = """
    {x}.relu(); F.silu({x}); F.gelu({x}); {x}.tanh(); {x}.sigmoid(); F.leaky_relu({x}, 0.2); -{x}
    {x}.sin(); F.hardswish({x}); {x} * 0.37; 1.5 - {x}; {x} / 3; {x} ** 2; F.softplus({x}); {x} * 1
    ({x} * {x} + 1).rsqrt(); {x}.clamp(-1, 1); {x}.detach() * {x}; F.elu({x}); {x}.clone()
    {x}.contiguous(); wide({x}); narrow({x}); F.dropout({x}, 0.25); {x} + noise({x})
"""
BINARY = """
    {x} + {y}; {x} - {y}; {x} * {y}; {x} / ({y} * {y} + 1); torch.add({x}, {y}, alpha=0.5)
    torch.where(given({x} + {y}) > 0, {x}, {y}); {y} + {x}; ({x} + {y}).relu()
"""
VIEWS = """
    {x}.transpose({a}, {b}); {x}.flatten({a}); {x}.unsqueeze({a}); {x}.movedim({a}, {b})
    {x}.narrow({a}, 1, {x}.shape[{a}] - 1); {x}.select({a}, -1); {x}.chunk(2, {a})[-1]
    {x}.unflatten({a}, (2, -1)); {x}.unsqueeze(0).expand(2, *{x}.shape) * 1
    {x}.reshape({x}.shape[::-1])
    torch.cat([{x}, {x} * 2], {a}); torch.stack([-{x}, {x}], {a}); {x}.contiguous().roll(1, {a})
    F.pad({x}, (1, 2)); {x}.flip({a}); F.glu({x}, {a}); {x}[..., ::2]
    {x}[..., 1::2]; torch.cat([-{x}.chunk(2, -1)[1], {x}.chunk(2, -1)[0]], -1); {x}.chunk(2, -1)[0]
    torch.stack([{x}[..., 1::2], {x}[..., ::2].sin()], -1).flatten(-2); {x}.unbind({a})[1]
    {x}.slice_scatter({x}[..., ::2] * 2, -1, 1, None, 2); torch.cat([{x}, {x}.cos()], -1)
    {x}.select({a}, 0) * {x}.select({a}, -1); {x}.narrow({a}, 0, 1).sin() + {x}.narrow({a}, 2, 1)
    torch.stack([{x}.select({a}, 1), {x}.select({a}, 0).cos(), {x}.select({a}, 2)], {a})
    {x}.select_scatter({x}.sum({a}), {a}, 1); {x}[..., :1] * {x}[..., 1:]; {x}[:1] + {x}[:2].sum(0)
"""
REDUCTIONS = """
    {x}.sum({a}); {x}.mean({a}, True); {x}.mean(({a}, {b})); {x}.softmax({a}); {x}.log_softmax({a})
    {x} - {x}.mean({a}, True); {x}.var({a}, keepdim=True); {x}.mean(); {x}.cumsum({a})
    {x} * ({x}.pow(2).mean({a}, True) + 1).rsqrt(); given({x}).amax({a}, True) + {x}
    {x}.sum({a}, True) * {x}.mean({b}, True); F.normalize({x}.abs() + 1, dim={a})
"""
# `{new[...]}` is a new input with those sizes. c is the number of channels, and d the last size.
LAYERS = """
    F.layer_norm({x}, {x}.shape[-1:], {new[d]}, {new[d]}, 0.1)
    F.rms_norm({x}, {x}.shape[-1:], eps=0.1)
    F.linear({x}, {new[6 d]}, {new[6]}); {x} @ {x}.mT / 4
    F.group_norm({x}, 2, {new[c]}, {new[c]}, 0.1)
    F.batch_norm({x}, {state[c]}, {state[c]}, {new[c]}, {new[c]}, True, 0.1, 0.1)
    F.batch_norm({x}, {state[c]}, {state[c]}, {new[c]}, {new[c]}); F.instance_norm({x}, eps=0.1)
    F.conv2d({x}, {new[4 c 3 3]}, {new[4]}, padding=1); F.conv2d({x}, {new[c c 1 1]}) + {x}
    F.conv2d({x}, {new[c 1 3 3]}, {new[c]}, padding=1, groups={x}.shape[1]); F.avg_pool2d({x}, 2)
    F.conv1d({x}, {new[c 1 3]}, padding=2, groups={x}.shape[1])[..., :-2]
    F.conv1d({x}, {new[8 c 3]}, {new[8]}, 2, 1); F.conv_transpose1d({x}, {new[c 8 4]}, None, 2)
    F.conv_transpose2d({x}, {new[c 4 2 2]}, {new[4]}, 2); F.conv2d({x}, {new[16 c 2 3]}).relu()
    F.conv3d({x}[:, :, None], {new[8 c 1 3 3]}, padding=(0, 1, 1)); F.adaptive_avg_pool2d({x}, 3)
    F.interpolate({x}, (5, 7), mode="bilinear"); torch.cat([torch.cat([{x}, -{x}], 1), {x}], 1)
    F.interpolate({x}, scale_factor=2.0); F.adaptive_avg_pool2d({x}, 1) * {x}
    F.max_pool2d(F.pad({x}, (1, 1), value=-9.0), (1, 2), 3)[..., :1]
    F.group_norm({x} + {new[c 1 1]}, 1, eps=0.1) * {new[c 1 1]} + {new[c 1 1]}
"""
IN_PLACE = """
    {x}.mul_(2); {x}.relu_(); {x}.add_({y}); {x}.select({a}, 0).zero_(); {x}.mT.sub_(1)
    {x}[..., 1:].copy_({x}[..., :-1] * 2); {x}.select({a}, -1).fill_(torch.tensor(0.5))
"""
KINDS = {UNARY: 5, BINARY: 5, VIEWS: 3, REDUCTIONS: 2, LAYERS: 5, IN_PLACE: 1}


def _choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split("; ")]


def _scope(dtype):
    """In float64, the casts round nothing. `given` has the same values in every dtype."""

    def given(x):
        return (
            torch.arange(x.numel(), device=x.device)
            .mul(7)
            .remainder(11)
            .sub(5)
            .view(x.shape)
            .to(x.dtype)
        )

    exact = dtype == torch.float64
    return {
        "torch": torch,
        "F": F,
        "given": given,
        "noise": lambda x: torch.rand(x.shape, device=x.device).to(x.dtype),
        "wide": lambda x: x if exact else x.float(),
        "narrow": lambda x: x if exact else x.bfloat16(),
    }


class Program:
    """Each statement is tried as it is drawn, and left out if PyTorch refuses it."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        self.autocast = self.dtype == torch.float32 and draw.random() < 0.4
        self.dynamic, self.trains = draw.random() < 0.15, draw.random() < 0.8
        self.inputs, self.lines, self.outputs = [], [], []
        shape = [draw.choice([2, 3, 4, 5, 6, 8, 16]) for _ in range(draw.choice([2, 3, 4, 4, 4]))]
        self.names = [self._input(shape, wants=self.trains)]
        self.values = self._run(self.lines, self.names)
        while len(self.lines) < 4 + seed % 9:
            self._extend()
        self.outputs = [self.names[-1], *draw.sample(self.names, draw.randint(0, 3))]
        self.trains &= self._can_train()
        self.used = [draw.random() < 0.7 for _ in self.outputs]

    def _input(self, shape, wants, offset=0.0):
        order = self.draw.choice(
            [range(len(shape))] * 2 + [self.draw.sample(range(len(shape)), len(shape))]
        )
        if len(shape) == 4 and self.draw.random() < 0.4:
            order = 0, 2, 3, 1
        made = torch.empty_permuted(shape, [*order], dtype=self.dtype, device=DEVICE)
        made = made.uniform_(0.5, 1.5) if offset else made.normal_(0, 0.7)
        self.inputs.append(made.requires_grad_(wants and self.draw.random() < 0.9))
        return f"i{len(self.inputs) - 1}"

    def _operand(self, x):
        """An earlier value that broadcasts with x, or a new input that does."""
        fitting = [
            name
            for name, y in zip(self.names, self.values, strict=True)
            if y.dim() <= x.dim()
            and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if self.draw.random() < 0.55:
            return self.draw.choice(fitting)
        shape = [size if self.draw.random() < 0.6 else 1 for size in x.shape]
        return self._input(shape[self.draw.randint(0, len(shape)) // 2 :], self.trains)

    def _extend(self):
        draw, before = self.draw, len(self.inputs)
        place = max(len(self.names) - 1 - int(draw.expovariate(1.2)), 0)
        x, (kind,) = self.values[place], draw.choices([*KINDS], [*KINDS.values()])
        text, sizes = (
            draw.choice(_choices(kind)),
            dict(zip("cd", (*x.shape[1:2], *x.shape[-1:]), strict=False)),
        )

        class Maker:
            def __init__(self, *traits):
                self.traits = traits

            def __getitem__(this, words):
                return self._input([int(sizes.get(e, e)) for e in str(words).split()], *this.traits)

        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            axes = {name: draw.randrange(max(x.dim(), 1)) for name in "ab"}
            y = self._operand(x) if "{y}" in text else None
            makers = {"new": Maker(self.trains), "state": Maker(False, 1.0)}
            line = f"v{len(self.lines)} = " + text.format(
                x=self.names[place], y=y, **axes, **makers
            )
            names = [*self.names, f"v{len(self.lines)}"]
            values = self._run([*self.lines, line], names)
            if 0 < values[-1].numel() < 40_000 and values[-1].abs().max() < 200:
                self.lines, self.names, self.values = [*self.lines, line], names, values
                return
        del self.inputs[before:]

    def source(self, lines=None, outputs=None):
        body = "".join(f"    {line}\n" for line in (self.lines if lines is None else lines))
        arguments = ", ".join(f"i{i}" for i in range(len(self.inputs)))
        return (
            f"def program({arguments}):\n{body}    return [{', '.join(outputs or self.outputs)}]\n"
        )

    def function(self, dtype=None, lines=None, outputs=None):
        exec(self.source(lines, outputs), scope := _scope(dtype))
        return scope["program"]

    def modes(self, is_exact=False):
        return torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast and not is_exact)

    def _run(self, lines, outputs):
        inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in self.inputs]
        with self.modes():
            return self.function(None, lines, outputs)(*inputs)

    def _can_train(self):
        """A change in place may have spoilt what backward needs."""
        try:
            with self.modes():
                step(self.function(), self.inputs)
        except RuntimeError:
            self.inputs = [each.detach() for each in self.inputs]
            return False
        return True


def _aliases(outputs, inputs):
    storages = [each.untyped_storage().data_ptr() for each in (*inputs, *outputs)]
    return [storages.index(each) for each in storages]


def _with_breaks(program):
    """Under `patch`, and with a graph break after every fourth statement or so."""
    lines = [each + '; print(end="")' * (program.draw.random() < 0.25) for each in program.lines]
    return hybridops.patch(program.function(lines=lines))


def _in_part(function, program):
    """Only some of the results get a gradient."""

    def run(*inputs):
        pairs = zip(function(*inputs), program.used, strict=True)
        return [each if is_used else each.detach() for each, is_used in pairs]

    return run


def _fast(program, seed):
    if seed % 3 == 1:
        return _with_breaks(program)
    return compiled(program.function(), dynamic=program.dynamic)


def check(seed):
    """Our error against float64 may be a few times eager's own."""
    program = Program(seed)
    wide = [each.detach().double().requires_grad_(each.requires_grad) for each in program.inputs]
    try:
        with program.modes():
            stock = step(_in_part(program.function(), program), program.inputs)
            ours = step(_in_part(_fast(program, seed), program), program.inputs)
        assert_same_layouts(ours[0], stock[0])
        assert _aliases(ours[0], ours[2]) == _aliases(stock[0], stock[2])
        # Torch draws other masks in float64, and its casts there make no copies.
        source = program.source()
        narrows = " narrow(" in source
        has_casts = narrows or " wide(" in source
        is_alike = "dropout" not in source and not (has_casts and "_(" in source)
        in_float64 = _in_part(program.function(torch.float64), program)
        exact = step(in_float64, wide) if is_alike else stock
        is_rough = program.autocast or program.dtype != torch.float32 or narrows
        for place, found in enumerate(zip(*map(tree_leaves, (ours, stock, exact)), strict=True)):
            assert (found[0] is None) == (found[1] is None), place
            if found[0] is not None:
                assert (found[0].dtype, found[0].shape) == (found[1].dtype, found[1].shape), place
                a, b, due = (each.detach().double() for each in found)
                floor = (0.04 if is_rough else 2e-4) * (due.norm() + due.numel() ** 0.5)
                assert (a - due).norm() <= 4 * (b - due).norm() + floor, (
                    place,
                    (a - due).norm(),
                    due.norm(),
                )
    except Exception as error:
        shapes = [(tuple(each.shape), each.stride()) for each in program.inputs]
        traits = program.dtype, f"autocast={program.autocast}", f"dynamic={program.dynamic}"
        error.add_note(f"seed {seed}: {traits} {shapes}\n{program.source()}")
        raise


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    failed = []
    for number in range(*map(int, sys.argv[1:])):
        try:
            check(number)
        except Exception:
            failed.append(number)
            print(traceback.format_exc(-4), flush=True)
    print(f"failed: {failed}")
    sys.exit(bool(failed))
