"""Compiling and launching. The only file that depends on how a Triton version works inside."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from normkit._core.backend import warn_once
from normkit.torch._compat import private

INTERPRETED = bool(triton.knobs.runtime.interpret)
VERSION = str(triton.__version__)
_SHARED_TICKETS = 4096
_STREAM_SLOTS = 64


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 2


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def cache_folder() -> Path:
    return Path(triton.knobs.cache.dir)


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _gpu_of(device: torch.device) -> int | None:
    """None in the interpreter. Asking a device for its type is slow."""
    return device.index if device.type == "cuda" else None


class Tickets:
    """Counters by which a program knows that it is the last to arrive. Kernels leave them at 0.

    Launches on one stream never overlap, so they share a set. A captured graph can be replayed on
    any stream, so it gets its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.gpu = device, _gpu_of(device)
        self.by_stream: dict[int, Tensor] = {}
        with torch.inference_mode(False):
            self.free = list(torch.zeros(_STREAM_SLOTS, _SHARED_TICKETS, dtype=torch.int32, device=device))
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # other streams must find them zeroed

    def current(self, count: int) -> Tensor:
        gpu = self.gpu
        if count <= _SHARED_TICKETS and (gpu is None or not torch.cuda.is_current_stream_capturing()):
            stream = 0 if gpu is None else private.current_gpu_stream(gpu)
            if stream in self.by_stream:
                return self.by_stream[stream]
            if self.free:
                return self.by_stream.setdefault(stream, self.free.pop())
        return torch.zeros(count, dtype=torch.int32, device=self.device)


tickets_of = functools.cache(Tickets)


def aligned(
    arrays: Sequence[Tensor | None], names: Sequence[str], exempt: Collection[str] = ()
) -> tuple[Sequence[Tensor | None], list[int]]:
    """The arrays and their addresses. Kernels are compiled for multiples of 16, so an array on another is copied."""
    addresses = [0 if array is None else array.data_ptr() for array in arrays]
    if math.gcd(*addresses) % 16:
        arrays = [
            array.clone() if array is not None and address % 16 and name not in exempt else array
            for array, address, name in zip(arrays, addresses, names, strict=True)
        ]
        addresses = [0 if array is None else array.data_ptr() for array in arrays]
    return arrays, addresses


class _Rehearsal(threading.local):
    kernels: "set[Kernel] | None" = None


_rehearsal = _Rehearsal()


class Kernel:
    """One compiled step, for arrays of fixed types on one device.

    Triton's entry point inspects every argument at every launch, which costs more than a small
    kernel. So launches go straight to the launcher behind it.
    """

    direct = True  # False once this Triton's launcher has refused our arguments

    def __init__(
        self, function: Any, constants: tuple[object, ...], dtypes: Sequence[torch.dtype], device: torch.device,
        warps: int, most_registers: int,
    ) -> None:  # fmt: skip
        self.function, self.constants, self.device, self.dtypes = function, constants, device, dtypes
        self.options = {"num_warps": warps, "maxnreg": min(most_registers, 2048 // warps), "enable_fp_fusion": True}
        self.gpu = _gpu_of(device)
        self.compiled: Any = None

    def compile(self) -> Any:
        integers = [0] * (len(self.function.arg_names) - len(self.dtypes) - len(self.constants))
        with _on(self.device):
            return self.function.warmup(*self.dtypes, *integers, *self.constants, grid=(1,), **self.options)

    def load(self, compiled: Any) -> None:
        with _on(self.device):
            compiled[(1, 1, 1)]  # puts it on the card, and raises if it does not fit
        self.compiled = compiled

    def launch(
        self, programs: int, arrays: Sequence[Tensor | None], addresses: Sequence[int], integers: Sequence[int]
    ) -> None:
        compiled, gpu = self.compiled, self.gpu
        if _rehearsal.kernels is not None:
            _rehearsal.kernels.add(self)
        elif gpu is not None and private.current_gpu() != gpu:
            with _on(self.device):
                self.launch(programs, arrays, addresses, integers)
        elif compiled is not None and Kernel.direct:
            try:
                compiled.run(
                    programs, 1, 1, 0 if gpu is None else private.current_gpu_stream(gpu), compiled.function,
                    compiled.packed_metadata, None, None, None, *addresses, *integers, *self.constants,
                )  # fmt: skip
            except (TypeError, AttributeError) as error:  # raised while reading the arguments, so nothing has run
                Kernel.direct = False
                warn_once(
                    "launcher", f"Triton {VERSION} refuses direct launches ({error}); small layers will be slower"
                )
                self.launch(programs, arrays, addresses, integers)
        else:
            present = [
                torch.empty(0, dtype=dtype, device=self.device) if array is None else array
                for array, dtype in zip(arrays, self.dtypes, strict=True)
            ]
            self.function[(programs,)](*present, *integers, *self.constants, **{} if INTERPRETED else self.options)


kernel_for = functools.cache(Kernel)


def rehearse(run: Callable[[], object]) -> set[Kernel]:
    """The kernels that `run` would launch."""
    kernels: set[Kernel] = set()
    _rehearsal.kernels = kernels
    try:
        run()
    finally:
        _rehearsal.kernels = None
    return kernels


def build(kernels: Collection[Kernel]) -> None:
    """Compiles and loads them side by side."""
    new = [kernel for kernel in kernels if kernel.compiled is None and not INTERPRETED]
    if new:
        with ThreadPoolExecutor(len(new)) as pool:
            list(pool.map(lambda kernel: kernel.load(kernel.compile()), new))


def serves(device: torch.device) -> bool:
    if INTERPRETED:
        return True
    if device.type != "cuda":
        raise RuntimeError("NORMKIT_BACKEND=triton needs TRITON_INTERPRET=1 for tensors on the CPU")
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
