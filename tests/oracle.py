"""The norms in float64, one statistic at a time, sharing no code with normkit."""

import math
import random
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional as F

import normkit.numpy as layers
import normkit.torch as nk
from normkit._core.activations import ACTIVATIONS

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
SLOPE = 0.2
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}


def assert_near(actual, expected, tolerance, what="", scale=0.0):
    """The largest error, relative to the largest expected value. Where terms cancel in that, `scale` is their size."""
    actual, expected = (torch.as_tensor(t).detach().cpu().double() for t in (actual, expected))
    assert actual.shape == expected.shape, what
    if expected.numel():
        error, size = (actual - expected).abs().max(), expected.abs().max().clamp(min=scale)
        assert error <= tolerance * size, f"{what}: error {error / size:.2e} above {tolerance:.0e}"


def activate(name, z):
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    return z if name is None else F.leaky_relu(z, SLOPE) if name == "leaky_relu" else getattr(F, name)(z)


# PReLU has a parameter, and tests of its own.
FIXED_ACTIVATIONS = [name for name, activation in ACTIVATIONS.items() if not activation.learned]


@dataclass
class Problem:
    kind: str
    shape: tuple
    dtype: torch.dtype = torch.float32
    order: tuple | None = None  # of the axes in memory
    activation: str | None = None
    residual: bool = False
    masked: bool = False
    training: bool = True
    affine: bool = True
    groups: int = 1
    trailing: int = 1
    mean: float = 0.0
    scale: float = 1.0
    options: dict = field(default_factory=dict)
    eps: float = 1e-5
    momentum: float = 0.3
    seed: int = 0

    @property
    def tracks(self):
        return self.kind in ("batch", "instance")

    @property
    def parameter_shape(self):
        return self.shape[-self.trailing :] if self.kind in ("layer", "rms") else self.shape[1:2]

    def data(self):
        """Tensors on the CPU, already rounded to the types under test."""
        generator = torch.Generator().manual_seed(self.seed)
        real = torch.promote_types(self.dtype, torch.float32)

        def normal(shape, dtype, mean=0.0, scale=1.0):
            return (torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") * scale + mean).to(dtype)

        data = {"x": normal(self.shape, self.dtype, self.mean, self.scale), "dy": normal(self.shape, self.dtype)}
        if self.residual:
            data["residual"] = normal(self.shape, self.dtype)
        if self.affine:
            data["weight"] = normal(self.parameter_shape, real)
            if self.kind != "rms":
                data["bias"] = normal(self.parameter_shape, real)
        if self.tracks:
            data["running_mean"] = normal(self.parameter_shape, real, self.mean, self.scale)
            data["running_var"] = (normal(self.parameter_shape, real).abs() + 0.5) * self.scale**2
        if self.masked:
            data["mask"] = normal((self.shape[0], *self.shape[2:]), real) > -0.5
            for name in ("x", "dy", "residual"):
                if name in data:
                    data[name] = torch.where(data["mask"][:, None], data[name], torch.nan)
        return data

    def laid_out(self, tensor):
        order = self.order or tuple(range(len(self.shape)))
        return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])

    def layer(self, library=nk):
        rank = max(len(self.shape) - 2, 1)
        if self.tracks:
            kind = getattr(library, f"{self.kind.title()}Norm{rank}d")
            return kind(self.shape[1], self.eps, self.momentum, self.affine, True, **self.options)
        if self.kind == "group":
            return library.GroupNorm(self.groups, self.shape[1], self.eps, self.affine)
        kind = library.LayerNorm if self.kind == "layer" else library.RMSNorm
        return kind(self.parameter_shape, self.eps, self.affine)


def _standardize_channels(problem, x, counted, running):
    """x_hat for the norms with a channel axis, and each block's moments."""
    batch, channels = problem.shape[:2]
    size = min(problem.options.get("ghost_size") or batch, batch) if problem.kind == "batch" else 1
    starts = list(range(0, batch - size + 1, size))
    groups = problem.groups if problem.kind == "group" else channels
    blocks, moments = [], []
    for start, end in zip(starts, [*starts[1:], batch], strict=True):
        keep = counted[start:end].expand(-1, channels, -1).transpose(0, 1).reshape(groups, -1)
        values = x[start:end].transpose(0, 1).reshape(groups, -1)
        chosen = values[:, keep[0]]
        count = chosen.shape[1]
        mean = chosen.mean(1, keepdim=True) if count else values[:, :1] * 0
        variance = (chosen - mean).square().mean(1, keepdim=True) if count else mean + 1
        x_hat = (values - mean) / (variance + problem.eps).sqrt()
        if problem.tracks:
            running_mean, running_std = running[0][:, None], (running[1][:, None] + problem.eps).sqrt()
            if not problem.training or (count == 1 and problem.kind == "batch"):
                x_hat = (values - running_mean) / running_std
            elif problem.options.get("renorm"):
                r_max, d_max = problem.options["renorm"]
                r = ((variance + problem.eps).sqrt() / running_std).clamp(1 / r_max, r_max)
                x_hat = x_hat * r.detach() + ((mean - running_mean) / running_std).clamp(-d_max, d_max).detach()
        blocks.append(x_hat.reshape(channels, end - start, -1).transpose(0, 1))
        moments.append(chosen.detach())
    return torch.cat(blocks), moments


def _new_running(problem, running, blocks):
    if problem.kind == "batch":
        blocks = [torch.cat(blocks, 1)]
    blocks = [values for values in blocks if values.shape[1] > 1]
    if not (problem.training and blocks):
        return *running, 0
    correction = int(problem.options.get("unbiased_running_var", True))
    mean = torch.stack([values.mean(1) for values in blocks]).mean(0)
    variance = torch.stack([values.var(1, correction=correction) for values in blocks]).mean(0)
    blend = [old.lerp(new, problem.momentum) for old, new in zip(running, (mean, variance), strict=True)]
    return *blend, int(problem.kind == "batch")


def expected(problem, data):
    """Outputs, gradients and new state. Sets dy to 0 where rounding could put z on either side of a kink."""
    names = [name for name in ("x", "residual", "weight", "bias") if name in data]
    leaves = {name: data[name].double().nan_to_num(0).requires_grad_() for name in names}
    x, result = leaves["x"], {}
    counted = data["mask"][:, None] if problem.masked else torch.ones_like(x[:, :1], dtype=torch.bool)
    if problem.kind in ("layer", "rms"):
        axes = tuple(range(-problem.trailing, 0))
        centred = x - x.mean(axes, keepdim=True) if problem.kind == "layer" else x
        x_hat, shape = (
            centred / (centred.square().mean(axes, keepdim=True) + problem.eps).sqrt(),
            problem.parameter_shape,
        )
    else:
        running = [data[name].double() for name in ("running_mean", "running_var") if name in data]
        flat = [tensor.reshape(*tensor.shape[:2], -1) for tensor in (x, counted)]
        x_hat, blocks = _standardize_channels(problem, *flat, running)
        x_hat, shape = x_hat.reshape(x.shape), (-1, *[1] * (x.dim() - 2))
        if problem.tracks:
            keys = ("running_mean", "running_var", "num_batches_tracked")
            result |= dict(zip(keys, _new_running(problem, running, blocks), strict=True))
    z = x_hat * leaves["weight"].view(shape) if "weight" in leaves else x_hat
    z = z + (leaves["bias"].view(shape) if "bias" in leaves else 0) + leaves.get("residual", 0)
    for kink in KINKS.get(problem.activation, ()):
        data["dy"] = torch.where((z - kink).abs() < 1e-3, 0, data["dy"])
    y = torch.where(counted, activate(problem.activation, z), 0)
    gradients = torch.autograd.grad(y, list(leaves.values()), data["dy"].double().nan_to_num(0))
    return result | {"y": y} | {f"d{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


def run_torch(problem, data, device, wrap=lambda layer: layer):
    layer = problem.layer().to(device, torch.promote_types(problem.dtype, torch.float32)).train(problem.training)
    layer.load_state_dict({name: data[name] for name in layer.state_dict() if name in data}, strict=False)
    leaves = {
        name: problem.laid_out(data[name].to(device)).detach().requires_grad_()
        for name in ("x", "residual")
        if name in data
    }
    mask = data["mask"].to(device) if problem.masked else None
    y = wrap(layer)(
        leaves["x"], activation=problem.activation, negative_slope=SLOPE, residual=leaves.get("residual"), mask=mask
    )
    assert y.dtype == problem.dtype
    leaves |= dict(layer.named_parameters())
    # The incoming gradient arrives in either layout.
    dy = problem.laid_out(data["dy"].to(device)) if problem.seed % 3 else data["dy"].to(device)
    before = dy.clone()
    gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    assert torch.equal(dy.nan_to_num(), before.nan_to_num()), "the caller's gradient was overwritten"
    return dict(layer.named_buffers()) | {"y": y} | {f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}


def run_numpy(problem, data):
    arrays = {name: (problem.laid_out(t) if t.shape == problem.shape else t).numpy() for name, t in data.items()}
    options = {"eps": problem.eps, "affine": problem.affine}
    if problem.tracks:
        kind = getattr(layers, f"{problem.kind.title()}Norm{max(len(problem.shape) - 2, 1)}D")
        layer = kind(momentum=problem.momentum, track_running_stats=True, **options, **problem.options)
    elif problem.kind == "group":
        layer = layers.GroupNorm(problem.groups, problem.shape[1], **options)
    else:
        layer = (layers.LayerNorm if problem.kind == "layer" else layers.RMSNorm)(problem.parameter_shape, **options)
    layer.load_state_dict({key: data[key] for key in ("weight", "bias", "running_mean", "running_var") if key in data})
    for array in arrays.values():
        array.flags.writeable = False
    fused = {"activation": problem.activation, "negative_slope": SLOPE, "residual": arrays.get("residual")}
    y = layer.train(problem.training)(arrays["x"], **fused, mask=arrays.get("mask"))
    results = {"y": y, "dx": layer.backward(arrays["dy"] if problem.seed % 3 else np.ascontiguousarray(arrays["dy"]))}
    assert y.dtype == results["dx"].dtype == arrays["x"].dtype
    results |= {"dweight": layer.grad_gamma, "dbias": layer.grad_beta, "dresidual": layer.grad_residual}
    results |= {key: values for key, values in layer.state_dict().items() if key not in ("weight", "bias")}
    return {name: values for name, values in results.items() if values is not None}


def check(problem, run):
    data = problem.data()
    wanted = expected(problem, data)
    actual = run(problem, data)
    assert set(actual) == set(wanted)
    # A single channel's sum may happen to be near 0.
    terms = float(data["dy"].double().nan_to_num(0).norm()) / math.prod(problem.parameter_shape) ** 0.5
    scales = {"dweight": terms, "dbias": terms, "running_mean": problem.scale * problem.momentum}
    for name, values in wanted.items():
        precision = (
            problem.dtype if name in ("y", "dx", "dresidual") else torch.promote_types(problem.dtype, torch.float32)
        )
        assert_near(actual[name], values, TOLERANCE[precision], f"{name} of {problem}", scales.get(name, 0.0))


def random_problem(seed, kind, most=20_000, **fixed):
    """Random sizes, memory order, mean, scale and options. `fixed` picks which kernels get compiled."""
    rng = random.Random(f"{seed}{kind}{fixed}")
    while True:
        rank = rng.choice([3, 4, 5] if kind == "instance" else [2, 3, 4, 5])
        shape = (rng.choice([1, 2, 3, 5, 8, 19, 40]), rng.choice([1, 2, 3, 6, 16, 24, 33, 64, 144, 1100]))
        shape += tuple(rng.choice([1, 2, 3, 7, 8, 13, 32, 70, 1200]) for _ in range(rank - 2))
        problem = Problem(kind, shape, seed=seed, affine=rng.random() < 0.8, **fixed)
        problem.groups = rng.choice([groups for groups in range(1, shape[1] + 1) if shape[1] % groups == 0])
        problem.trailing = rng.randint(1, rank - 1)
        if kind == "batch":
            choices = {"ghost_size": rng.choice([1, 2, 3, 7]), "renorm": (1.2, 0.3), "unbiased_running_var": False}
            problem.options = {name: value for name, value in choices.items() if rng.random() < 0.3}
            problem.options["allow_single"] = True
        positions = math.prod(shape[2:])
        count = {
            "batch": min(problem.options.get("ghost_size", shape[0]), shape[0]) * positions,
            "instance": positions,
            "group": positions * shape[1] // problem.groups,
        }.get(kind, math.prod(problem.parameter_shape))
        # With two or three values a statistic, the gradient is all cancellation.
        enough = count >= (16 if problem.masked else 6) or (kind == "batch" and count == 1)
        if math.prod(shape) <= most and enough:
            break
    problem.order = rng.choice([None, (0, *range(2, rank), 1), tuple(rng.sample(range(rank), rank))])
    problem.training = rng.random() < 0.8
    problem.scale = rng.choice([1, 1, 0.01, 30])
    problem.mean = problem.scale * rng.choice([0, 3, 1000] if problem.dtype.itemsize > 2 else [0, 3])
    return problem
