"""Other libraries' norms, sums and modulation: as layers, in whole models, and in what is saved for backward."""

import copy
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
from networks import converted, step
from report import DEVICE, monai_networks, run_sections, show
from torch import Tensor, nn

import normkit.torch as nk
from normkit._cli.bench import saved_bytes
from normkit._cli.timing import race


class LlamaStyleRMSNorm(nn.Module):
    """The arithmetic of Llama's, so that the layers can be timed without transformers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)).to(
            x.dtype
        )


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LlamaStyleRMSNorm(width)

    def forward(self, x: Tensor, other: Tensor, scale: Tensor) -> Tensor:
        return self.norm(x)


class AddNorm(Norm):
    """As a post-norm block, or the last of a pre-norm model, spells it."""

    def forward(self, x: Tensor, other: Tensor, scale: Tensor) -> Tensor:
        return self.norm(x + other)


class Modulated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)

    def forward(self, x: Tensor, other: Tensor, both: Tensor) -> Tensor:
        shift, scale = both.chunk(2, dim=1)
        return self.norm(x) * (1 + scale[:, None]) + shift[:, None]


def _pass(forward: Callable[..., Any], leaves: list[Tensor], inputs: list[Tensor], dy: Tensor) -> None:
    outputs = forward(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.grad(outputs, [*leaves, *inputs], [dy] * len(outputs), allow_unused=True)


def _liger() -> dict[str, Callable[..., Any]]:
    """Each takes (norm, x, other)."""
    if DEVICE.type != "cuda" or not importlib.util.find_spec("liger_kernel"):
        return {}
    from liger_kernel.transformers import functional

    def with_sum(norm: Any, x: Tensor, other: Tensor) -> Any:
        return functional.liger_fused_add_rms_norm(x, other, norm.weight, norm.variance_epsilon, in_place=False)

    return {
        "RMSNorm": lambda norm, x, other: functional.liger_rms_norm(
            x, norm.weight, norm.variance_epsilon, in_place=False
        ),
        "add_norm": with_sum,
    }


# How many tensors of the input's size each must read or write, over both passes.
TRAFFIC = {"RMSNorm": 5, "add + RMSNorm": 7, "add_norm": 8, "LayerNorm + modulation": 5}


def rivals(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, compiled: bool = True
) -> dict[str, Callable[[], object]]:
    x, other, dy = (torch.randn(shape, dtype=dtype, device=DEVICE) for _ in range(3))
    both = torch.randn(shape[0], 2 * shape[2], dtype=dtype, device=DEVICE)
    inputs = [tensor.requires_grad_() for tensor in (x, other, both)]
    kind = {"add + RMSNorm": AddNorm, "LayerNorm + modulation": Modulated}.get(name, Norm)
    model = kind(shape[2]).to(DEVICE, dtype)
    ours = converted(model)
    forwards: dict[str, Callable[..., Any]] = {"normkit": ours, "eager": model}
    if name == "add_norm":
        ours = nk.RMSNorm(shape[2], 1e-6).to(DEVICE, dtype)
        forwards["normkit"] = lambda x, other, both: ours.add_norm(x, other)
        forwards["eager"] = lambda x, other, both: (model.norm(total := x + other), total)
    if compiled:
        torch.compiler.reset()
        forwards["compile"] = torch.compile(forwards["eager"], dynamic=False)
    if liger := _liger().get(name):
        forwards["Liger"] = lambda x, other, both: liger(model.norm, x, other)
    leaves = {key: list((ours if key == "normkit" else model).parameters()) for key in forwards}
    steps = {key: functools.partial(_pass, run, leaves[key], inputs, dy) for key, run in forwards.items()}
    # An addition moves three tensors, and a copy two.
    out, copies, additions = torch.empty_like(dy), *{5: (1, 1), 7: (2, 1), 8: (1, 2)}[TRAFFIC[name]]
    data = x.detach()

    def floor() -> None:
        for _ in range(copies):
            out.copy_(data)
        for _ in range(additions):
            torch.add(data, dy, out=out)

    return {**steps, "floor": floor}


def layers() -> None:
    """Forward plus backward, beside the model's own code and torch.compile of it."""
    for shape in [(8, 8192, 128), (8, 1024, 1024), (4, 256, 8192), (3, 77, 1536)]:
        for dtype, name in itertools.product((torch.float32, torch.bfloat16), TRAFFIC):
            show(f"{name} {'×'.join(map(str, shape))} {dtype}", race(rivals(name, shape, dtype), DEVICE, range(11)))


def _language_model(kind: str, **options: int) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "vocab_size": 1000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes | heads | options))
    return model, {"input_ids": torch.randint(1000, (2, 512)), "use_cache": False}


def _models() -> dict[str, tuple[nn.Module, Any, torch.dtype]]:
    import diffusers
    import transformers

    dit = diffusers.DiTTransformer2DModel(num_layers=4)
    unet = monai_networks().UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    latents = {
        "hidden_states": torch.randn(4, 4, 32, 32),
        "timestep": torch.ones(4),
        "class_labels": torch.ones(4).long(),
    }
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=4, vocab_size=1000))
    return {
        "Qwen3": (*_language_model("qwen3"), torch.bfloat16),
        "Gemma 3": (*_language_model("gemma3_text"), torch.bfloat16),
        "BERT": (bert, {"input_ids": torch.randint(1000, (8, 128))}, torch.float32),
        "DiT-XL": (dit, latents, torch.float32),
        "MONAI UNet": (unet, (torch.randn(2, 1, 64, 64, 64),), torch.float32),
    }


def _activation_bytes(model: nn.Module, run: Callable[[], None]) -> int:
    return saved_bytes(run, without=model.parameters())


def models() -> None:
    """A training step of four blocks, or of the whole UNet."""
    for name, (model, inputs, dtype) in _models().items():
        pair = {"normkit": converted(model.to(DEVICE, dtype)), "eager": model}
        rivals = {label: step(rival, inputs, True) for label, rival in pair.items()}
        if name in ("Gemma 3", "MONAI UNet"):
            rivals["compile"] = step(torch.compile(model), inputs, True)
        show(name, race(rivals, DEVICE, range(5)))
        sizes = {label: _activation_bytes(model, run) for label, run in rivals.items()}
        print(
            "    activations saved for backward:",
            *(f"{label} {size / sizes['eager']:.2f}" for label, size in sizes.items()),
        )


def generation() -> None:
    """32 tokens, one at a time, from models so narrow that host time is most of it."""
    import transformers

    for kind in ("llama", "qwen3", "gemma3_text", "gpt2"):
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(kind, **sizes, num_key_value_heads=4, head_dim=64, vocab_size=1000)
        model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
        options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
        prompt, pair = (
            torch.randint(1, 1000, (1, 8), device=DEVICE),
            {"normkit": converted(model), "eager": copy.copy(model)},
        )
        show(
            kind,
            race({key: functools.partial(m.generate, prompt, **options) for key, m in pair.items()}, DEVICE, range(15)),
        )


if __name__ == "__main__":
    run_sections(__doc__, layers, models, generation)
