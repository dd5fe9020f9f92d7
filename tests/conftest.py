import gc
import os
import re

# Test processes run side by side, and threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

# Compiling makes millions of objects, and each full collection walks all of PyTorch's.
gc.set_threshold(50_000, 20, 100)
GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

from normkit._backends import triton  # noqa: E402
from normkit._backends.cpu import threads, tuning  # noqa: E402
from normkit._core import cache, settings  # noqa: E402
from normkit.torch._compat import private  # noqa: E402
from normkit.torch._run import checkpointing  # noqa: E402
from normkit.torch._run.plan import Plan  # noqa: E402

# The cases that cost most in Triton's interpreter or in compiling. Their siblings stay in the quick suite.
COSTLY = {
    "test_properties": r"triton-(group|instance)|float16-silu",
    "test_faults": r"triton.*(layer|rms|lambda)",
    "test_modulation": r"silu-(batch|rms|group|instance)|modulated-rms|prelu-group"
    r"|triton-.*-(batch|instance)|on_a_gpu\[(?!modulated-layer)",
    "test_gpu": r"tensor_cores|variant[1-9]|rows\[group|variant0-group|folded_rows\[instance",
    "test_gpu_trials": r"joint_steps\[covariance|its_trial\[rms",
    "test_toolchain": r"dynamic_shapes\[(inductor|.*layout0)|onnx.*dtype1",
    "test_compiled": r"compile_once\[False|its_ends\[True|operators\[False-False|other_side|test_programs|overhead"
    r"|bits.*(reference|shape1)",
    "test_real_work": r"test_bench\[arguments[12]|from_its_type|results_differ",
    "test_fallbacks": r"private_names\[speed|kernels\[backward",
    "test_as_pytorch": r"strides\[(rms|group|batch)",
    "test_cpu_runtime": r"cache_left_by|used_threads\[spawn",
    "test_distributed": r"gloo\[layers",
    "test_joint": r"gpu_kernels\[136",
    "test_tools": r"replays_renorm_and_masks\[triton|whole_networks\[resnet50",
    "test_low_memory": r"(group|instance|foreign|frozen).*-triton",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in () if GPU else items:
        if (pattern := COSTLY.get(item.path.stem)) and re.search(pattern, item.name):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def use_backend(monkeypatch):
    """Switches the back end, and gives the device to put tensors on."""

    def use(name):
        device = "cuda" if name == "triton" and GPU else "cpu"
        monkeypatch.setattr(settings, "BACKEND", "auto" if name == "numba" or device == "cuda" else name)
        monkeypatch.setattr(cache, "plans", {})
        triton.backend.cache_clear()
        if name == "triton":
            round_as_a_gpu_does(monkeypatch)
        return torch.device(device)

    yield use
    triton.backend.cache_clear()


@pytest.fixture(params=["numba", "reference", "triton"])
def device(request, use_backend):
    """Runs a test on every back end."""
    return use_backend(request.param)


@pytest.fixture
def fusions(monkeypatch):
    """What each call of a kernel really had fused with it."""
    seen, forward = [], Plan.forward

    def spy(plan, call, *arguments, **keywords):
        job = plan.job
        steps = ["sum" * job.has_shortcut, "modulation" * job.has_sets, "add" * job.has_residual, job.activation]
        seen.append(" + ".join(filter(None, steps)))
        return forward(plan, call, *arguments, **keywords)

    monkeypatch.setattr(Plan, "forward", spy)
    return seen


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fills every buffer that a kernel is given with NaN or ones, so that unwritten output shows."""

    def poison(allocate):
        def allocate_poisoned(shape, strides, dtype):
            # Statistics are bytes, and eight of 255 are a NaN.
            return allocate(shape, strides, dtype).fill_(
                torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
            )

        return allocate_poisoned

    monkeypatch.setattr(cache, "plans", {})
    monkeypatch.setattr(private, "empty_on_cpu", poison(private.empty_on_cpu))
    monkeypatch.setattr(private, "empty_on_gpu", poison(private.empty_on_gpu))


@pytest.fixture
def tile_finely(use_backend, monkeypatch):
    """Tiny thresholds make small inputs take the CPU's paths for large ones, with workers that take turns."""
    small = {"THREADED_FROM": 1, "STREAMED_FROM": 0, "SMALL_TILE": 256, "CACHED_TILE": 1024, "LARGEST_TILE": 2048}
    small |= {"PIECE": 512, "CONTIGUOUS": 64, "LONG_ROW": 200, "ROW_PIECE": 48, "LONG_RUN": 1}
    for name, value in (small | {"WIDEST_ROW": 2000, "ROWS_TO_REDUCE": 8, "ROWS_TO_APPLY": 4}).items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(threads, "forked", True)

    def use(workers):
        monkeypatch.setattr(checkpointing, "_threads", lambda: workers)
        return device

    device = use_backend("numba")
    return use


@pytest.fixture
def tune(monkeypatch):
    """Changes the GPU's tuning constants."""

    def change(**constants):
        monkeypatch.setattr(triton.tuning, "CARDS", {})
        monkeypatch.setattr(triton.tuning, "DEFAULTS", triton.tuning.DEFAULTS._replace(**constants))
        triton.backend.cache_clear()

    return change


def round_as_a_gpu_does(monkeypatch):
    """Triton's interpreter truncates to bfloat16, where a GPU rounds to the nearest."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if (source.name, target.name) != ("fp32", "bf16"):
            return convert(values, source, target, mode)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", rounding)
