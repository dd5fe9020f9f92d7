"""How the tools feed a batch to a model, and read what comes back."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any, Any], Any]


def device_of(model: nn.Module) -> torch.device:
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), torch.device("cpu"))


def feed(model: nn.Module, batch: Any) -> Any:
    """Call the model on a tensor, an (input, target) pair or a dict of keywords, moved to its device."""
    device = device_of(model)
    if isinstance(batch, tuple | list) and batch:
        batch = batch[0]
    if isinstance(batch, Mapping):
        return model(
            **{name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        )
    if not isinstance(batch, Tensor):
        raise TypeError(
            f"a batch must be a tensor, an (input, target) pair or a dict of keywords, got {type(batch).__name__}; "
            "for anything else pass forward=lambda model, batch: ..."
        )
    return model(batch.to(device))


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


def check_initialized(model: nn.Module) -> None:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialized yet; run one batch through the model first")


def unwrapped(model: nn.Module) -> nn.Module:
    """A parallel wrapper would broadcast or copy buffers, and wait for ranks that have no batch."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model
