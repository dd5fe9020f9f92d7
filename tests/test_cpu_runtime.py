"""The CPU kernels in their surroundings: threads, forks, caches, memory bounds and other processors."""

import ctypes
import functools
import itertools
import mmap
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from processes import NUMPY, python

import normkit.torch as nk
from normkit._backends.cpu import machine
from normkit._backends.cpu.compiler import _KERNEL_OPTIONS, piece
from normkit._backends.cpu.kernels import entry
from normkit._backends.cpu.kernels.call import NORM, CallType, Variant
from normkit._backends.cpu.kernels.memory import PointerType, load, store
from normkit.numpy import BatchNorm1D, LayerNorm


def test_numpy_layers_never_import_torch():
    assert python(NUMPY + "LayerNorm(256)(x); import sys; print('torch' in sys.modules)") == "False"


def test_threads_share_a_layer():
    layer, inputs = nk.BatchNorm2d(16).eval(), torch.randn(8, 8, 16, 32, 32)

    def gradient(x):
        return torch.autograd.grad(layer(x.requires_grad_(), activation="relu").square().sum(), (x, layer.weight))

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(gradient, [x.clone() for x in inputs] * 4))
    torch.testing.assert_close(results, [gradient(x.clone()) for x in inputs] * 4)


def test_threads_that_share_the_team_get_the_same_bits():
    x = np.random.default_rng(0).normal(size=(512, 256))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: LayerNorm(256)(x).tobytes(), range(400)))) == 1


class Normalizing(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        x = torch.randn(512, 256, dtype=torch.float64)
        return float(LayerNorm(256)(x.numpy()).std() + nk.LayerNorm(256).double()(x).detach().std())


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_after_the_parent_used_threads(method):
    data = Normalizing()
    loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context=method, timeout=120)
    assert [data[0], *map(float, loader)] == pytest.approx([2, 2, 2], abs=1e-3)


def test_no_writable_folder_for_the_cache():
    refuse = "import numba.core.caching as c; c._CacheLocator.ensure_cache_path = lambda self: open('/', 'w'); "
    assert python(refuse + NUMPY + "print(round(RMSNorm(256)(x).std()))") == "1"


def test_only_what_is_used_is_compiled_and_a_damaged_cache_is_survived(tmp_path):
    code = NUMPY + "print(round(RMSNorm(256)(x[:2]).std()))"
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "1"
    (compiled,) = tmp_path.rglob("*.nbc")
    compiled.write_bytes(b"cut short")
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "1"


@pytest.mark.slow
def test_processes_fill_a_cold_cache_at_once(tmp_path):
    codes = [NUMPY + f"print(round(RMSNorm(256)(x.astype('{dtype}')).std()))" for dtype in ("f4", "f8", "f4", "f8")]
    run = functools.partial(python, NUMBA_CACHE_DIR=str(tmp_path))
    assert list(ThreadPoolExecutor(4).map(run, codes)) == ["1"] * 4
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert list(map(run, codes[:2])) == ["1"] * 2
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")} and len(files) == 10


def test_a_cache_left_by_another_version_is_not_used(tmp_path):
    """The versions differ only in a file that Numba's own key does not cover."""
    package = shutil.copytree(
        Path(nk.__file__).parents[1], tmp_path / "normkit", ignore=shutil.ignore_patterns("__*__")
    )
    code = NUMPY + "print(RMSNorm(256)(x[:2], activation='relu6', residual=x[:2] * 100).max())"
    assert python(code, PYTHONPATH=str(tmp_path)) == "6.0"
    source = package / "_backends" / "cpu" / "kernels" / "activations.py"
    source.write_text(source.read_text().replace("6.0", "17.0"))
    assert python(code, PYTHONPATH=str(tmp_path)) == "17.0"


@pytest.mark.skipif(not machine.AVX512, reason="runs code for smaller x86 processors")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", ""])
@pytest.mark.slow
def test_processors_without_avx512(features):
    code = """
import functools, torch, oracle
from normkit._backends.cpu import machine, tuning
tuning.STREAMED_FROM = 0
for dtype, kind in ((torch.bfloat16, "batch"), (torch.float16, "layer")):
    for seed in range(6):
        problem = oracle.random_problem(seed, kind, dtype=dtype, activation="relu", residual=True)
        oracle.check(problem, functools.partial(oracle.run_torch, device="cpu"))
print(machine.LANES)
"""
    assert python(code, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features) == "16"


@pytest.mark.skipif(not machine.AVX, reason="reads x86 assembly")
@pytest.mark.parametrize("order", ["runs", "columns", "rows"])
def test_kernels_are_vectorized_and_call_nothing(order):
    variant = Variant(order, "bfloat16", activation="silu")
    signature = numba.void(CallType(variant, NORM), numba.int32, numba.int32)
    assembly = numba.cfunc(signature, **_KERNEL_OPTIONS)(entry.forward)._library.get_asm_str()
    kernel = assembly[: assembly.index(".Lfunc_end0")]
    assert re.search(r"vdivps\s.*[yz]mm", kernel) and not re.search(r"\bcallq?\s", kernel)
    assert re.search(r"andq\s+\$-64, %rsp", kernel), "spilled vectors must not cross pages"


def test_pieces_keep_no_copies_of_those_they_call():
    @piece
    def inner(n):
        return n + 1

    @piece
    def middle(n):
        return inner(n) * 3

    @piece
    def outer(n):
        return middle(n) * 5

    assert numba.cfunc("int64(int64)", **_KERNEL_OPTIONS)(lambda n: outer(n)).ctypes(1) == 30
    for caller in (middle, outer):
        (compiled,) = caller.overloads.values()
        assert len(list(compiled.library.get_defined_functions())) == 1


def fenced(values, at_end):
    """A copy that touches a page that may not be read."""
    pages = -(-values.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
            == 0
        )
    start = (pages + 1) * mmap.PAGESIZE - values.nbytes if at_end else mmap.PAGESIZE
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_vector_of_any_length_moves_its_own_elements(dtype):
    pointer = PointerType(dtype)

    @numba.cfunc(numba.void(pointer, pointer, pointer, numba.int64))
    def move(source, target, whole, count):
        vector = load(source, 0, count)
        store(target, 0, count, vector)
        store(whole, 0, machine.LANES, vector)

    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(move.address)
    values = torch.arange(1, machine.LANES + 1, dtype=getattr(torch, dtype))
    for count, at_end in itertools.product(range(1, machine.LANES + 1), (False, True)):
        raw, whole = values[:count].view(torch.uint8).numpy(), values + 1
        source, target = fenced(raw, at_end), fenced(raw * 0, at_end)
        run(source.ctypes.data, target.ctypes.data, whole.data_ptr(), count)
        np.testing.assert_array_equal(target, raw)
        assert torch.equal(whole, values * (values <= count))
    run(None, None, whole.data_ptr(), 0)
    assert not whole.any()


@pytest.mark.parametrize("dtype", ["bfloat16"] + ["float16"] * machine.CONVERTS_FLOAT16)
def test_stores_round_to_the_nearest_even_and_keep_every_nan(dtype):
    @numba.cfunc(numba.void(PointerType("float32"), PointerType(dtype), numba.int64))
    def narrow(source, target, size):
        for index in range(0, size, machine.LANES):
            # Arithmetic, as in every kernel, makes a signalling NaN a quiet one.
            store(target, index, machine.LANES, load(source, index, machine.LANES) + 0.0)

    ends = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    bits = np.random.default_rng(0).permutation((np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | ends).ravel())
    values = torch.from_numpy(bits.view(np.float32))
    wanted = values.to(getattr(torch, dtype))
    stored = torch.zeros_like(wanted)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(narrow.address)
    run(values.data_ptr(), stored.data_ptr(), len(values))
    subnormal = values.abs() < torch.finfo(torch.float32).tiny  # AVX-512's own conversion makes these zero
    torch.testing.assert_close(stored[~subnormal], wanted[~subnormal], rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("shape", [(7, 3), (70, 33), (3, 5, 49), (40, 5, 3), (2, 1, 1025)])
@pytest.mark.parametrize("as_if_large", [False, True])
def test_nothing_is_read_out_of_bounds(shape, at_end, as_if_large, request):
    if as_if_large:
        request.getfixturevalue("tile_finely")(workers=2)
    x = np.random.default_rng(0).normal(size=shape)
    for layer in (BatchNorm1D(), LayerNorm(shape[-1])):
        wanted = layer(x), layer.backward(x**2)
        np.testing.assert_array_equal((layer(fenced(x, at_end)), layer.backward(fenced(x**2, at_end))), wanted)
    mask = torch.from_numpy(fenced(x[:, 0] > -1, at_end))
    assert nk.BatchNorm1d(shape[1]).double()(torch.from_numpy(x), mask=mask).isfinite().all()
