"""Every change that normkit makes to PyTorch. Each concerns normkit's own layers alone."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn


@functools.cache
def let_cpu_data_parallel_accept_ours() -> None:
    """DistributedDataParallel refuses any `nn.SyncBatchNorm` on the CPU, where PyTorch's own cannot run."""
    parallel: Any = nn.parallel.DistributedDataParallel
    check = getattr(parallel, "_passing_sync_batchnorm_handle", None)

    def check_the_others(self: nn.Module, module: nn.Module) -> None:
        others = [layer for layer in module.modules() if not getattr(layer, "_synchronized", False)]
        check(self, SimpleNamespace(modules=lambda: others))  # type: ignore[misc]

    if check is not None:
        parallel._passing_sync_batchnorm_handle = check_the_others


def refuse_quantization_fusers(replacements: dict[type, type], refuse: Callable[..., NoReturn]) -> None:
    """`fuse_modules` looks its patterns up by exact class, and would only say that it found none."""
    mappings = sys.modules.get("torch.ao.quantization.fuser_method_mappings")
    table = getattr(mappings, "_DEFAULT_OP_LIST_TO_FUSER_METHOD", {})
    for pattern in list(table):
        table.setdefault(tuple(replacements.get(kind, kind) for kind in pattern), refuse)


def allow_in_weights_only_files(name: Callable[..., object]) -> None:
    """For what a pickled model names of normkit's. None of it calls anything that the file names."""
    torch.serialization.add_safe_globals([name])
