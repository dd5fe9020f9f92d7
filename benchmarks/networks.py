"""Whole networks before and after `convert` and `fold`."""

import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from report import DEVICE, monai_networks, run_sections, show
from torch import nn
from torch.fx.experimental.optimization import fuse

import normkit.torch as nk
from normkit._backends.cpu.tuning import JOINT_LIMITS
from normkit._cli.bench import saved_bytes
from normkit._cli.timing import race
from normkit.torch._tools.batches import tensors_in

ON_GPU = DEVICE.type == "cuda"
COMPILED = ("mobilenet_v2, channels last", "mobilenet_v2, channels first", "resnet50, channels first")


def step(model: nn.Module, inputs: Any, training: bool) -> Callable[[], None]:
    def run() -> None:
        with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            outputs = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        if training:
            torch.stack([t.float().square().mean() for t in tensors_in(outputs) if t.requires_grad]).sum().backward()
            model.zero_grad()

    model.train(training)
    return run


def converted(model: nn.Module, low_memory: bool = False) -> nn.Module:
    """A copy on the same parameters: where weights lie in memory moves a small step by a few percent."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    return nk.convert(twin, low_memory=low_memory)


def network(name: str, batch: int) -> tuple[nn.Module, tuple[torch.Tensor]]:
    model = torchvision.models.get_model(name).to(DEVICE, memory_format=torch.channels_last)
    return model, (torch.randn(batch, 3, 224, 224, device=DEVICE).contiguous(memory_format=torch.channels_last),)


def joint() -> None:
    """A converted model with every joint step, beside the same without one, and without any. On the CPU."""
    everything = dict(JOINT_LIMITS)

    def without(run: Callable[[], None], *steps: str) -> Callable[[], None]:
        def limited() -> None:
            JOINT_LIMITS.update({name: {} if name in steps else limits for name, limits in everything.items()})
            run()
            JOINT_LIMITS.update(everything)

        return limited

    batch = 16
    for name, frozen in [("resnet50", False), ("mobilenet_v2", False), ("resnet18", False), ("resnet50", True)]:
        model, inputs = network(name, batch)
        model = nk.freeze(nk.recalibrate(model, [inputs])) if frozen else model
        ours = converted(model)
        run, shown = step(ours, inputs, True), str(nk.explain(ours))
        rivals = {f"no {one}": without(run, one) for one in everything if one in shown}
        rivals = {"normkit": run, **rivals, "none": without(run, *everything), "eager": step(model, inputs, True)}
        show(f"{'frozen ' * frozen}{name}, batch {batch}", race(rivals, DEVICE, range(9)))
        print("    saved for backward:", {label: f"{saved_bytes(run) / 1e6:.0f} MB" for label, run in rivals.items()})


def _models() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    import diffusers

    layouts, cases = {"first": torch.contiguous_format, "last": torch.channels_last}, {}
    for name, layout in [("mobilenet_v2", "first"), ("mobilenet_v2", "last"), ("efficientnet_b0", "first"),
                         ("densenet121", "first"), ("resnet50", "first"), ("resnet50", "last")]:  # fmt: skip
        model, (x,) = network(name, 16)
        chosen = layouts[layout]
        cases[f"{name}, channels {layout}"] = model.to(memory_format=chosen), x.contiguous(memory_format=chosen)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
    cases["Stable Diffusion's VAE"] = vae, torch.randn(1, 3, 128, 128)
    unet = monai_networks().DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3)
    cases["DynUNet"] = unet, torch.randn(1, 1, 48, 48, 48)
    return cases


def training() -> None:
    """A step converted, with `low_memory`, and for some under torch.compile."""
    for name, (model, x) in _models().items():
        models = {"eager": model.to(DEVICE), "converted": converted(model), "low memory": converted(model, True)}
        if name in COMPILED:
            torch.compiler.reset()
            models |= {"compiled": torch.compile(model, fullgraph=True)}
            models |= {"converted and compiled": torch.compile(converted(model), fullgraph=True)}
        if name == COMPILED[0]:
            models |= {"low memory and compiled": torch.compile(converted(model, True), fullgraph=True)}
        rivals = {label: step(rival, (x.to(DEVICE),), True) for label, rival in models.items()}
        times = race(rivals, DEVICE, range(7))
        sizes = {label: saved_bytes(run, without=model.parameters()) for label, run in rivals.items()}
        print(f"{name}: eager {times['eager'] * 1e3:.0f} ms, {sizes['eager'] / 1e6:.0f} MB of activations saved")
        for label in list(rivals)[1:]:
            print(
                f"    {label:24} speed {times['eager'] / times[label]:.2f}  memory {sizes[label] / sizes['eager']:.2f}",
                flush=True,
            )


def folding() -> None:
    """Inference, beside PyTorch's fx fuser and the original; and the time that `convert` takes."""
    for name in ("resnet50", "mobilenet_v2"):
        model, inputs = network(name, 4)
        twin, start = copy.deepcopy(nk.recalibrate(model, [inputs]).eval()), time.perf_counter()
        nk.convert(twin)
        print(f"convert: {time.perf_counter() - start:.3f} s")
        models = {"fold": nk.fold(model, inputs), "fx fuser": fuse(model), "original": model}
        show(name, race({label: step(rival, inputs, False) for label, rival in models.items()}, DEVICE, range(31)))
        with torch.no_grad():
            print(f"relative error: {(models['fold'](*inputs) - model(*inputs)).norm() / model(*inputs).norm():.0e}")


def zoo() -> None:
    """Every tested architecture on the CPU: its speed after `convert`, over its speed before."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from zoo import ZOO

    print(f"{'':26} train 1  train 32  eval 1  eval 32")
    for name, (build, batch) in ZOO.items():
        model, ratios = build(), []
        for mode, size in [(True, 1), (True, 32), (False, 1), (False, 32)]:
            inputs, models = batch(size), {"after": converted(model), "before": model}
            rivals = {label: step(rival, inputs, mode) for label, rival in models.items()}
            try:
                for _ in range(6):  # until every block has its replay
                    rivals["after"]()
                times = race(rivals, torch.device("cpu"), range(31 if size == 1 else 3 if mode else 9))
                ratios.append(f"{times['before'] / times['after']:8.2f}")
            except ValueError:  # a BatchNorm of this model would see one value a channel
                ratios.append(f"{'-':>8}")
        print(f"{name:26}{' '.join(ratios)}", flush=True)


if __name__ == "__main__":
    run_sections(__doc__, training, joint, folding, zoo)
