"""Seeded random modules, as source files, and a comparison of all that their caller can see."""

import copy
import importlib.util
import random
import re
import sys
import textwrap

import torch
from models import randomized
from observing import differences, observe
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import normkit.torch as nk

SIZE = 4
OF_ROWS = ("layer", "rms", "bare", "homemade")
WIDTHS = {"narrow": 8, "wide": 24}
VARIABLES = {"narrow": ["x", "a", "b"], "wide": ["w", "v"]}
HEADER = """\
import contextlib
import torch
from torch.nn import functional as F
from programs import Parts, frames, modulate

"""


class WithRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Scheduled(nn.BatchNorm2d):
    """Its momentum is code, and depends on another layer's state."""

    momentum = property(lambda self: 0.5 / (1 + int(self.watched[0].num_batches_tracked)), lambda self, value: None)


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(SIZE))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * (1 + self.weight)


class OverChannels(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(8)), nn.Parameter(torch.rand(8))

    def forward(self, x):
        x = x - x.mean(1, keepdim=True)
        return (
            self.weight[:, None, None] * (x / (x.pow(2).mean(1, keepdim=True) + 1e-3).sqrt()) + self.bias[:, None, None]
        )


def modulate(x, shift, scale):
    return x * (1 + scale[:, :, None, None]) + shift.unsqueeze(-1).unsqueeze(-1)


class Watcher:
    """Each way of looking at it reads a layer's state."""

    def __init__(self, layer):
        self.layer = layer

    def __bool__(self):
        return int(self.layer.num_batches_tracked) % 2 == 0

    def __getitem__(self, index):
        return bool(self)

    def __gt__(self, other):
        return bool(self)

    def __iter__(self):
        return iter([0.1 + bool(self)])

    def __getattr__(self, name):
        if name != "even":
            raise AttributeError(name)
        return bool(self)


def frames(x):
    """Each overwrites the last."""
    buffer = torch.empty_like(x)
    for step in range(2):
        yield buffer.copy_(x.detach() * (step + 1) + step)


class Parts(nn.Module):
    """The layers that programs use."""

    def __init__(self):
        super().__init__()
        self.conv, self.point = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.widen, self.narrow = nn.Conv2d(8, 24, 1, bias=False), nn.Conv2d(24, 8, 1, bias=False)
        self.pool, self.up = nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
        self.bn, self.other, self.tied, self.fixed = (nn.BatchNorm2d(8) for _ in range(4))
        self.tied.running_mean, self.tied.running_var = self.bn.running_mean, self.bn.running_var
        self.wide_bn, self.wide_other = nn.BatchNorm2d(24, momentum=None), nn.BatchNorm2d(24)
        self.frozen, self.with_relu, self.scheduled = FrozenBatchNorm2d(8), WithRelu(8), Scheduled(8)
        self.scheduled.watched = [self.bn]
        self.group, self.instance = nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True, track_running_stats=True)
        self.layer, self.rms, self.wrong = nn.LayerNorm(SIZE), nn.RMSNorm(SIZE), nn.LayerNorm(SIZE + 1)
        self.relu, self.relu_, self.silu = nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU()
        self.bare, self.homemade = nn.LayerNorm(SIZE, elementwise_affine=False), Homemade()
        self.over_channels, self.prelu, self.per_channel = OverChannels(), nn.PReLU(), nn.PReLU(8)
        self.drop, self.no_drop, self.same = nn.Dropout(0.3), nn.Dropout(0.0), nn.Identity()
        self.unit = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.layers = nn.ModuleList([self.bn, self.relu, self.conv, self.other])
        self.watcher, self.count, self.flag = Watcher(self.bn), self.bn.num_batches_tracked, True

    @property
    def even(self):
        return bool(self.watcher)

    def train(self, mode=True):
        super().train(mode)
        self.fixed.eval()
        return self


class Writer:
    def __init__(self, seed, activations):
        self.rng, self.activations, self.helpers = random.Random(seed), activations, []

    def pick(self, *choices):
        return self.rng.choice(choices)

    def variable(self, width):
        return self.pick(*VARIABLES[width])

    def norm(self, width):
        if width == "wide":
            return self.pick("wide_bn", "wide_other")
        rare = (
            "tied",
            "fixed",
            "frozen",
            "with_relu",
            "scheduled",
            "group",
            "instance",
            "unit",
            "over_channels",
            *OF_ROWS,
        )
        return self.pick("bn", "other", self.pick(*rare), self.pick(*rare))

    def activated(self, inner):
        name = self.pick(*self.activations)
        spellings = ["self.relu({})", "self.relu_({})", "torch.relu({})", "({}).relu()", "self.silu({})"]
        if name == "prelu":
            return f"self.prelu({inner})"
        if name == "gelu_tanh":
            return f"F.gelu({inner}, approximate='tanh')"
        return self.pick(*spellings, f"F.{name}({{}})", f"F.{name}({{}})").format(inner)

    def expression(self, width, depth=2):
        if depth <= 0 or self.rng.random() < 0.15:
            return self.variable(width)

        def inner(width=width, depth=depth - 1):
            return self.expression(width, depth)

        def convolved():
            if width == "wide":
                return f"self.widen({inner('narrow')})"
            return self.pick(f"self.conv({inner()})", f"self.point({inner()})", f"self.narrow({inner('wide')})")

        def normalized():
            return f"self.{self.norm(width)}({self.pick(inner, convolved)()})"

        forms = [
            *[normalized] * 4,
            *[lambda: self.activated(inner())] * 3,
            *[lambda: f"({inner()} + {inner()})"] * 2,
            convolved,
            lambda: self.activated(f"{normalized()} + {inner(depth=0)}"),
            lambda: f"self.{self.pick('drop', 'no_drop', 'same')}({inner()})",
            lambda: f"self.up(self.pool({self.activated(normalized())}))",
            lambda: f"({inner()} if {self.condition()} else {inner()})",
            lambda: inner() + self.pick(*ODD_STRIDES),
            lambda: f"({self.variable(width)} := {inner()})" if self.rng.random() < 0.2 else inner(),
            lambda: f"F.leaky_relu({inner()}, *self.watcher)" if "leaky_relu" in self.activations else inner(),
        ]
        if width == "narrow":
            forms += [lambda: self.modulated(normalized()), lambda: self.activated(self.modulated(normalized()))]
            forms += [lambda: f"self.{self.pick(*OF_ROWS)}({inner()} + {inner()})"]
            forms += [lambda: f"self.per_channel({normalized()})"] * ("prelu" in self.activations)
        if width == "narrow" and self.helpers:
            forms.append(lambda: f"self.{self.pick(*self.helpers)}({inner()})")
        return self.pick(*forms)()

    def modulated(self, inner):
        scale, shift = (
            self.pick("s[:, :, None, None]", "t", "t", "b", "self.bn.running_var.view(8, 1, 1)") for _ in "st"
        )
        spellings = [f"{{}} * (1 + {scale}) + {shift}", f"{shift} + ({scale} + 1) * {{}}", "{} * t"]
        return "(" + self.pick(*spellings, f"{{}} + {shift}", "modulate({}, s, s)").format(inner) + ")"

    def block_of_a_transformer(self):
        first, second, third = self.rng.sample(VARIABLES["narrow"], 3)
        norm, branch = f"self.{self.pick(*OF_ROWS)}", self.pick("self.conv({})", "{}", "self.same({})")
        steps = [f"{first} = {first} + {second}", self.pick(f"{third} = {first}", "pass")]
        steps.append(f"{second} = {branch.format(f'{norm}({first})')}")
        steps += self.pick(
            [],
            [],
            [self.statement(0, False)],
            [f"{first}.register_hook(lambda g: g * 2) if {first}.requires_grad else 0"],
        )
        return "\n".join([*steps, f"{first} = {self.pick(first, third)} + {second}", f"{third} = {second}"])

    def condition(self):
        reading = ("self.even", "self.watcher", "self.watcher[0]", "self.watcher > 0", "self.watcher.even")
        more = ("self.count > 1", "not self.watcher", "getattr(self, 'even', False)", "self.flag and self.watcher")
        plain = ("self.flag", "not self.flag", "self.training", "self.conv is not None", "x.shape[1] == 8")
        return self.pick(*reading, *more, *plain, *plain)

    def edit(self, name):
        parameter = f"self.{self.pick('bn', 'group', 'instance', 'frozen')}.{self.pick('bias', 'bias', 'weight')}"
        return self.pick(
            f"{name} *= 0.5", f"{name}.add_(1)", f"{name}[0] = 0.5 * {name}[1]", f"{parameter}.detach().add_(1)"
        )

    def statement(self, depth, in_loop):
        width = self.pick("narrow", "narrow", "narrow", "wide")
        name, other = self.variable(width), self.variable(width)

        def nested(head, in_loop=in_loop, first=()):
            return f"{head}:\n" + textwrap.indent("\n".join([*first, self.block(depth - 1, in_loop)]), "    ")

        def failing():
            return self.pick(
                f"{name} = self.wrong({self.expression(width, 1)})", "self.missing", f"{name} = self.conv(w)"
            )

        simple = [
            *[lambda: f"{name} = {self.expression(width)}"] * 5,
            *[lambda: f"{name} = self.{self.norm(width)}({other})"] * 3,
            *[lambda: f"{name} = {self.activated(other)}"] * 3,
            *[lambda: f"{name} += {self.expression(width, 1)}"] * 2,
            lambda: f"{name} = {other} + {self.variable(width)}",
            lambda: f"{name} = {other}",
            lambda: self.pick(f"{name}, {other} = {other}, {name}", f"kept.append({name})", f"self.seen = {name}"),
            lambda: self.edit(self.pick(name, name, name, "s", "t")),
            self.block_of_a_transformer,
            lambda: f"{name} = [{self.activated(other)} for _ in range(1)][0]" if self.rng.random() < 0.2 else "pass",
            lambda: (
                f"if {self.condition()}:\n    {self.pick('return a', 'return x', *['break', 'continue'] * 4 * in_loop)}"
            ),
            lambda: failing() if self.rng.random() < 0.1 else "pass",
        ]
        compound = [
            lambda: nested(f"if {self.condition()}") + self.pick("", "\n" + nested("else")),
            lambda: nested("for _ in range(2)", True),
            lambda: nested("for layer in self.layers", True, [f"a = layer({self.pick('a', 'a', 'b')})"]),
            lambda: nested("for i, layer in enumerate(self.layers)", True, ["if i == 3: break", "x = layer(x)"]),
            lambda: nested("for frame in frames(b)", True) + "\n    a = self.other(frame)",
            lambda: nested("while len(kept) < 2", True, ["kept.append(b)"]),
            lambda: nested(f"with torch.{self.pick('no_grad', 'enable_grad')}()"),
            lambda: (
                nested("with contextlib.suppress(RuntimeError, AttributeError)")
                + textwrap.indent(f"\n{failing()}\n{self.statement(0, False)}", "    ")
            ),
            lambda: (
                nested("try")
                + f"\n    {failing()}\n"
                + nested(self.pick(*["except (RuntimeError, AttributeError)"] * 5, "finally"), False)
            ),
        ]
        return self.pick(*simple, *compound * (depth > 0))()

    def block(self, depth, in_loop=False, most=3):
        return "\n".join(self.statement(depth, in_loop) for _ in range(self.rng.randint(1, most)))

    def method(self, name, depth, most, result):
        start = "kept = []\na, b = self.point(x), self.conv(x)\nw = self.widen(a)\nv = w * 2\n"
        start += "s, t = a.mean((2, 3)), b[:, :1, :1].clone()\n"
        body = f"{start}{self.block(depth, most=most)}\nreturn {result}"
        return textwrap.indent(f"def {name}(self, x):\n" + textwrap.indent(body, "    "), "    ")

    def program(self):
        methods = []
        for number in range(self.pick(0, 0, 1, 2)):
            if self.rng.random() < 0.5:
                methods.append(f"    def helper{number}(self, x):\n        return {self.activated('x')}")
            else:
                methods.append(self.method(f"helper{number}", 1, 2, f"self.{self.norm('narrow')}(a)"))
            self.helpers.append(f"helper{number}")
        live = self.rng.sample(["x", "a", "b", "w", "v", "kept"], self.pick(0, 1, 2))
        result = ", ".join([self.expression(self.pick("narrow", "wide")), *live])
        return HEADER + "class Program(Parts):\n" + "\n\n".join([*methods, self.method("forward", 2, 8, result)]) + "\n"


class StraightWriter(Writer):
    """Programs with little that a replay cannot stand for."""

    START = "a = self.point(x)\nb = self.conv(x)\nw = self.widen(a)\nv = w * 2\n"

    def norm(self, width):
        return super().norm(width) if width == "wide" else self.pick("bn", "other", "tied", "fixed", "group", "unit")

    def condition(self):
        return self.pick("self.flag", "not self.flag", "self.training", "self.conv is not None")

    def expression(self, width, depth=2):
        code = super().expression(width, depth)
        return self.expression(width, depth) if re.search(r"\[|:=|\b[st]\b|\(\d|watcher|running", code) else code

    def statement(self, depth, in_loop):
        name = self.variable(width := self.pick("narrow", "narrow", "wide"))
        line = f"{name} {self.pick('=', '=', '+=')} {self.expression(width)}"
        return self.pick(line, line, f"if {self.condition()}:\n    {line}")

    def program(self):
        body = f"{self.START}{self.block(0, most=6)}\nreturn {self.expression('narrow')} + self.narrow(w)"
        return f"{HEADER}class Program(Parts):\n    def forward(self, x):\n{textwrap.indent(body, ' ' * 8)}\n"


class ChainWriter(StraightWriter):
    """Such a program as a block, which a deferred norm may enter and leave, in code that no replay stands for."""

    def program(self):
        first = self.pick("x", "x", "x", "F.relu(x)", "x * 2", "self.other(x)")
        last = f"out = self.{self.norm('narrow')}(self.narrow(w))\n"
        last += self.pick("", "out += a\n", "out = b + out\n", "out += self.other(self.conv(b))\n", "out = out * 2\n")
        block = f"x = {first}\n{self.START}{self.block(0, most=3)}\n{last}return out"
        around = f"self.inner.flag, kept = self.flag, [x]\nout = {self.pick('x', 'self.bn(x)', 'self.other(x) + x')}\n"
        around += self.pick("out = self.inner(out)\n", "out = self.inner(self.inner(out))\n")
        around += f"return {self.pick('out', 'self.relu(out)', 'F.silu(out + x)', 'self.conv(out)')}"
        forward = "    def forward(self, x):\n"
        return (
            f"{HEADER}class Inner(Parts):\n{forward}{textwrap.indent(block, ' ' * 8)}\n\n"
            "class Program(Parts):\n    def __init__(self):\n        super().__init__()\n"
            "        self.inner = Inner()\n        self.inner.tied = self.bn\n\n"
            f"{forward}{textwrap.indent(around, ' ' * 8)}\n"
        )


ODD_STRIDES = (
    ".transpose(2, 3)",
    ".contiguous()",
    ".contiguous(memory_format=torch.channels_last)",
    ".permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0)",
    ".repeat(1, 1, 1, 2)[..., 2:6]",
)


class _ContiguousGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, dy: dy.contiguous())


def _doubled(module, inputs, output):
    return output * 2


def _built(writer, seed, folder, rng):
    """A converted program, the original, and an input."""
    (path := folder / f"{type(writer).__name__}_{seed}.py").write_text(writer.program())
    torch.manual_seed(seed)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules[path.stem] = module  # where the compiler looks for it
    original = randomized(module.Program().double())
    original.tied.running_mean, original.tied.running_var = original.bn.running_mean, original.bn.running_var
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    original.to(memory_format=layout).train(rng.random() < 0.75)
    x = torch.randn(3, 8, SIZE, SIZE, dtype=torch.float64).contiguous(memory_format=layout)
    return nk.convert(copy.deepcopy(original), low_memory=seed % 3 == 0), original, x


def straight_program(seed, folder, writer):
    return _built(writer(seed, ("relu", "silu")), seed, folder, random.Random(seed))


def _observed(seed, folder, activations, prepare=None, factor=1):
    """Of a program and its converted copy."""
    rng = random.Random(seed)
    converted, original, x = _built(Writer(seed, activations), seed, folder, rng)
    # PyTorch's InstanceNorm is wrong for a gradient in another layout.
    original.instance.register_forward_hook(lambda module, inputs, y: _ContiguousGradient.apply(y))
    for name in rng.sample(["bn", "other", "relu", "widen", "unit", "pool"], rng.choice([0, 0, 0, 1])):
        for model in (original, converted):
            getattr(model, name).register_forward_hook(_doubled)
    if prepare is not None:
        prepare(converted)
    with_gradients = rng.random() < 0.85
    return [observe(model, x * factor, with_gradients) for model in (original, converted)]


def mismatches(seed, folder, activations, prepare=None):
    """A gradient has no right value where PyTorch's own differs after the least change to the input."""
    wanted, actual = _observed(seed, folder, activations, prepare)
    found = differences(wanted, actual)
    unstable = found and differences(wanted, _observed(seed, folder, activations, factor=1 - 2**-52)[0])
    return [name for name in found if not (name.startswith("gradient") and name in unstable)]
