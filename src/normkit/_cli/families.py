"""Models of transformers and diffusers, built small from their configurations, with random inputs that fit."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.torch._compat import language

_WIDTH, _HEADS, _LAYERS, _VOCABULARY, _PROMPT = 512, 8, 4, 1024, 16
_PIXELS_A_LATENT = 8
# The most that a setting may be, by each name that configurations have for it.
_LIMITS = {
    _WIDTH: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim moe_intermediate_size "
    "joint_attention_dim pooled_projection_dim text_dim",
    3 * _WIDTH: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim",
    _HEADS: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts",
    _LAYERS: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers",
    2: "num_single_layers num_experts_per_tok",
    _VOCABULARY: "vocab_size",
}
_MOST = {name: most for most, names in _LIMITS.items() for name in names.split()}


type Inputs = Tensor | dict[str, Tensor]  # one argument, or keywords


class Example(NamedTuple):
    model: nn.Module
    inputs: Callable[[int, int], Inputs]  # for a batch and a size


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """Only those that change."""
    return {
        name: _MOST[name] for name, value in settings.items() if type(value) is int and value > _MOST.get(name, value)
    }


def _small_configuration(usual: Any) -> dict[str, Any]:
    settings = usual.to_dict()
    changes = _shrunk(settings) | {name: 1 for name in settings if name.endswith("_token_id") and settings[name]}
    changes |= {"head_dim": _WIDTH // _HEADS} if settings.get("head_dim") else {}
    changes |= {"use_cache": False} if "use_cache" in settings else {}
    for name in usual.sub_configs:
        if (part := getattr(usual, name, None)) is not None:
            changes[name] = _small_configuration(part) | {"model_type": part.model_type}
    return changes


def _from_transformers(name: str) -> Example | None:
    import transformers

    if name not in transformers.CONFIG_MAPPING:
        return None
    configuration = transformers.AutoConfig.for_model(name, **_small_configuration(transformers.CONFIG_MAPPING[name]()))
    model = transformers.AutoModel.from_config(configuration)

    def inputs(batch: int, size: int) -> dict[str, Any]:
        vision = getattr(configuration, "vision_config", configuration)
        side = getattr(vision, "image_size", size)
        sides = (side, side) if isinstance(side, int) else side
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        shapes = {
            "pixel_values": lambda: (*frames, getattr(vision, "num_channels", 3), *sides),
            "input_features": lambda: (configuration.num_mel_bins, 2 * configuration.max_source_positions),
            "input_values": lambda: (320 * size,),  # one frame for each 320 samples
        }
        tokens = torch.randint(2, min(_VOCABULARY, getattr(configuration, "vocab_size", _VOCABULARY)), (batch, size))
        names = [model.main_input_name] if isinstance(model.main_input_name, str) else model.main_input_name
        given = {key: torch.randn(batch, *shapes[key]()) if key in shapes else tokens for key in names}
        return given | ({"decoder_input_ids": tokens} if configuration.is_encoder_decoder else {})

    return Example(model, inputs)


def _short(name: str) -> str:
    return re.sub(r"(transformer[23]d)?model$", "", re.sub(r"[-_]", "", name.lower()))


def _diffusion_inputs(model: Any, batch: int, size: int) -> dict[str, Any]:
    settings, parameters = model.config, language.signature_of(model.forward).parameters
    channels, kind = settings.get("in_channels", 3), type(model).__name__
    side = size if channels == 3 else size // _PIXELS_A_LATENT
    frames = [5] if "3D" in kind or any(isinstance(layer, nn.Conv3d) for layer in model.modules()) else []
    latents = torch.randn(batch, channels, *frames, side, side)
    text = [
        settings.get(name) for name in ("caption_channels", "joint_attention_dim", "text_dim", "cross_attention_dim")
    ]
    given: dict[str, Tensor] = {"sample": latents, "hidden_states": latents, "timestep": torch.ones(batch)}
    if any(text):
        given["encoder_hidden_states"] = torch.randn(batch, _PROMPT, next(filter(None, text)))
    if "pooled_projection_dim" in settings:
        given["pooled_projections"] = torch.randn(batch, settings.pooled_projection_dim)
    if settings.get("num_embeds_ada_norm"):
        given["class_labels"] = torch.zeros(batch, dtype=torch.long)
    if "img_ids" in parameters:  # it takes patches, with their positions
        patches = (side // 2) ** 2
        given["hidden_states"] = torch.randn(batch, patches, channels)
        given["img_ids"], given["txt_ids"] = torch.zeros(patches, 3), torch.zeros(_PROMPT, 3)
    return {name: value for name, value in given.items() if name in parameters}


def _from_diffusers(name: str) -> Example | None:
    import diffusers

    found = [getattr(diffusers.models, known) for known in dir(diffusers.models) if _short(known) == _short(name)]
    if not (found and isinstance(found[0], type) and issubclass(found[0], nn.Module)):
        return None
    usual = {key: parameter.default for key, parameter in language.signature_of(found[0]).parameters.items()}
    changes = _shrunk(usual)
    if "caption_projection_dim" in usual:
        changes["caption_projection_dim"] = _HEADS * usual["attention_head_dim"]
    if isinstance(usual.get("block_out_channels"), tuple):
        changes["block_out_channels"] = [64 << min(level, 2) for level in range(len(usual["block_out_channels"]))]
    model = found[0](**changes)
    return Example(model, lambda batch, size: _diffusion_inputs(model, batch, size))


_LIBRARIES = {"transformers": _from_transformers, "diffusers": _from_diffusers}


def example(name: str) -> Example | None:
    """`name` is a model type, which may follow its library's name and a slash."""
    library, _, short = name.rpartition("/")
    if library:
        return _LIBRARIES[library](short) if library in _LIBRARIES else None
    found = (build(short) for library, build in _LIBRARIES.items() if importlib.util.find_spec(library))
    return next(filter(None, found), None)
