"""What is particular to the Triton back end. The other files run on it too, through the `device` fixture."""

import copy
import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import joint
import pytest
import torch
from models import pair
from oracle import Problem, assert_near, check, random_problem, run_torch
from torch import nn

import normkit.torch as nk
from normkit._core import backend
from normkit.torch._compat import private
from normkit.torch._run import cache, plain

pytest.importorskip("triton")
from normkit._backends.triton import admission, runtime, verdicts

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SLOW_ON_A_CPU = [] if torch.cuda.is_available() else [pytest.mark.slow]
LAST = (0, 2, 3, 1)


@pytest.fixture
def triton_device(use_backend):
    return use_backend("triton")


@pytest.fixture
def launches(monkeypatch, triton_device):
    """The kernels that calls launch, which here do not run."""
    seen = []
    monkeypatch.setattr(verdicts, "ENABLED", False)
    monkeypatch.setattr(runtime.Kernel, "launch", lambda kernel, *arguments: seen.append(kernel))
    return seen


@pytest.fixture
def tiles(monkeypatch):
    """Those that are chosen for forward passes."""
    chosen, plan = [], admission.kernels_for
    monkeypatch.setattr(
        admission, "kernels_for", lambda job, build, *rest: chosen.append(build.forward) or plan(job, build, *rest)
    )
    return chosen


def compiled_kernels(capability, part):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability), part]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for the card at hand")
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_joint_steps_compile_for_tensor_cores_and_fit_the_card(capability):
    reports = compiled_kernels(capability, "joint")
    assert len({report["step"] for report in reports}) == 14
    for report in reports:
        if report["step"] in ("find_moments", "write_outputs", "find_gradient_sums", "write_input_gradient"):
            assert report["tensor_cores"] and report["wide_loads"], report
        assert report["stack"] <= 256 and report["shared"] <= 99 * 1024, report


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for the card at hand")
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
@pytest.mark.parametrize("sizes", ["small", pytest.param("large", marks=pytest.mark.slow)])
def test_kernels_compile_with_wide_loads_and_fit_the_card(capability, sizes):
    reports = compiled_kernels(capability, sizes)
    assert len({report["step"] for report in reports}) == {"small": 8, "large": 6}[sizes]
    for report in reports:
        assert report["wide_loads"] or report.get("vector", 1) == 1, report
        assert report.get("coalesced", True), report
        assert report["stack"] <= 128 and report["shared"] <= 48 * 1024, report
        # float64 is for the one program that finishes a statistic, and for the running update.
        if "vector" in report and not report["double"] and (report["backward"] or report["step"] != "reduce"):
            assert report["float64"] == 0, report


@pytest.mark.parametrize("kind", ["batch", "instance", "group", "layer", "rms"])
@pytest.mark.parametrize("variant", [{}, {"activation": "relu", "residual": True, "dtype": torch.float64}])
def test_split_reductions_long_rows_and_wide_offsets(kind, variant, triton_device, tune, poisoned_memory):
    tune(tile_bytes=4096, tiles_a_reducer=1, programs_a_multiprocessor=12, fan=2, longest_whole_row=256, wide_from=0)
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


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(("rows", "length"), [(1, 13_000), (3, 1031), (5, 776), (13, 776)])
def test_a_few_long_rows_are_shared_among_programs(
    kind, rows, length, triton_device, tune, tiles, monkeypatch, poisoned_memory
):
    monkeypatch.setattr(runtime, "multiprocessors", lambda device: 12)
    tune(tiles_a_reducer=1, programs_a_multiprocessor=2, longest_whole_row=256)
    for variant in ({"mean": 1e4}, {"activation": "relu", "residual": True, "dtype": torch.bfloat16}):
        check(Problem(kind, (rows, length), **variant), functools.partial(run_torch, device=triton_device))
    assert {tile.one_pass for tile in tiles} == {rows > 12}


@pytest.mark.parametrize("kind", ["batch", "instance", "group", "layer"])
@pytest.mark.parametrize("order", [None, LAST])
def test_new_sizes_take_few_launches_and_compile_nothing(kind, order, launches, triton_device):
    def step(batch, height, width):
        problem = Problem(kind, (batch, 64, height, 64 if kind == "layer" else width), order=order, groups=8)
        x = problem.laid_out(torch.empty(problem.shape, device=triton_device)).requires_grad_()
        start, y = len(launches), problem.layer().to(triton_device)(x, activation="relu")
        middle = len(launches)
        y.backward(y.detach())
        # Results for several blocks take a launch of their own to join.
        most = 2 if kind in ("batch", "layer") else 3
        assert 1 <= middle - start <= most and 1 <= len(launches) - middle <= most

    for sizes in [(1, 2, 2), (1, 3, 3), (8, 3, 3), (8, 64, 64), (8, 63, 63)]:
        step(*sizes)
    compiled = set(launches)
    for size in range(5, 45):
        step(size % 7 + 1, size, size + size % 3)
    assert len(set(launches) - compiled) <= 4 and len(compiled) <= 16


@pytest.mark.parametrize(("kind", "channels"), [("batch", 24), ("batch", 3), ("instance", 96), ("group", 144)])
def test_folded_rows(kind, channels, triton_device, tune, tiles, poisoned_memory):
    tune(tile_bytes=2048, tiles_a_reducer=1, programs_a_multiprocessor=40, fan=2)
    shape, options = (3, channels, 8, 8 if channels > 3 else 64), {"ghost_size": 2} if channels == 24 else {}
    for training in (True, False):
        problem = Problem(
            kind, shape, order=LAST, activation="relu", residual=True, groups=4, training=training, options=options
        )
        check(problem, functools.partial(run_torch, device=triton_device))
    assert tiles[0].folded


@pytest.mark.parametrize("order", [None, LAST])
@pytest.mark.parametrize(
    ("kind", "channels", "groups", "dtype"),
    [("group", 132, 2, torch.float32), ("group", 36, 18, torch.float64), ("instance", 40, 1, torch.bfloat16)],
)
def test_short_units(kind, channels, groups, dtype, order, triton_device, tune, tiles, poisoned_memory):
    tune(programs_a_multiprocessor=0)
    problem = Problem(kind, (2, channels, 5, 7), dtype, order, "relu", residual=True, groups=groups)
    check(problem, functools.partial(run_torch, device=triton_device))
    assert tiles[0].warps == admission.tuning_for(triton_device).short_unit_warps


@pytest.mark.parametrize("width", [96, 200, 640, 768])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_rows_in_chunks(kind, width, triton_device, poisoned_memory):
    problem = Problem(kind, (70, width), activation="leaky_relu", residual=True, mean=1000 * (kind == "layer"))
    check(problem, functools.partial(run_torch, device=triton_device))


def test_a_first_tile_far_from_the_rest_costs_no_accuracy(triton_device, tune):
    tune(tile_bytes=256, programs_a_multiprocessor=0)
    x = torch.randn(2400, 8, device=triton_device)
    x[:8] += 1000
    layer = nk.BatchNorm1d(8, momentum=1, device=triton_device)
    layer(x)
    assert_near(layer.running_var, x.double().var(0), 2e-6)


def test_launches_go_straight_to_the_launcher_or_say_so(monkeypatch):
    calls = []
    entry = {(3,): lambda *arguments, **options: calls.append(options)}
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime.Kernel, "direct", True)
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(private, "current_gpu", lambda: 0)
    monkeypatch.setattr(private, "current_gpu_stream", lambda index: "stream")
    kernel = runtime.Kernel(entry, ("step", "variant"), [None], torch.device("cuda", 0), warps=4, most_registers=128)
    kernel.compiled = SimpleNamespace(
        function="function", packed_metadata="metadata", run=lambda *given: calls.append(given)
    )
    kernel.launch(3, ["tensor"], [32], [7])
    assert calls == [(3, 1, 1, "stream", "function", "metadata", None, None, None, 32, 7, "step", "variant")]
    kernel.compiled.run = lambda: None
    with pytest.warns(RuntimeWarning, match="refuses direct launches"):
        kernel.launch(3, ["tensor"], [16], [7])
    assert calls[1:] == [{"num_warps": 4, "maxnreg": 128, "enable_fp_fusion": True}] and not runtime.Kernel.direct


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


def normalized(norm, activation=nn.SiLU):
    return nn.Sequential(norm, activation())


AT_FULL_SIZE = {
    "bottleneck": (lambda: joint.Tail(64, 256), [(64, 64, 56, 56), (64, 256, 56, 56)]),
    "shortcut": (lambda: joint.Tail(128, 512, nn.Identity), [(128, 128, 28, 28)]),
    "deep bottleneck": (lambda: joint.Tail(256, 1024), [(256, 256, 14, 14), (256, 1024, 14, 14)]),
    "expansion": (lambda: joint.Tail(16, 96, nn.ReLU6), [(64, 16, 112, 112)]),
    "smooth expansion": (lambda: joint.Tail(24, 144, nn.SiLU), [(128, 24, 56, 56)]),
    "stem": (lambda: joint.stem(64), [(64, 64, 112, 112)]),
    "batch": (lambda: normalized(nn.BatchNorm2d(64)), [(256, 64, 56, 56)]),
    "folded batch": (lambda: normalized(nn.BatchNorm2d(24)), [(256, 24, 56, 56)]),
    "small maps": (lambda: normalized(nn.BatchNorm2d(2048)), [(256, 2048, 7, 7)]),
    "group": (lambda: normalized(nn.GroupNorm(32, 128)), [(2, 128, 256, 256)]),
    "layer": (lambda: normalized(nn.LayerNorm(768)), [(1, 64, 197, 768)]),
}


@needs_gpu
@pytest.mark.parametrize("name", AT_FULL_SIZE)
@pytest.mark.parametrize("case", ["usual", "large mean"])
def test_error_at_full_size_is_at_most_twice_pytorchs(name, case, monkeypatch, poisoned_memory):
    """With the card's own tiles, as many programs as it runs, and sums as long as they get."""
    cards, (build, shapes) = joint.triton_tuning.CARDS, AT_FULL_SIZE[name]
    joint.allow_everywhere(monkeypatch)
    monkeypatch.setattr(joint.triton_tuning, "CARDS", {card: entry | {"joint": {}} for card, entry in cards.items()})
    model, (x, *others) = build(), [torch.randn(shape, device="cuda") for shape in shapes]
    found = joint.errors(model, [joint.hard_case(case, model, x), *others], "cuda", torch.bfloat16)
    assert all(ours <= 2 * theirs for ours, theirs in found.values()), found


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, functools.partial(nn.GroupNorm, 2)])
@pytest.mark.parametrize("training", [True, False])
def test_beta_may_be_overwritten_between_the_passes(kind, training, triton_device, poisoned_memory):
    x, found = torch.randn(3, 6, 4, 4, device=triton_device, requires_grad=True), []
    for model in pair(normalized(kind(6), nn.ReLU)):
        y = model.to(triton_device, torch.float32).train(training)(x)
        model[0].bias.detach().add_(5)
        found.append(torch.autograd.grad(y, [x, *model.parameters()], x.detach().cos()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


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
def test_a_first_call_inside_graph_capture(monkeypatch, triton_device):
    monkeypatch.setattr(verdicts, "_verdicts", {})
    layer, x, graph = nk.BatchNorm2d(64).cuda(), large_input(), torch.cuda.CUDAGraph()
    twin = copy.deepcopy(layer)
    torch.nn.BatchNorm2d(64).cuda()(x).sum().backward()  # cuDNN cannot start inside a capture
    x = x.detach().requires_grad_()
    with torch.cuda.graph(graph):
        captured = training_step(layer, x)
    graph.replay()
    for actual, wanted in zip(captured, training_step(twin, x.detach().requires_grad_()), strict=True):
        assert (actual - wanted).norm() < 1e-3 * wanted.norm()
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float16, marks=SLOW_ON_A_CPU), pytest.param(torch.bfloat16, marks=SLOW_ON_A_CPU)]
)
def test_mixed_precision_training_reaches_the_accuracy_of_pytorch(dtype):
    """On the GPU where there is one."""
    from sklearn.datasets import load_digits

    device, digits, accuracy = "cuda" if torch.cuda.is_available() else "cpu", load_digits(), []
    x = joint.last(
        torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None].expand(-1, 3, -1, -1) / 8 - 1
    )
    labels = torch.tensor(digits.target, device=device)
    layers = nn.Conv2d(3, 32, 3, padding=1), joint.stem(), joint.Bottleneck(), nn.Flatten(), nn.Linear(512, 10)
    start = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    for model in (nk.convert(copy.deepcopy(start)), start):
        optimizer, scaler = torch.optim.Adam(model.parameters(), 3e-3), torch.amp.GradScaler(device, init_scale=2.0**24)
        for batch in torch.randint(len(x) // 2, (150, 64), generator=torch.Generator().manual_seed(0)) * 2:
            with torch.autocast(device, dtype):
                loss = nn.functional.cross_entropy(model(joint.last(x[batch])), labels[batch])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert dtype != torch.float16 or scaler.get_scale() < 2.0**24, "an overflow must reach the scaler"
        accuracy.append((model.eval()(x[1::2]).argmax(1) == labels[1::2]).float().mean())
    assert accuracy[0] > 0.96 and abs(accuracy[0] - accuracy[1]) < 0.015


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


def test_misaligned_input(triton_device):
    layer, memory = nk.BatchNorm1d(64).to(triton_device), torch.randn(64 * 32 + 1, device=triton_device)
    for x in (memory[:-1].view(-1, 64), memory[1:].view(-1, 64)):
        assert_near(layer(x), layer(x.clone()), 1e-6)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = large_input()
    wanted = training_step(nk.BatchNorm2d(64).cuda(), x)
    for _ in range(2):
        actual = training_step(nk.BatchNorm2d(64).to("cuda:1"), x.detach().to("cuda:1").requires_grad_())
        torch.testing.assert_close(actual, wanted, check_device=False)


@pytest.mark.slow
def test_every_stage_of_make_gpu_can_be_rehearsed(tmp_path):
    root = Path(__file__).parents[1]
    # So patient that the machine's speed decides nothing.
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"OUT={tmp_path}", "ARGS=--rehearse --patience 100"]
    assert "compiled 4 of 4 ahead" in subprocess.check_output(command, cwd=root, text=True)
    for stage in runpy.run_path(root / "benchmarks/gpu/__main__.py")["STAGES"]:
        results = json.loads((tmp_path / f"{stage}.json").read_text())[stage]
        assert results and not {name: found for name, found in results.items() if "error" in found}, stage
    assert set(json.loads((tmp_path / "cards.json").read_text())["interpreter"]) == {
        "measured on",
        "tuning",
        "products",
        "joint",
    }
    assert "resnet50, batch 256" in (tmp_path / "performance.md").read_text()
