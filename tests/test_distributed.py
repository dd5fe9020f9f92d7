"""Real processes on loopback, against one process on the joined batch."""

import copy
import datetime
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import Block, images, pair, randomized
from oracle import assert_near
from torch import distributed, multiprocessing, nn
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nk
from normkit._core import cache, settings
from normkit.torch._modules import calls

WORLD = 3


def joined_batch(
    rank,
    sizes,
    group=None,
    options=None,
    wrap=lambda layer: layer,
    device="cpu",
    dtype=torch.float64,
    tolerance=1e-10,
    **fused,
):
    """`sizes` are the batch sizes of the group's ranks."""
    torch.manual_seed(len(sizes))
    x, residual, dy = (images(sum(sizes), 4, 5).to(device, dtype) * 2 + 1 for _ in range(3))
    mask = images(sum(sizes), 5).to(device) > -0.5 if fused.pop("masked", False) else None
    whole = randomized(nk.BatchNorm1d(4, **options or {})).to(device, dtype)
    part = nk.SyncBatchNorm(4, process_group=group, **options or {}).to(device, dtype)
    part.load_state_dict(whole.state_dict())

    def run(layer, call, rows):
        leaves = [tensor[rows].clone().requires_grad_() for tensor in (x, residual)]
        y = call(leaves[0], residual=leaves[1], mask=None if mask is None else mask[rows], **fused)
        return y, *torch.autograd.grad(y, [*leaves, *layer.parameters()], dy[rows])

    rows = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    actual, wanted = run(part, wrap(part), rows), run(whole, whole, slice(None))
    for ours, theirs in zip(actual[:3], wanted, strict=False):
        assert_near(ours, theirs[rows], tolerance)
    for ours, theirs in zip(actual[3:], wanted[3:], strict=True):
        distributed.all_reduce(ours, group=group)
        assert_near(ours, theirs, tolerance)
    torch.testing.assert_close(part.state_dict(), whole.state_dict())


class Tagged(torch.Tensor):
    pass


def counting_flops(layer):
    def call(*arguments, **fused):
        with FlopCounterMode(display=False):
            return layer(*arguments, **fused)

    return call


PATHS = {
    "kernels": lambda layer: layer,
    "dispatch mode": counting_flops,
    "compiled": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "subclass": lambda layer: lambda x, **fused: layer(x.as_subclass(Tagged), **fused).as_subclass(torch.Tensor),
}


def second_derivative(rank, sizes, wrap):
    torch.manual_seed(0)
    x, found = images(sum(sizes), 4, 5), []
    rows = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    for call, leaf in ((wrap(nk.SyncBatchNorm(4).double()), x[rows].clone()), (nn.BatchNorm1d(4).double(), x)):
        (first,) = torch.autograd.grad(call(leaf.requires_grad_()).sin().sum(), leaf, create_graph=True)
        found += torch.autograd.grad(first.square().sum(), leaf)
    assert_near(found[0], found[1][rows], 1e-9)


def mixed_paths(rank):
    """Each rank computes in another way, and all must make the same collectives."""
    for names in (["kernels", "dispatch mode", "compiled"], ["subclass", "kernels", "kernels"]):
        wrap = PATHS[names[rank]]
        joined_batch(rank, [2, 4, 3], wrap=wrap, activation="relu")
        joined_batch(rank, [3, 0, 2], options={"renorm": (1.1, 0.2)}, wrap=wrap, activation="silu", masked=True)
    second_derivative(rank, [3, 0, 2], PATHS[["kernels", "kernels", "dispatch mode"][rank]])
    second_derivative(rank, [3, 1, 2], PATHS["subclass"])
    # In float32 the back ends keep their sums in different types.
    settings.BACKEND = ["triton" if "TRITON_INTERPRET" in os.environ else "auto", "auto", "reference"][rank]
    cache.plans.clear()
    joined_batch(rank, [3, 2, 0], dtype=torch.float32, tolerance=1e-5)
    settings.BACKEND = "auto"
    cache.plans.clear()


def layers(rank):
    outer = distributed.new_group([0, 2])
    for settings.BACKEND in ("auto", "reference", *(["triton"] * ("TRITON_INTERPRET" in os.environ))):
        cache.plans.clear()
        joined_batch(rank, [1, 4, 2], activation="relu")
        joined_batch(rank, [3, 0, 2], options={"renorm": (1.1, 0.2), "momentum": None}, activation="silu", masked=True)
        joined_batch(rank, [4, 0, 5], options={"ghost_size": 2})
        joined_batch(rank, [0, 0, 0])
        if rank != 1:
            joined_batch(rank // 2, [2, 3], outer)
    settings.BACKEND = "auto"
    cache.plans.clear()
    joined_batch(rank, [2, 4, 3], wrap=lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"))

    mixed_paths(rank)

    calls, all_reduce = [], distributed.all_reduce
    distributed.all_reduce = lambda *arguments, **options: calls.append(all_reduce(*arguments, **options))
    nk.SyncBatchNorm(4)(torch.randn(2, 4, requires_grad=True)).sum().backward()
    distributed.all_reduce = all_reduce
    assert len(calls) == 2


def wrappers(rank):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        mesh = distributed.init_device_mesh("cpu", (WORLD,))
        fully_shard(model[0].bn, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for low_memory, wrap in itertools.product((False, True), (nn.parallel.DistributedDataParallel, sharded)):
        torch.manual_seed(0)
        layers = nn.Sequential(Block(), Block(), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
        converted, original = pair(layers, sync=True, low_memory=low_memory)
        x, wrapped = images(2 * WORLD, 4, 6, 6), wrap(converted)
        for _ in range(2):
            wrapped(x.chunk(WORLD)[rank]).square().mean().backward()
            original(x).square().mean().backward()
        for ours, theirs in zip(converted.parameters(), original.parameters(), strict=True):
            assert_near(ours.grad.full_tensor() if wrap is sharded else ours.grad, theirs.grad, 1e-10, scale=1e-3)
        torch.testing.assert_close(list(converted.buffers()), list(original.buffers()))
    built = nn.Sequential(Block())
    built[0].bn = nk.BatchNorm2d(4)
    for reverted in map(nk.revert, (converted, sharded(built))):
        assert not any("normkit" in str([type(m).__mro__, list(vars(m))]) for m in reverted.modules())
        assert not any("forward" in vars(module) for module in reverted.modules())
        reverted(x.to(reverted[0].conv.weight.dtype)).sum().backward()


def recalibration(rank):
    torch.manual_seed(0)
    start = randomized(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)).double())
    data = [[images() + owner for _ in range(owner + 1)] for owner in range(WORLD)]
    steps = [torch.cat([batches[step] for batches in data[step:]]) for step in range(WORLD)]
    for model, ours, everyone, layerwise in [
        (nk.convert(copy.deepcopy(start), sync=True), data[rank], steps, False),
        (copy.deepcopy(start), data[rank] if rank else [], data[1] + data[2], True),
    ]:
        nk.recalibrate(nn.parallel.DistributedDataParallel(model), ours, layerwise=layerwise)
        wanted = nk.recalibrate(copy.deepcopy(start), everyone, layerwise=layerwise, all_ranks=False)
        assert_near(model[2].running_var, wanted[2].running_var, 1e-10)


def lost_rank(rank):
    layer = nk.SyncBatchNorm(4)
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        layer(torch.randn(2, 4))
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict())


def nccl(rank):
    torch.cuda.set_device(rank)
    joined_batch(rank, [3, 2], device="cuda", activation="relu", masked=True)
    joined_batch(rank, [0, 2], device="cuda")


def one_rank(rank):
    """A group of one is plain BatchNorm, unless it is made to share its batch."""
    calls.sync_group = lambda layer: distributed.group.WORLD if layer._synchronized else None
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    joined_batch(rank, [5], device=device, activation="relu", masked=True, options={"renorm": (1.1, 0.2)})
    joined_batch(rank, [5], device=device, dtype=torch.float32, tolerance=1e-5, options={"momentum": None})
    joined_batch(rank, [0], device=device)


def worker(rank, world, backend, path, scenarios):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group(backend, f"file://{path}", datetime.timedelta(seconds=180), world, rank)
    for scenario in scenarios:
        scenario(rank)
    os._exit(0)


@pytest.mark.parametrize("scenarios", [[layers], [wrappers, recalibration, lost_rank]], ids=["layers", "models"])
def test_gloo(scenarios, tmp_path):
    multiprocessing.spawn(worker, (WORLD, "gloo", tmp_path / "store", scenarios), WORLD)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl(tmp_path):
    multiprocessing.spawn(worker, (2, "nccl", tmp_path / "store", [nccl]), 2)


@pytest.mark.parametrize(
    "backend", ["nccl"] if torch.cuda.is_available() else [pytest.param("gloo", marks=pytest.mark.slow)]
)
def test_one_rank_of_a_gpu_group(backend, tmp_path):
    multiprocessing.spawn(worker, (1, backend, tmp_path / "store", [one_rank]), 1)


def test_outside_a_process_group_it_is_batch_norm():
    x = torch.randn(4, 3, 5)
    torch.testing.assert_close(nk.SyncBatchNorm(3)(x), nn.BatchNorm1d(3)(x))


@pytest.mark.slow
def test_the_torchrun_example():
    example = Path(__file__).parents[1] / "examples" / "sync_training.py"
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, *launch, example], text=True, env=environment, timeout=300)
    assert float(output.split()[-1].rstrip("%")) > 95
