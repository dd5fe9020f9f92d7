"""What a kernel needs of a tensor, and the ways to make sure of it."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normkit._core.layout import dense_strides, same_memory_order

_storage, _size, _offset = Tensor.untyped_storage, torch.UntypedStorage.nbytes, Tensor.storage_offset
_nbytes = operator.attrgetter("nbytes")


@functools.lru_cache(maxsize=1024)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum([(size - 1) * step for size, step in zip(shape, strides, strict=True)]) if all(shape) else 0


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def fits(self, tensor: Tensor) -> bool:
        shape, strides, dtype, device = self
        if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device or tensor.is_neg():
            return False
        return tensor.stride() == strides or same_memory_order(shape, tensor.stride(), strides)

    def restored(self, tensor: Tensor) -> Tensor:
        """A gradient or a saved tensor as the forward pass knew it: hooks may give it back in any form."""
        fits, offset = self.fits(tensor), _offset(tensor)
        if not (fits and _size(_storage(tensor)) >= (offset + _span(self.shape, self.strides)) * self.dtype.itemsize):
            check_memory([tensor], reaches([tensor]))
        # Bytes may stand for float64 values, which must be aligned.
        if fits and not (offset % 8 and self.dtype is torch.uint8):
            return tensor
        changed = isinstance(tensor, torch.nn.Parameter) and (tensor.dtype, tensor.device) != (self.dtype, self.device)
        if changed or tensor.shape != self.shape:
            raise RuntimeError(
                "the input, a parameter or a saved tensor changed shape, type or device since the forward pass: "
                f"it was {tuple(self.shape)} {self.dtype} on {self.device}, and is {tuple(tensor.shape)} "
                f"{tensor.dtype} on {tensor.device}. Run the forward pass again"
            )
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).copy_(tensor)


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def contiguous(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Spec:
    return Spec(shape, (1,) if len(shape) == 1 else dense_strides(shape, range(len(shape))), dtype, device)


def reaches(tensors: Sequence[Tensor]) -> list[int]:
    """For each, the bytes from its first element to the end of its last."""
    if all(map(Tensor.is_contiguous, tensors)):
        return list(map(_nbytes, tensors))
    return [_span(t.shape, t.stride()) * t.itemsize for t in tensors]


def check_memory(tensors: Sequence[Tensor], needed: list[int]) -> None:
    """A storage can shrink under its tensors, as it does when parameters are sharded."""
    sizes = [*map(_size, map(_storage, tensors))]
    if sizes != needed or any(map(_offset, tensors)):
        for tensor, size, reach in zip(tensors, sizes, needed, strict=True):
            if reach and size < reach + tensor.storage_offset() * tensor.itemsize:
                raise RuntimeError(
                    "a tensor's storage has been freed; gather sharded parameters before using the layer"
                )
