"""Launching. The only file that depends on how a Triton version, or PyTorch's CUDA layer, works inside."""

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from normkit.torch._compat import private

INTERPRETED = bool(triton.knobs.runtime.interpret)
MOST_TICKETS = 4096
_STREAM_SLOTS = 64


def multiprocessors(device: torch.device) -> int:
    return 2 if INTERPRETED else int(torch.cuda.get_device_properties(device).multi_processor_count)


class Tickets:
    """Counters by which the last program of a unit knows itself. Kernels leave them at 0.

    Launches on one stream never overlap, so they share a set. A captured graph can be replayed on
    any stream, so it gets its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.free = list(torch.zeros(_STREAM_SLOTS, MOST_TICKETS, dtype=torch.int32, device=device))
        self.by_stream: dict[int, Tensor] = {}

    def current(self) -> Tensor:
        if INTERPRETED or not torch.cuda.is_current_stream_capturing():
            stream = _current_stream(self.device)
            if stream in self.by_stream:
                return self.by_stream[stream]
            if self.free:
                return self.by_stream.setdefault(stream, self.free.pop())
        return torch.zeros(MOST_TICKETS, dtype=torch.int32, device=self.device)


tickets_of = functools.cache(Tickets)


def _current_stream(device: torch.device) -> int:
    return 0 if INTERPRETED else private.current_gpu_stream(device.index)


def aligned_addresses(arrays: Sequence[Tensor | None]) -> list[int] | None:
    """None unless all are multiples of 16."""
    addresses = [0 if array is None else array.data_ptr() for array in arrays]
    return None if functools.reduce(operator.or_, addresses) % 16 else addresses


class Kernel:
    """One compiled step, for arrays of fixed types on one device.

    Triton's entry point inspects every argument at every launch, which costs more than a small
    kernel. It serves the first launch and misaligned arrays; the rest go straight to the launcher.
    """

    direct = True  # False once this Triton's launcher has refused our arguments

    def __init__(
        self,
        function: Any,
        constants: tuple[object, ...],
        warps: int,
        device: torch.device,
        dtypes: Sequence[torch.dtype],
    ) -> None:
        self.function, self.constants, self.device, self.dtypes = function, constants, device, dtypes
        # Left alone, the merging code takes so many registers that only one program fits a multiprocessor.
        self.options = {"num_warps": warps, "maxnreg": 128}
        self.compiled: Any = None

    def present(self, arrays: Sequence[Tensor | None]) -> list[Tensor]:
        return [
            torch.empty(0, dtype=dtype, device=self.device) if array is None else array
            for array, dtype in zip(arrays, self.dtypes, strict=True)
        ]

    def launch(
        self, programs: int, arrays: Sequence[Tensor | None], addresses: Sequence[int] | None, integers: Sequence[int]
    ) -> None:
        compiled = self.compiled
        if INTERPRETED:
            self.function[(programs,)](*self.present(arrays), *integers, *self.constants)
        elif private.current_gpu() != self.device.index:
            with torch.cuda.device(self.device):
                self.launch(programs, arrays, addresses, integers)
        elif compiled is not None and addresses is not None and Kernel.direct:
            header = (programs, 1, 1, _current_stream(self.device), compiled.function, compiled.packed_metadata)
            try:
                compiled.run(*header, None, None, None, *addresses, *integers, *self.constants)
            except TypeError:  # raised while reading the arguments, so nothing has run
                Kernel.direct = False
                self.launch(programs, arrays, addresses, integers)
        else:
            compiled = self.function[(programs,)](*self.present(arrays), *integers, *self.constants, **self.options)
            self.compiled = self.compiled if addresses is None else compiled


kernel_for = functools.cache(Kernel)


@triton.jit
def _probe(flag):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    triton.language.store(flag, 0)


@functools.cache
def usable(device: torch.device) -> bool:
    """Whether Triton can build and launch a kernel on this device."""
    if INTERPRETED:
        return True
    if device.type != "cuda":
        raise RuntimeError("NORMKIT_BACKEND=triton needs TRITON_INTERPRET=1 for tensors on the CPU")
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    tickets = tickets_of(device)
    try:
        with torch.cuda.device(device):
            _probe[(1,)](tickets.free[0])
    except Exception as error:
        warnings.warn(f"Triton cannot run on {device} ({error}); normkit will use PyTorch's operators", stacklevel=2)
        return False
    # Other streams must find the tickets zeroed.
    torch.cuda.current_stream(device).synchronize()
    return True
