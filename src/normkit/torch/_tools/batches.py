"""How the tools feed a batch to a model, and read what comes back."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any, Any], Any]
_PASS_FORWARD = "pass forward=lambda model, batch: ..."


def device_of(model: nn.Module) -> torch.device:
    """Offloaded weights are on the meta device, and their hooks move the input."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))


def feed(model: nn.Module, batch: Any) -> Any:
    """Call the model on a tensor, an (input, target) pair or a dict of keywords, moved to its device."""
    device = device_of(model)
    given = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(given, Tensor | Mapping):
        raise TypeError(
            f"a batch must be a tensor, an (input, target) pair or a dict of keywords, got {type(given).__name__}; "
            f"for anything else {_PASS_FORWARD}"
        )
    if isinstance(given, Tensor):
        arguments, keywords, reading = [given.to(device)], {}, f"one tensor of shape {tuple(given.shape)}"
    else:
        keywords = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in given.items()}
        arguments, reading = [], f"the keywords {list(given)}"
    try:
        return model(*arguments, **keywords)
    except Exception as error:
        reading += "" if given is batch else f", the first of the batch's {len(batch)} items"
        advice = f"The model was called with {reading}. To call it another way, {_PASS_FORWARD}"
        if isinstance(error, TypeError):
            raise TypeError(f"{error}. {advice}") from error
        error.add_note(advice)
        raise


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value) and not isinstance(value, Mapping):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def check_batches(batches: Any) -> None:
    if isinstance(batches, Tensor):
        raise TypeError("batches must be an iterable of batches, got one tensor; pass [x] or x.split(batch_size)")
    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of batches, got one dict; pass [batch]")


def check_initialized(model: nn.Module) -> None:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialized yet; run one batch through the model first")
    for name, tensor in model.named_buffers():
        if tensor.is_meta and name.endswith("running_mean"):
            raise ValueError(f"{name} is on the meta device; load the model, without offloading its buffers")


def unwrapped(model: nn.Module) -> nn.Module:
    """A parallel wrapper would broadcast or copy buffers, and wait for ranks that have no batch."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model
