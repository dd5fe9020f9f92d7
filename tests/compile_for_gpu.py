"""Compiles the kernels that a list of calls would launch, for cards that need not be present.

Run by `test_gpu.py` in a process of its own, outside Triton's interpreter. Prints a line of JSON a kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import joint
import pytest
import torch
import triton
from oracle import Problem, run_torch
from torch import nn
from triton.backends.compiler import GPUTarget

import normkit.torch as nk
from normkit._backends.triton import runtime, tuning
from normkit._backends.triton.kernels import pointwise
from normkit._backends.triton.kernels.entry import normkit_kernel
from normkit._core import settings

LAST = (0, 2, 3, 1)
BF16 = torch.bfloat16
PROBLEMS = [
    Problem("batch", (5, 64, 17, 28), BF16, LAST, "relu"),
    Problem("batch", (8, 64, 28, 28), BF16, LAST, "relu"),
    Problem("batch", (8, 64, 28, 28), BF16, LAST, "relu", residual=True),
    Problem(
        "batch", (8, 24, 28, 28), torch.float16, None, "relu6", residual=True, masked=True, options={"renorm": (3, 5)}
    ),
    Problem("batch", (8, 3, 7, 7), torch.float64, LAST, "leaky_relu", residual=True, training=False),
    Problem("instance", (8, 64, 7, 7), activation="hardswish"),
    Problem("group", (2, 320, 32, 32), BF16, LAST, "silu", groups=32),
    Problem("layer", (640, 768), BF16, activation="gelu"),
    Problem("rms", (4, 20_000), activation="relu", residual=True),
]


def resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}


def main(capability, part):
    card = GPUTarget("cuda", capability, 32)
    calls = {
        "get_current_device": lambda: 0,
        "get_current_stream": lambda device: 0,
        "get_current_target": lambda: card,
    }
    triton.runtime.driver.set_active(SimpleNamespace(**calls))
    runtime._probe.warmup(torch.zeros(1, dtype=torch.int32), grid=(1,))
    seen = {}

    def launch(kernel, programs, tensors, addresses, integers):
        compiled = kernel.function.warmup(
            *kernel.present(tensors), *integers, *kernel.constants, grid=(programs,), **kernel.options
        )
        if kernel in seen:
            assert seen[kernel] is compiled, "a direct launch would run code compiled for other arguments"
            return
        seen[kernel] = compiled
        step, variant = (kernel.function.__name__, *kernel.constants)[-2:]
        wide_loads = bool(re.search(r"ld\.global\S*\.v4|cp\.async\S* \[.*(0x10|16)", compiled.asm["ptx"]))
        report = {"step": step, "vector": getattr(variant, "vector", 0), "wide_loads": wide_loads}
        report["tensor_cores"] = "mma" in compiled.asm["ptx"]
        print(json.dumps(report | resources(compiled.asm["cubin"]) | {"shared": compiled.metadata.shared}), flush=True)

    settings.BACKEND = "triton"
    runtime.INTERPRETED, runtime.Kernel.launch = True, launch
    {"layers": launch_layers, "joint": launch_joint_steps}[part](launch, seen)


def launch_joint_steps(launch, seen):
    joint.allow_everywhere(pytest.MonkeyPatch())
    variant = pointwise.Variant
    pointwise.Variant = lambda **fields: variant(**fields)._replace(interpreted=False)
    for model, shapes in [
        (joint.Tail(256, 1024), [(2, 256, 5, 5), (2, 1024, 5, 5)]),
        (joint.Tail(16, 96, nn.ReLU6), [(2, 16, 5, 5)]),
        (joint.Tail(40, 240, nn.SiLU), [(2, 40, 5, 5)]),
        (joint.stem(64), [(2, 64, 8, 8)]),
    ]:
        joint.outcome(nk.convert(model), [joint.last(torch.ones(shape, dtype=BF16)) for shape in shapes], autocast=BF16)


def launch_layers(launch, seen):
    for problem in PROBLEMS:
        run_torch(problem, problem.data(), "cpu")
    tuning.WIDE_FROM = 0
    problem = Problem("batch", (8, 16, 24, 24), BF16, masked=True)
    run_torch(problem, problem.data(), "cpu")
    kernel = next(reversed(seen))
    variant = kernel.constants[1]._replace(backward=False, has_running=True)
    shared = runtime.Kernel(normkit_kernel, ("correct_shared", variant), 8, kernel.device, kernel.dtypes)
    launch(shared, 1, [None] * len(kernel.dtypes), None, [1] * 16)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
