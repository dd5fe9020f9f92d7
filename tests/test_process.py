"""Using normkit changes nothing else in the process."""

import os
import sys

import pytest
from processes import NUMPY, python

TORCH = (
    "import torch, normkit.torch as nk; torch.set_num_threads(2); nk.LayerNorm(256)(torch.from_numpy(x.astype('f4'))); "
)
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def test_the_start_method_numbas_pool_and_the_thread_counts_are_left_alone():
    code = f"""
import multiprocessing, threading, numba, torch
torch.set_num_threads(1)
{NUMPY}LayerNorm(256)(x)
assert torch.get_num_threads() == threading.active_count() == 1
{TORCH}
multiprocessing.set_start_method("spawn")
try:
    numba.threading_layer()
except ValueError:
    print("not started")
"""
    assert python(code) == "not started"


def test_numpy_layers_follow_numbas_thread_count():
    code = "import numba; from normkit._backends.cpu.compiler import numba_threads as count; first = count(); "
    assert python(code + "numba.set_num_threads(2); print(first, count())", NUMBA_NUM_THREADS="3") == "3 2"


def test_more_threads_than_cores_that_sleep_between_calls():
    code = (
        NUMPY + "import time; print(len({time.sleep(i % 3 / 2000) or LayerNorm(256)(x).tobytes() for i in range(600)}))"
    )
    assert python(code, NUMBA_NUM_THREADS=str(min(4 * os.cpu_count(), 32))) == "1"


FORK = """
import faulthandler, os, threading, time
def in_a_child(code):
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        exec(code)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
"""
USE_NUMPY = NUMPY + "assert round(LayerNorm(256)(x).std()) == 1; "
PARALLEL_NUMBA = "import numba, numpy; numba.njit(parallel=True)(lambda a: (a * 2).sum())(numpy.ones(9999)); "
PARALLEL_TORCH = "import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp().sum(); "


@needs_fork
@pytest.mark.parametrize(
    ("parent", "child"),
    [
        (PARALLEL_TORCH + PARALLEL_NUMBA, USE_NUMPY + TORCH),
        (USE_NUMPY + TORCH, USE_NUMPY + TORCH + "import numba; numba.set_num_threads(1); " + PARALLEL_NUMBA),
        ("import torch; " + USE_NUMPY, PARALLEL_TORCH),
    ],
    ids=["normkit first in the child", "the user's Numba in the child", "PyTorch's threads in the child"],
)
def test_forks(parent, child):
    assert python(f"{FORK}\n{parent}\nin_a_child({child!r})", "ignore") == "0"


@needs_fork
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = f"{FORK}\nimport normkit.numpy\nthreading.Thread(target=exec, args=({USE_NUMPY!r}, {{}})).start()\n"
    assert python(f"{code}time.sleep(1)\nin_a_child({USE_NUMPY!r})", "ignore", NUMBA_CACHE_DIR=str(tmp_path)) == "0"


def test_threads_that_run_a_layer_and_use_its_parameters_do_not_deadlock():
    code = """
import faulthandler, sys, torch, normkit.torch as nk
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-6)
layer = nk.BatchNorm1d(4).eval()
work = lambda i: len(layer(torch.ones(i % 4 // 3 * i + 2, 4))) > 0 if i % 2 else layer.weight.abs().mean().item() > 0
work(1)
faulthandler.dump_traceback_later(120, exit=True)
print(sum(ThreadPoolExecutor(8).map(work, range(16000))))
"""
    assert python(code) == "16000"
