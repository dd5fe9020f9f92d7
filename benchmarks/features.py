"""The options, the NumPy layers, sync, and the cost of a call."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from report import DEVICE, run_sections, show
from torch import Tensor, distributed, nn

import normkit.numpy
import normkit.torch as nk
from normkit._cli.timing import race
from normkit._core import cache, settings

CPU = torch.device("cpu")


def step(layer: nn.Module, x: Tensor, forward: Callable[[], Tensor]) -> Callable[[], Any]:
    dy, inputs = torch.randn_like(x), [x, *layer.parameters()]
    return lambda: torch.autograd.grad(forward(), inputs, dy)


def by_hand(layer: Any, x: Tensor, option: str, mask: Tensor) -> Tensor:
    """An option as one would write it in PyTorch operations, with the running update."""
    shape, axes = (-1, *[1] * (x.dim() - 2)), (0, *range(2, x.dim()))
    if option == "ghost":
        return torch.cat([layer(part) for part in x.split(8)])
    if option == "mask":
        count = mask.sum()
        mean = torch.where(mask, x, 0).sum(axes, keepdim=True) / count
        variance = torch.where(mask, x - mean, 0).square().sum(axes, keepdim=True) / count
    else:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    scale, shift = layer.weight.view(shape) * (variance + layer.eps).rsqrt(), layer.bias.view(shape)
    if option == "renorm":
        running_std = (layer.running_var.view(shape) + layer.eps).sqrt()
        scale = scale * ((variance + layer.eps).sqrt() / running_std).clamp(1 / 3, 3).detach()
        d = ((mean - layer.running_mean.view(shape)) / running_std).clamp(-5, 5).detach()
        shift = shift + layer.weight.view(shape) * d
    layer.running_mean.lerp_(mean.detach().flatten(), 0.1)
    layer.running_var.lerp_(variance.detach().flatten(), 0.1)
    y = (x - mean) * scale + shift
    return torch.where(mask, y, 0) if option == "mask" else y


def option_rivals(x: Tensor, option: str) -> dict[str, Callable[[], Any]]:
    name = f"BatchNorm{x.dim() - 2}d"
    settings = {"ghost": {"ghost_size": 8}, "renorm": {"renorm": (3, 5)}}.get(option, {})
    ours, plain = (getattr(nk, name)(x.shape[1], device=DEVICE, **chosen) for chosen in (settings, {}))
    theirs = getattr(nn, name)(x.shape[1], device=DEVICE)
    lengths = torch.randint(x.shape[-1] // 2, x.shape[-1], (len(x), 1, *[1] * (x.dim() - 2)), device=DEVICE)
    mask = (torch.arange(x.shape[-1], device=DEVICE) < lengths).expand(-1, 1, *x.shape[2:]).contiguous()
    given = {"mask": mask} if option == "mask" else {}
    rivals = {
        "normkit": step(ours, x, lambda: ours(x, **given)),
        "plain layer": step(plain, x, lambda: plain(x)),
        "by hand": step(theirs, x, lambda: by_hand(theirs, x, option, mask)),
    }
    if given:
        state = (ours.running_mean, ours.running_var, ours.weight, ours.bias)
        rivals["function"] = step(ours, x, lambda: nk.functional.batch_norm(x, *state, training=True, mask=mask))
    if x.is_cpu:
        layer = getattr(normkit.numpy, name.replace("d", "D"))(**settings)
        array, dy = x.detach().numpy(), torch.randn_like(x).numpy()
        rivals["NumPy"] = lambda: (layer(array, **given), layer.backward(dy))
    return rivals


def activations() -> Iterator[tuple[str, Tensor]]:
    batch = 256 if DEVICE.type == "cuda" else 32
    for shape, last in [((batch, 256, 800), False), ((batch, 64, 56, 56), False), ((batch, 64, 56, 56), True)]:
        x = torch.randn(shape, device=DEVICE)
        x = x.contiguous(memory_format=torch.channels_last) if last else x
        yield f"{'×'.join(map(str, shape))} {'last' if last else 'first'}", x.requires_grad_()


def options() -> None:
    """Mask, ghost and renorm, beside the plain layer, PyTorch operations and the other interfaces."""
    for name, x in activations():
        for option in ("mask", "ghost", "renorm"):
            show(f"{option} {name}", race(option_rivals(x, option), DEVICE, range(15)))


def guards() -> None:
    """The guards are part of the running update, so they cost less than leaving the update out saves."""
    for name, x in activations():
        kind = getattr(nk, f"BatchNorm{x.dim() - 2}d")
        layers = {"guarded": kind(x.shape[1]), "no update": kind(x.shape[1], track_running_stats=False)}
        rivals = {
            label: step(layer.to(DEVICE), x, lambda layer=layer, x=x: layer(x)) for label, layer in layers.items()
        }
        show(name, race(rivals, DEVICE, range(101)))


def numpy_formula(x: np.ndarray, dy: np.ndarray, gamma: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    centred = x - x.mean(axes, keepdims=True)
    scale = 1 / np.sqrt((centred * centred).mean(axes, keepdims=True) + 1e-5)
    x_hat = centred * scale
    y = gamma * x_hat + gamma
    dbeta, dgamma, count = dy.sum(axes, keepdims=True), (dy * x_hat).sum(axes, keepdims=True), x.size // gamma.size
    return y, gamma * scale * (dy - dbeta / count - x_hat * (dgamma / count))


def numpy() -> None:
    """NumPy BatchNorm from 1 MB up, beside the vectorized formula, and a copy and an add on PyTorch's threads."""
    first = [
        (32, 64, 56, 56),
        (64, 256, 14, 14),
        (64, 512, 7, 7),
        (8, 32, 32, 32),
        (8192, 512),
        (1024, 256),
        (99_999, 10),
    ]
    for shape, axis in [*((shape, 1) for shape in first), ((32, 56, 56, 64), 3), ((8, 32, 32, 32), 3)]:
        for dtype in (np.float32, np.float64):
            x, dy = np.random.default_rng(0).standard_normal((2, *shape), dtype)
            layer = (normkit.numpy.BatchNorm2D if len(shape) == 4 else normkit.numpy.BatchNorm1D)(axis=axis)
            axes = tuple(other for other in range(len(shape)) if other != axis)
            gamma = np.ones_like(x.sum(axes, keepdims=True))
            tensors = [torch.from_numpy(array.copy()) for array in (x, dy, x)]
            rivals = {
                "normkit": lambda layer=layer, x=x, dy=dy: (layer(x), layer.backward(dy)),
                "floor": lambda t=tensors: (t[2].copy_(t[0]), torch.add(t[0], t[1], out=t[2])),
                "formula": lambda arguments=(x, dy, gamma, axes): numpy_formula(*arguments),
            }
            show(f"{'×'.join(map(str, shape))} axis={axis} {dtype.__name__}", race(rivals, CPU, range(11), pause=0.02))


def host(x: Tensor | None = None) -> None:
    """A chain of 50 tiny BatchNorm + ReLU layers, where the time to make the calls is all there is."""
    if x is None:
        x = torch.randn(8, 64, 8, 8, device=DEVICE, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    models = {
        name: prepare(
            nn.Sequential(*(part for _ in range(50) for part in (nn.BatchNorm2d(x.shape[1]), nn.ReLU(True))))
        ).to(x.device)
        for name, prepare in (("normkit", nk.convert), ("eager", lambda model: model))
    }
    rivals = {name: step(model, x.requires_grad_(), lambda model=model: model(x)) for name, model in models.items()}
    show("a layer", {name: seconds / 50 for name, seconds in race(rivals, DEVICE, range(41)).items()})


def launches() -> None:
    """The host's part of that chain on the GPU's path, with the launches stubbed out. It needs no GPU."""
    from normkit._backends.triton import runtime, verdicts

    def load(kernel: runtime.Kernel, *arguments: Any) -> None:
        create(kernel, *arguments)
        kernel.compiled = SimpleNamespace(function=0, packed_metadata=0, run=lambda *arguments: None)

    create = runtime.Kernel.__init__
    with (
        mock.patch.multiple(runtime, INTERPRETED=True, kernel_for=functools.cache(runtime.Kernel)),
        mock.patch.object(runtime.Kernel, "__init__", load),
        mock.patch.object(verdicts, "ENABLED", False),
        mock.patch.object(settings, "BACKEND", "triton"),
        mock.patch.object(cache, "plans", {}),
    ):
        host(torch.randn(2, 8, 2, 2).contiguous(memory_format=torch.channels_last))


def shapes() -> None:
    """A small layer on a shape that it has never seen, which must be checked and planned."""
    sizes = itertools.product(range(2, 100), range(2, 40), range(1, 9))

    def on_a_new_shape(layer: nn.Module) -> None:
        height, width, batch = next(sizes)
        x = torch.ones(batch, 16, height, width, device=DEVICE)
        torch.autograd.grad(layer(x.requires_grad_()), x, x)

    layers = {"normkit": nk.BatchNorm2d(16, device=DEVICE), "eager": nn.BatchNorm2d(16, device=DEVICE)}
    show(
        "a step",
        race({name: lambda layer=layer: on_a_new_shape(layer) for name, layer in layers.items()}, DEVICE, range(21)),
    )


def _sync_rank(rank: int, store: str) -> None:
    from torch.distributed.nn.functional import all_reduce

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    for shape in [(32, 64, 56, 56), (32, 256, 14, 14), (8, 64, 28, 28)]:
        x, layer = torch.randn(shape, requires_grad=True), nk.SyncBatchNorm(shape[1])

        def formula(x: Tensor = x, layer: Any = layer) -> Tensor:
            mean, square = all_reduce(torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))])) / 2
            scale = layer.weight * (square - mean * mean + layer.eps).rsqrt()
            return x * scale[:, None, None] + (layer.bias - mean * scale)[:, None, None]

        rivals = {"normkit": step(layer, x, lambda x=x, layer=layer: layer(x)), "formula": step(layer, x, formula)}
        times = race(rivals, CPU, range(21), repeats=1)
        if rank == 0:
            show("×".join(map(str, shape)), times)
    distributed.destroy_process_group()


def sync() -> None:
    """Two gloo ranks of one thread each, beside the formula with a differentiable all_reduce."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_sync_rank, (f"{folder}/store",), 2)


if __name__ == "__main__":
    run_sections(__doc__, options, guards, numpy, host, launches, shapes, sync)
