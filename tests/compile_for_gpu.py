"""Compiles the kernels that a list of calls would launch, for a card that need not be present.

`python tests/compile_for_gpu.py 90 large` prints a line of JSON for each kernel, with counts from its machine code.
`90 first_step` times all that ResNet-50's first step does on the host, with the cache in TRITON_CACHE_DIR.
`test_gpu.py` runs it in a process of its own, outside Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import joint
import pytest
import torch
import torchvision
import triton
from oracle import Problem
from torch import nn
from triton.backends.compiler import GPUTarget

import normkit.torch as nk
from normkit._backends.triton import runtime, trials, verdicts
from normkit._core import settings

LAST = (0, 2, 3, 1)
BF16 = torch.bfloat16
PROBLEMS = {
    "small": [
        Problem("batch", (2, 64, 7, 7), BF16, LAST, "relu", residual=True),
        Problem(
            "batch",
            (8, 24, 28, 28),
            torch.float16,
            None,
            "relu6",
            residual=True,
            masked=True,
            options={"renorm": (3, 5), "ghost_size": 4},
        ),
        Problem("batch", (8, 3, 7, 7), torch.float64, LAST, "leaky_relu", residual=True, training=False),
        Problem("instance", (8, 64, 7, 7), activation="hardswish"),
        Problem("group", (64, 512, 7, 7), BF16, activation="relu", groups=32),
        Problem("group", (2, 320, 64, 64), BF16, LAST, "silu", groups=32),
        Problem("layer", (640, 768), BF16, activation="gelu"),
        Problem("rms", (4, 20_000), activation="relu", residual=True),
        Problem("layer", (2, 300_000), BF16),
    ],
    "large": [
        Problem("batch", (128, 64, 56, 56), BF16, LAST, "relu"),
        Problem("batch", (32, 256, 56, 56), BF16, LAST, "relu", residual=True),
        Problem("batch", (32, 144, 56, 56), BF16, LAST, "silu"),
        Problem("batch", (32, 256, 56, 56), BF16, None, "relu"),
        Problem("batch", (256, 2048, 7, 7), BF16, None, "relu"),
        Problem("group", (16, 320, 64, 64), BF16, None, "silu", groups=32),
        *(Problem("layer", (8192, width), BF16) for width in (96, 768, 1024, 1152)),
        *(Problem("rms", (2048, width), BF16) for width in (128, 4096, 5120, 8192)),
    ],
}
FLOAT64 = re.compile(r"\bD(ADD|MUL|FMA|SETP)\b|\.F64\b|\.RCP64H|\.RSQ64H")


def pretend_to_have(capability):
    """Kernels are compiled for an H100's count of multiprocessors, and never loaded."""
    card = GPUTarget("cuda", capability, 32)
    driver = {
        "get_current_device": lambda: 0,
        "get_current_stream": lambda device: 0,
        "get_current_target": lambda: card,
    }
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    settings.BACKEND, verdicts.ENABLED = "triton", False
    runtime.serves, runtime.multiprocessors = lambda device: True, lambda device: 132


def machine_code(cubin):
    """The resources used, and each instruction by its address."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage, listing = (
            subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.DEVNULL
            )
            for flag in ("-res-usage", "-sass")
        )
    resources = {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}
    return resources, {int(place, 16): text for place, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]*);", listing)}


def streaming_loop(code):
    """The shortest loop that loads vectors. Without one, the whole kernel."""
    jumps = [
        (int(found[1], 16), place) for place, text in code.items() if (found := re.search(r"BRA.*0x([0-9a-f]+)", text))
    ]
    loops = [[text for place, text in code.items() if start <= place <= end] for start, end in jumps if start < end]
    streaming = [loop for loop in loops if any(re.search(r"LDG\S*\.(128|64)\b|LDGSTS", text) for text in loop)]
    return min(streaming, key=len, default=list(code.values()))


def lanes_follow_memory(ir, elements):
    """Whether neighbouring threads load and store each tile of this size along its last axis."""
    orders = dict(re.findall(r"^(#blocked\d*) = .*order = \[(\d)", ir, re.MULTILINE))
    tiles = re.findall(r"tt\.(?:load|store) .*tensor<(\d+)x(\d+)x!tt\.ptr<b?f16>, (#blocked\d*)>", ir)
    return all(orders[layout] == "1" for rows, columns, layout in tiles if int(rows) * int(columns) == elements)


def report(kernel, name):
    compiled, (step, variant) = kernel.compile(), (kernel.function.__name__, *kernel.constants)[-2:]
    (resources, code), ptx = machine_code(compiled.asm["cubin"]), compiled.asm["ptx"]
    found = {"call": name, "step": step, "backward": getattr(variant, "backward", None), **resources}
    found |= {"shared": compiled.metadata.shared, "float64": sum(bool(FLOAT64.search(text)) for text in code.values())}
    if getattr(variant, "positions", 1) * getattr(variant, "channels", 1) > 1 and hasattr(variant, "chunks"):
        loop = streaming_loop(code)
        elements = variant.positions * variant.channels * max(variant.chunks, 1) / (32 * kernel.options["num_warps"])
        found |= {
            "instructions an element": round(len(loop) / elements, 1),
            "barriers": sum("BAR" in text for text in loop),
        }
        found["coalesced"] = lanes_follow_memory(compiled.asm["ttgir"], variant.positions * variant.channels)
        found |= {"vector": variant.vector, "double": variant.double, "from_running": variant.from_running}
    found["wide_loads"] = bool(re.search(r"ld\.global\S*\.v[24]|cp\.async\S* \[.*(0x10|16|0x8)", ptx))
    print(json.dumps(found | {"tensor_cores": "mma" in ptx}), flush=True)


def layer_step(problem):
    x = problem.laid_out(torch.empty(problem.shape, dtype=problem.dtype)).requires_grad_()
    layer = problem.layer().to(torch.promote_types(problem.dtype, torch.float32)).train(problem.training)
    mask = torch.ones_like(x[:, 0], dtype=torch.bool) if problem.masked else None
    y = layer(x, activation=problem.activation, residual=torch.empty_like(x) if problem.residual else None, mask=mask)
    y.backward(y.detach())


def transformer_step(kind, width, tokens, added=False, scale=None):
    x = torch.empty(4, tokens, width, dtype=BF16, requires_grad=True)
    layer = kind(width, elementwise_affine=scale is None, dtype=BF16)
    fused = {} if scale is None else dict.fromkeys(("scale", "shift"), torch.empty_like(x[:, :scale]).requires_grad_())
    outputs = layer.add_norm(x, x, **fused) if added else [layer(x, **fused)]
    torch.autograd.backward(outputs, [x.detach()] * len(outputs))


def prelu_step(layer, shape, **fused):
    x, slope = torch.empty(shape, dtype=BF16, requires_grad=True), torch.empty(1, requires_grad=True)
    layer(x, activation="prelu", negative_slope=slope, **fused).backward(x.detach())


MORE = {
    "small": {
        "add + modulation": lambda: transformer_step(nk.LayerNorm, 1152, 64, added=True, scale=1),
        "prelu": lambda: prelu_step(nk.InstanceNorm3d(16), (2, 16, 32, 32, 32), scale=torch.empty(2, 16, 1, 1, 1)),
    },
    "large": {
        **{f"add + rms {n}": lambda n=n: transformer_step(nk.RMSNorm, n, 512, added=True) for n in (128, 4096, 8192)},
        **{f"modulation {n}": lambda n=n: transformer_step(nk.LayerNorm, n, 512, scale=1) for n in (128, 3072, 8192)},
        "modulation a token": lambda: transformer_step(nk.LayerNorm, 1536, 512, scale=512),
        "prelu on rows": lambda: prelu_step(nk.LayerNorm(768), (2048, 768)),
    },
}


def synchronized_step():
    """With 64-bit offsets, too."""
    patch = pytest.MonkeyPatch()
    patch.setattr(joint.triton_tuning, "DEFAULTS", joint.triton_tuning.DEFAULTS._replace(wide_from=0))
    nk._run.backends.triton.backend.cache_clear()
    patch.setattr(nk._modules.calls, "sync_group", lambda layer: "the only rank")
    for name in ("share_moments", "share_sums"):
        patch.setattr(nk._run.sync, name, lambda *arguments, **keywords: None)
    nk.SyncBatchNorm(16)(torch.empty(8, 16, 24, 24, dtype=BF16, requires_grad=True)).sum().backward()


def joint_step(model, shapes):
    joint.outcome(nk.convert(model), [joint.last(torch.ones(shape, dtype=BF16)) for shape in shapes], autocast=BF16)


def first_step(batch):
    """Plans, compiles and makes the trials' expected values. Nothing is launched, and convolutions only allocate."""

    def allocate(convolution, x, weight, bias):
        size = [extent // stride for extent, stride in zip(x.shape[2:], convolution.stride, strict=True)]
        return torch.empty(len(x), *size, convolution.out_channels, dtype=BF16).permute(0, 3, 1, 2).requires_grad_()

    def launch(kernel, *arguments):
        return real_launch(kernel, *arguments) if kernel.compiled is None else None

    real_launch, runtime.Kernel.launch = runtime.Kernel.launch, launch
    runtime.Kernel.load = lambda kernel, compiled: setattr(kernel, "compiled", compiled)
    nn.Conv2d._conv_forward = allocate  # with another forward, it would take no joint step
    trials._mismatch, verdicts.ENABLED = lambda *results, **tolerance: None, True
    resnet = nk.convert(torchvision.models.resnet50()).bfloat16()
    resnet.avgpool = resnet.fc = nn.Identity()
    x = torch.empty(batch, 224, 224, 3, dtype=BF16).permute(0, 3, 1, 2)
    start = time.perf_counter()
    resnet(x)
    seconds, kernels = time.perf_counter() - start, runtime.kernel_for.cache_info().currsize
    print(
        json.dumps(
            {"batch": batch, "kernels": kernels, "trials": len(verdicts._verdicts), "seconds": round(seconds, 1)}
        )
    )


def main(capability, part):
    pretend_to_have(capability)
    if part == "first_step":
        return first_step(256)
    if part == "joint":
        joint.allow_everywhere(pytest.MonkeyPatch())
        calls = {
            "bottleneck": lambda: joint_step(joint.Tail(256, 1024), [(2, 256, 5, 5), (2, 1024, 5, 5)]),
            "relu6": lambda: joint_step(joint.Tail(16, 96, nn.ReLU6), [(2, 16, 5, 5)]),
            "silu": lambda: joint_step(joint.Tail(40, 240, nn.SiLU), [(2, 40, 5, 5)]),
            "stem": lambda: joint_step(joint.stem(64), [(2, 64, 8, 8)]),
        }
    else:
        calls = {f"{p.kind} {p.shape} {p.activation or ''}": lambda p=p: layer_step(p) for p in PROBLEMS[part]}
        calls |= MORE[part] | ({"synchronized": synchronized_step} if part == "small" else {})
    for name, call in calls.items():
        for kernel in sorted(runtime.rehearse(call), key=lambda kernel: str(kernel.constants)):
            report(kernel, name)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
