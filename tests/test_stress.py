"""Long runs, huge tensors, many threads and interruptions."""

import copy
import os
import random
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joint
import pytest
import torch
import torchvision
from models import Block, randomized
from processes import python
from torch import nn

import normkit.numpy
import normkit.torch as nk
from normkit._backends.cpu.compiler import _kernel_or_none


@pytest.mark.slow
def test_ten_thousand_steps_with_changing_shapes_grow_nothing(use_backend):
    use_backend("numba")
    model = nk.convert(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4)))
    layer, draw = normkit.numpy.BatchNorm2D(), random.Random(0)

    def train(steps):
        """The kernels compiled, and the most blocks of memory in use. The caches of plans fill and empty."""
        most = 0
        for step in range(steps):
            x = torch.randn(draw.randint(1, 4), 4, draw.randint(2, 70), draw.randint(2, 70))
            x = x if step else torch.randn(4, 4, 2, 2)  # the rare shape that takes another loop order
            model(x).sum().backward()
            layer.backward(layer(x.numpy()))
            most = max(most, sys.getallocatedblocks() if step % 20 == 0 else 0)
        return _kernel_or_none.cache_info().currsize, most

    (kernels, early), (kernels_later, late) = train(5000), train(5000)
    assert kernels_later == kernels and late < early + 20_000


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_eight_threads_on_one_eval_model(context):
    model = nk.convert(randomized(torchvision.models.mobilenet_v3_small(num_classes=4))).eval()
    inputs = [torch.randn(batch, 3, 64, 64) for batch in (1, 2, 3, 40)] * 6

    def infer(x):
        with context():
            return model(x).detach()

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(infer, inputs))
    torch.testing.assert_close(together, list(map(infer, inputs[:4])) * 6, rtol=0, atol=0)


def train_from_checkpoint(path, dies_at=None):
    torch.manual_seed(0)
    joint.allow_everywhere(pytest.MonkeyPatch())
    layers = joint.network(), nk.BatchNorm2d(32, momentum=None, renorm=(3, 5)), nn.GroupNorm(4, 32)
    model = nk.convert(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    optimizer, first = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 0
    if os.path.exists(path):
        first, *states = torch.load(path, weights_only=True)
        for target, state in zip((model, optimizer), states, strict=True):
            target.load_state_dict(state)
    for step in range(first, 8):
        x = torch.randn(8, 3, 40, 40, generator=torch.Generator().manual_seed(step))
        model(joint.last(x)).cos().mean().backward()
        if step == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        optimizer.zero_grad()
        torch.save([step + 1, model.state_dict(), optimizer.state_dict()], path)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    whole, broken = str(tmp_path / "whole.pt"), str(tmp_path / "broken.pt")
    start = "import warnings; warnings.simplefilter('ignore'); from test_stress import train_from_checkpoint as train; "
    python(start + f"train({whole!r}); train({broken!r}, dies_at=3)", status=-signal.SIGKILL)
    assert torch.load(broken)[0] == 3
    python(start + f"train({broken!r})")
    torch.testing.assert_close(torch.load(broken)[1], torch.load(whole)[1], rtol=0, atol=0)


def test_a_checkpoint_goes_from_pytorch_to_here_and_back(tmp_path):
    def build():
        return nn.Sequential(Block(), nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.LayerNorm(6))

    original, here, back, x = randomized(build()), nk.convert(build()), build(), torch.randn(3, 4, 6, 6)
    original(x)
    torch.save(original.state_dict(), tmp_path / "theirs.pt")
    here.load_state_dict(torch.load(tmp_path / "theirs.pt", weights_only=True))
    torch.testing.assert_close(here(x), original(x))
    torch.save(here.state_dict(), tmp_path / "ours.pt")
    assert b"normkit" not in (tmp_path / "ours.pt").read_bytes()
    back.load_state_dict(torch.load(tmp_path / "ours.pt", weights_only=True))
    torch.testing.assert_close(back.state_dict(), original.state_dict())
    torch.testing.assert_close(back.eval()(x), here.eval()(x))


@pytest.mark.parametrize(
    "layer", [normkit.numpy.BatchNorm2D(), normkit.numpy.GroupNorm(4), normkit.numpy.LayerNorm(28)]
)
def test_memory_beyond_the_outputs_stays_small_at_ten_times_the_size(layer):
    for batch in (20, 200):
        x, own = torch.randn(batch, 32, 28, 28).numpy(), copy.deepcopy(layer)
        own.backward(own(x[:2]))
        tracemalloc.start()
        own.backward(own(x))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2.25 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((2**16 + 8, 2**15), lambda: nk.BatchNorm1d(2**15, eps=1e-12)),
        ((2**10 + 1, 8, 2**18), lambda: nk.BatchNorm1d(8, eps=1e-12)),
        ((2**21 + 1, 2**10), lambda: nk.LayerNorm(2**10, eps=1e-12)),
    ],
)
def test_more_elements_than_32_bits_count(shape, build):
    """One value in each statistic is 1, and the rest are 0."""
    x, layer = torch.zeros(shape, dtype=torch.bfloat16), build()
    ones = (..., -1) if isinstance(layer, nn.LayerNorm) else (-1,)
    x[ones] = 1
    y = layer(x.requires_grad_())
    height = (shape[ones[-1] if len(ones) == 2 else 0] - 1) ** 0.5
    assert float(y.detach()[ones].min()) == pytest.approx(height, rel=1e-2)
    dx, dbeta = torch.autograd.grad(y, (x, layer.bias), x.detach())
    assert float(dbeta.sum()) == x[ones].numel() and float(dx[-1].abs().max()) < 1e-2 * height
