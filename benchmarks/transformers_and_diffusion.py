"""Other libraries' norms, sums and modulation: as layers, in whole models, and in what is saved for backward."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from networks import converted, step
from report import DEVICE, run_sections, show
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import normkit.torch as nk
from normkit._cli.bench import saved_bytes
from normkit._cli.timing import race


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LlamaRMSNorm(width)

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


def layers() -> None:
    """Forward plus backward, beside the model's own code and torch.compile of it."""
    for shape in [(8, 8192, 128), (8, 1024, 1024), (4, 256, 8192), (3, 77, 1536)]:
        for dtype in (torch.float32, torch.bfloat16):
            x, other, dy = (torch.randn(shape, dtype=dtype, device=DEVICE) for _ in range(3))
            both = torch.randn(shape[0], 2 * shape[2], dtype=dtype, device=DEVICE)
            inputs = [tensor.requires_grad_() for tensor in (x, other, both)]
            models = {kind.__name__: kind(shape[2]).to(DEVICE, dtype) for kind in (Norm, AddNorm, Modulated)}
            cases = {name: (converted(model), model, model) for name, model in models.items()}
            ours, theirs = nk.RMSNorm(shape[2], 1e-6).to(DEVICE, dtype), models["Norm"].norm
            ours.weight = theirs.weight
            cases["add_norm, both outputs"] = (
                lambda x, other, both, ours=ours: ours.add_norm(x, other),
                lambda x, other, both, theirs=theirs: (theirs(total := x + other), total),
                theirs,
            )
            for name, (fused, original, owner) in cases.items():
                torch.compiler.reset()
                forwards = {"normkit": fused, "eager": original, "compile": torch.compile(original, dynamic=False)}
                leaves = list(owner.parameters())
                rivals = {key: functools.partial(_pass, run, leaves, inputs, dy) for key, run in forwards.items()}
                show(f"{name} {'×'.join(map(str, shape))} {dtype}", race(rivals, DEVICE, range(11)))


def _language_model(kind: str, **options: int) -> tuple[nn.Module, dict[str, Any]]:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "vocab_size": 1000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes | heads | options))
    return model, {"input_ids": torch.randint(1000, (2, 512)), "use_cache": False}


def _models() -> dict[str, tuple[nn.Module, Any, torch.dtype]]:
    import diffusers
    import monai

    dit = diffusers.DiTTransformer2DModel(num_layers=4)
    unet = monai.networks.nets.UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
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
        show(name, race(rivals, DEVICE, range(5)))
        ours, theirs = (_activation_bytes(model, run) for run in rivals.values())
        print(f"    activations saved for backward: {ours / 1e6:.0f} MB of {theirs / 1e6:.0f}, {ours / theirs:.2f}")


def generation() -> None:
    """32 tokens, one at a time, from models so narrow that host time is most of it."""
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
