import os

# Test processes run side by side, and threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

from normkit import _settings  # noqa: E402
from normkit.torch import _plans  # noqa: E402
from normkit.torch._joint import shared  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def use_backend(monkeypatch):
    """Switches the back end, and gives the device to put tensors on."""

    def use(name):
        device = "cuda" if name == "triton" and GPU else "cpu"
        monkeypatch.setattr(_settings, "BACKEND", "auto" if name == "numba" or device == "cuda" else name)
        monkeypatch.setattr(_plans, "_plans", {})
        shared._launcher.cache_clear()
        return torch.device(device)

    yield use
    shared._launcher.cache_clear()


@pytest.fixture(params=["numba", "reference", "triton"])
def device(request, use_backend):
    """Runs a test on every back end."""
    return use_backend(request.param)


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fills every buffer that a kernel is given with NaN or ones, so that unwritten output shows."""
    from normkit import _private

    def poison(allocate):
        def allocate_poisoned(shape, strides, dtype):
            return allocate(shape, strides, dtype).fill_(
                torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
            )

        return allocate_poisoned

    monkeypatch.setattr(_private, "empty_on_cpu", poison(_private.empty_on_cpu))
    monkeypatch.setattr(_private, "empty_on_gpu", poison(_private.empty_on_gpu))


@pytest.fixture
def faithful_interpreter(monkeypatch):
    """Triton's interpreter truncates to bfloat16, where a GPU rounds to the nearest."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if (source.name, target.name) != ("fp32", "bf16"):
            return convert(values, source, target, mode)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", rounding)
