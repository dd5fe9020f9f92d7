"""Seeded random problems against float64, on every back end and through both interfaces."""

import functools

import pytest
import torch
from oracle import FIXED_ACTIVATIONS, Problem, check, random_problem, run_numpy, run_torch

from normkit._core import settings

KINDS = ["batch", "instance", "group", "layer", "rms"]
# Each of these compiles its own kernels.
VARIANTS = [
    {},
    {"dtype": torch.float64, "activation": "gelu", "residual": True},
    {"dtype": torch.bfloat16, "activation": "relu", "residual": True},
    {"dtype": torch.float16, "activation": "silu"},
    {"activation": "leaky_relu", "residual": True, "masked": True},
    {"dtype": torch.float64, "masked": True},
]
CASES = [
    pytest.param(
        kind,
        variant,
        id="-".join([kind, *(f"{value}" if value is not True else key for key, value in variant.items())]),
    )
    for kind in KINDS
    for variant in VARIANTS
    if not (variant.get("masked") and kind in ("layer", "rms"))
]


@pytest.mark.parametrize(("kind", "variant"), CASES)
def test_torch_layers(kind, variant, device, poisoned_memory):
    # Triton's interpreter is slow, and so is compiling a kernel for each new tile on a GPU.
    on_triton = device.type == "cuda" or settings.BACKEND == "triton"
    for seed in range(6 if on_triton else 25):
        problem = random_problem(seed, kind, most=3000 if settings.BACKEND == "triton" else 20_000, **variant)
        check(problem, functools.partial(run_torch, device=device))


@pytest.mark.parametrize(("kind", "variant"), CASES)
def test_every_way_of_tiling_on_the_cpu(kind, variant, tile_finely, poisoned_memory):
    for seed in range(100, 125):
        device = tile_finely(workers=1 + seed % 5)
        check(random_problem(seed, kind, most=60_000, **variant), functools.partial(run_torch, device=device))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("training", [True, False])
def test_streamed_runs_that_start_anywhere(variant, training, tile_finely, poisoned_memory):
    for workers, span in enumerate((17, 81, 601), 1):
        problem = Problem("batch", (3, 11, span), training=training, mean=3, **variant)
        check(problem, functools.partial(run_torch, device=tile_finely(workers=workers)))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("training", [True, False])
def test_workers_that_share_wide_rows(variant, training, tile_finely, poisoned_memory):
    for shape in ((40, 1101), (31, 130, 9), (25, 2500)):
        problem = Problem("batch", shape, training=training, mean=3, **variant)
        check(problem, functools.partial(run_torch, device=tile_finely(workers=3)))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_on_small_maps(variant, training, tile_finely, poisoned_memory):
    for workers, shape in enumerate([(4, 21, 4, 4), (70, 5, 32), (13, 40, 7, 7), (300, 3, 7, 7), (33, 136, 17)], 1):
        problem = Problem("batch", shape, training=training, mean=3, **variant)
        check(problem, functools.partial(run_torch, device=tile_finely(workers=workers)))


@pytest.mark.parametrize("variant", VARIANTS[:3])
def test_wide_samples_in_channels_last(variant, use_backend, poisoned_memory):
    for kind, shape in [("group", (3, 1096, 6, 7)), ("group", (2, 4104, 3, 3)), ("instance", (5, 2056, 6, 6))]:
        problem = Problem(kind, shape, groups=8, order=(0, 2, 3, 1), mean=3, **variant)
        check(problem, functools.partial(run_torch, device=use_backend("numba")))


@pytest.mark.parametrize("variant", VARIANTS[:3])
def test_group_norm_on_many_small_maps(variant, use_backend, poisoned_memory):
    device = use_backend("numba")
    for shape, groups in [((150, 48, 3, 3), 3), ((17, 64, 4, 4), 16), ((70, 12, 7, 7), 2), ((33, 66, 2), 2)]:
        for affine in (True, False):
            problem = Problem("group", shape, groups=groups, affine=affine, mean=3, **variant)
            check(problem, functools.partial(run_torch, device=device))


@pytest.mark.parametrize("activation", FIXED_ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True])
def test_activations(activation, residual, device):
    problem = Problem("batch", (3, 5, 70), activation=activation, residual=residual, scale=4, training=False)
    check(problem, functools.partial(run_torch, device=device))
    problem.training = True
    check(problem, functools.partial(run_torch, device=device))


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize(
    ("kind", "variant"), [case for case in CASES if case.values[1].get("dtype") in (torch.float64, torch.float16)]
)
def test_numpy_layers(kind, variant, backend, use_backend):
    use_backend(backend)
    for seed in range(15):
        check(random_problem(seed, kind, most=50_000 if backend == "numba" else 3000, **variant), run_numpy)
