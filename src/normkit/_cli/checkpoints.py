"""Weights from checkpoints, whatever else those hold."""

import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor, nn

from normkit._cli.inputs import explained

State = dict[str, Tensor]
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_COUNTER = "num_batches_tracked"


class _Skipped:
    """Stands in for a pickled object of any class, so that no code from the file runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> type:
    """The loader sets items only on its own kinds of dict."""
    is_dict = "dict" in name.rpartition(".")[2].lower()
    return type("Skipped", (_Skipped,), {"__new__": lambda *arguments: OrderedDict()} if is_dict else {})


def _read(path: Path) -> object:
    from safetensors.torch import load_file

    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
        return torch.load(path, "cpu", weights_only=True)


def _flattened(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Tensors under dotted names. An optimizer's are under numbers, and are left out."""
    if isinstance(value, Tensor) and path:
        yield ".".join(path), value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, (*path, key)) if isinstance(key, str) else ()


def _under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): values for key, values in state.items() if key.startswith(prefix)}


def load(path: Path, key: str | None) -> State:
    with explained(f"cannot read {path} as plain weights (save model.state_dict(), not objects)"):
        content = _read(path)
    for usual in _USUAL_KEYS if key is None else ():
        if isinstance(content, Mapping) and any(_flattened(content.get(usual))):
            content = content[usual]
    state = dict(_flattened(content))
    if not state:
        found = f"the keys {list(content)[:6]}" if isinstance(content, Mapping) else "an object"
        raise click.ClickException(f"{path} holds {found}, not a state_dict; save model.state_dict()")
    if key is not None and not _under(state, f"{key}."):
        starts = list(dict.fromkeys(name.partition(".")[0] for name in state))
        raise click.ClickException(f"{path} has no weights under {key!r}; it has them under {starts[:6]}")
    return state if key is None else _under(state, f"{key}.")


def _uncompiled(key: str) -> str:
    """`torch.compile` adds a level, around the model or any part of it."""
    return key.replace("_orig_mod.", "")


def _problems(state: State, expected: Mapping[str, Any]) -> list[str]:
    problems = [f"{key} is missing" for key in expected if key not in state and _COUNTER not in key]
    for key, values in state.items():
        if key not in expected:
            problems += [f"{key} is not in the model"] * ("." in key)  # else a number beside the weights
        elif not nn.parameter.is_lazy(expected[key]) and values.shape != expected[key].shape:
            problems.append(f"{key} has shape {tuple(values.shape)}, not {tuple(expected[key].shape)}")
    return problems


def load_into(model: nn.Module, state: State, path: Path) -> None:
    """The weights may sit under any prefix, as those of DDP, Lightning and AveragedModel do."""
    own = {key: values for key, values in model.state_dict().items() if isinstance(values, Tensor)}
    expected = {_uncompiled(key): values for key, values in own.items()}
    state, first = {_uncompiled(key): values for key, values in state.items()}, next(iter(expected), "")
    prefixes = [key.removesuffix(first) for key in state if f".{key}".endswith(f".{first}")] or [""]
    problems = {prefix: _problems(_under(state, prefix), expected) for prefix in prefixes}
    fitting = [prefix for prefix in prefixes if not problems[prefix]]
    if not fitting:
        fewest = min(problems.values(), key=len)
        raise click.ClickException(
            f"{path} does not fit the model: {fewest[0]} ({len(fewest)} such keys). Name the model as "
            "module:function, or leave it out to check the weights alone"
        )
    if len(fitting) > 1:
        names = " and ".join(prefix.rstrip(".") for prefix in fitting)
        raise click.ClickException(f"{path} holds weights that fit under {names}; choose with --key, by the full path")
    found = _under(state, fitting[0])
    model.load_state_dict({key: found[_uncompiled(key)] for key in own if _uncompiled(key) in found}, strict=False)


class Layers(nn.Module):
    """Stands in for an unknown model: a BatchNorm for each set of running statistics, and all other weights."""

    def __init__(self, state: State) -> None:
        super().__init__()
        owners: dict[str, State] = {}
        for key, values in state.items():
            owner, _, name = _uncompiled(key).rpartition(".")
            owners.setdefault(owner, {})[name] = values
        wrapped = all(f"{owner}.".startswith("module.") for owner in owners if owner)
        self.layers = {
            (f"{owner}.".removeprefix("module.")[:-1] if wrapped else owner): self._layer(tensors)
            for owner, tensors in owners.items()
        }

    @staticmethod
    def _layer(tensors: State) -> nn.Module:
        if "running_mean" in tensors:
            norm = nn.BatchNorm1d(tensors["running_mean"].numel(), eps=1e-12)  # a checkpoint does not tell eps
            norm.load_state_dict({k: v.flatten() for k, v in tensors.items() if k != _COUNTER}, strict=False)
            return norm
        layer = nn.Module()
        for name, values in tensors.items():
            # Other tensors may be buffers, such as masks, that are infinite by design.
            if values.is_floating_point() and any(word in name for word in ("weight", "bias", "gamma", "beta")):
                layer.register_parameter(name, nn.Parameter(values))
        return layer

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        """A flat list, as a checkpoint's names need not be possible as attributes."""
        return iter(self.layers.items())
