"""What the processor that Numba compiles for can do."""

import platform

from llvmlite import binding
from numba import config


def _features() -> frozenset[str]:
    listed = config.CPU_FEATURES
    if listed is None:
        listed = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


FEATURES = _features()
X86 = platform.machine().lower() in ("x86_64", "amd64")
AVX = "avx" in FEATURES
AVX512 = {"avx512bw", "avx512vl"} <= FEATURES
CONVERTS_BFLOAT16 = AVX512 and "avx512bf16" in FEATURES
CONVERTS_FLOAT16 = not X86 or "f16c" in FEATURES

CACHE_LINE = 64  # bytes

# Two or more registers of float32, so that chains of additions overlap.
LANES = 32 if AVX512 else 16
