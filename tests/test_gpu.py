"""What is particular to the Triton back end. The other files run on it too, through the `device` fixture."""

import copy
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracle import Problem, assert_near, check, random_problem, run_torch

import normkit.torch as nk
from normkit.torch._compat import private
from normkit.torch._run import cache, plain

pytest.importorskip("triton")
from normkit._backends.triton import runtime, tuning

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAST = (0, 2, 3, 1)


@pytest.fixture
def triton_device(use_backend):
    return use_backend("triton")


@pytest.fixture
def launches(monkeypatch, triton_device):
    """The kernels that calls launch, which here do not run."""
    seen = []
    monkeypatch.setattr(runtime.Kernel, "launch", lambda kernel, *arguments: seen.append(kernel))
    return seen


def compiled_kernels(capability, part):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability), part]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for the card at hand")
@pytest.mark.parametrize("capability", [80, 90])
def test_joint_steps_compile_for_tensor_cores_and_fit_the_card(capability):
    reports = compiled_kernels(capability, "joint")
    assert len({report["step"] for report in reports}) == 12
    for report in reports:
        if report["step"] in ("find_moments", "write_outputs", "find_gradient_sums", "write_input_gradient"):
            assert report["tensor_cores"] and report["wide_loads"], report
        assert report["stack"] <= 256 and report["shared"] <= 99 * 1024, report


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for the card at hand")
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_wide_loads_and_fit_the_card(capability):
    reports = compiled_kernels(capability, "layers")
    assert len({report["step"] for report in reports}) == 7
    for report in reports:
        assert report["wide_loads"] or report["vector"] == 1 or report["step"] in ("rows_finish", "correct_shared"), (
            report
        )
        assert report["stack"] <= 128 and report["shared"] <= 48 * 1024, report


@pytest.mark.parametrize("kind", ["batch", "instance", "group", "layer", "rms"])
@pytest.mark.parametrize("variant", [{}, {"activation": "relu", "residual": True, "dtype": torch.float64}])
def test_split_reductions_long_rows_and_wide_offsets(kind, variant, triton_device, monkeypatch, poisoned_memory):
    small = {
        "TILE_BYTES": 4096,
        "TILES_A_REDUCER": 1,
        "PROGRAMS_A_MULTIPROCESSOR": 12,
        "LONGEST_WHOLE_ROW": 256,
        "WIDE_FROM": 0,
    }
    for name, value in small.items():
        monkeypatch.setattr(tuning, name, value)
    masked = bool(variant) and kind not in ("layer", "rms")
    problems = [random_problem(seed, kind, 6000, masked=masked, **variant) for seed in range(200, 203)]
    problems += [
        Problem(kind, (2, 24, 20, 19), order=order, groups=2, masked=masked, **variant) for order in (None, LAST)
    ]
    for problem in problems:
        check(problem, functools.partial(run_torch, device=triton_device))
    assert not any(
        tickets.any() for tickets in runtime.tickets_of(torch.empty(0, device=triton_device).device).by_stream.values()
    )


@pytest.mark.parametrize("kind", ["batch", "instance", "group", "layer"])
@pytest.mark.parametrize("order", [None, LAST])
def test_new_sizes_take_two_launches_and_compile_nothing(kind, order, launches, triton_device):
    def step(batch, height, width):
        problem = Problem(kind, (batch, 64, height, 64 if kind == "layer" else width), order=order, groups=8)
        x = problem.laid_out(torch.empty(problem.shape, device=triton_device)).requires_grad_()
        start, y = len(launches), problem.layer().to(triton_device)(x, activation="relu")
        middle = len(launches)
        y.backward(y.detach())
        assert 1 <= middle - start <= 2 and 1 <= len(launches) - middle <= 2

    for sizes in [(1, 2, 2), (1, 3, 3), (8, 64, 64), (8, 63, 63)]:
        step(*sizes)
    compiled = set(launches)
    for size in range(5, 45):
        step(size % 7 + 1, size, size + size % 3)
    assert len(set(launches) - compiled) <= 4 and len(compiled) <= 16


def test_later_launches_go_straight_to_the_launcher(monkeypatch):
    calls = []
    compiled = SimpleNamespace(
        function="function", packed_metadata="metadata", run=lambda *arguments: calls.append(arguments)
    )
    entry = {(3,): lambda *arguments, **options: calls.append("entry") or compiled}
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime.Kernel, "direct", True)
    monkeypatch.setattr(private, "current_gpu", lambda: 0)
    monkeypatch.setattr(private, "current_gpu_stream", lambda index: "stream")
    kernel = runtime.Kernel(entry, ("step", "variant"), 4, torch.device("cuda", 0), [None])
    for addresses in (None, [16], [32], None):
        kernel.launch(3, ["tensor"], addresses, [7])
    direct = (3, 1, 1, "stream", "function", "metadata", None, None, None, 32, 7, "step", "variant")
    assert calls == ["entry", "entry", direct, "entry"]
    compiled.run = lambda: None
    kernel.launch(3, ["tensor"], [16], [7])
    assert calls[-1] == "entry" and not runtime.Kernel.direct


@pytest.mark.parametrize("kind", ["batch", "instance", "group", "layer", "rms"])
@pytest.mark.parametrize("training", [True, False])
def test_the_operators_that_serve_devices_without_triton(kind, training, use_backend, monkeypatch):
    device = use_backend("triton")
    use_backend("numba")
    monkeypatch.setattr(cache, "backend_for", lambda device: None)
    monkeypatch.setattr(plain, "_DEVICES_WITH_INEXACT_BATCH_NORM", ())
    problem = Problem(kind, (3, 4, 5, 6), order=LAST, groups=2, activation="relu", residual=True, training=training)
    check(problem, functools.partial(run_torch, device=device))


@needs_gpu
@pytest.mark.parametrize("shape", [(2**16 + 8, 2**15), (2**10 + 1, 8, 2**18), (70_000, 4, 16)])
@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
def test_past_32_bit_offsets_and_16_bit_grids(shape, kind):
    if torch.cuda.mem_get_info()[0] < 40e9 or (kind == "group" and len(shape) == 2):
        pytest.skip("needs more memory")
    small = Problem(kind, (8, *shape[1:]), groups=2)
    piece = torch.randn(1 if kind == "batch" and len(shape) == 3 else 8, *shape[1:], device="cuda").bfloat16()
    results = []
    for x in (piece.repeat(shape[0] // len(piece), *[1] * (len(shape) - 1)), piece):
        y = small.layer().cuda()(x.requires_grad_(), activation="relu", residual=x)
        (dx,) = torch.autograd.grad(y, x, x.detach().square())
        results.append((y[-1].clone(), dx[-1].clone()))
        del y, dx
    for actual, wanted in zip(*results, strict=True):
        assert_near(actual, wanted, 2e-2)


def training_step(layer, x):
    y = layer(x, activation="relu")
    return y.detach(), *torch.autograd.grad(y.square().sum(), (x, layer.weight))


def large_input(device="cuda"):
    return torch.randn(32, 64, 56, 56, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()


@needs_gpu
def test_streams_run_side_by_side_without_waiting_for_the_host():
    inputs, layers = ([large_input() for _ in range(4)], [nk.BatchNorm2d(64, momentum=None).cuda() for _ in range(4)])
    wanted, streams, actual = (list(map(training_step, layers, inputs)), [torch.cuda.Stream() for _ in inputs], [])
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stream, layer, x in list(zip(streams, layers, inputs, strict=True)) * 10:
            with torch.cuda.stream(stream):
                actual.append(training_step(layer, x))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, wanted * 10, rtol=0, atol=0)


@needs_gpu
def test_graph_capture():
    layer, x, graph, side = (nk.BatchNorm2d(64).cuda(), large_input(), torch.cuda.CUDAGraph(), torch.cuda.Stream())
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        training_step(layer, x)
    torch.cuda.synchronize()
    twin = copy.deepcopy(layer)
    with torch.cuda.graph(graph, stream=side):
        captured = training_step(layer, x)
    for _ in range(3):
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, training_step(twin, x.detach().requires_grad_()), rtol=0, atol=0)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


@needs_gpu
def test_misaligned_input():
    layer, memory = nk.BatchNorm1d(64).cuda(), torch.randn(64 * 512 + 1, device="cuda")
    for x in (memory[:-1].view(-1, 64), memory[1:].view(-1, 64)):
        assert_near(layer(x), layer(x.clone()), 1e-6)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = large_input()
    wanted = training_step(nk.BatchNorm2d(64).cuda(), x)
    for _ in range(2):
        actual = training_step(nk.BatchNorm2d(64).to("cuda:1"), x.detach().to("cuda:1").requires_grad_())
        torch.testing.assert_close(actual, wanted, check_device=False)
