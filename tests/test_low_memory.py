"""`low_memory=True` saves less, and changes no bit."""

import copy
import gc
import pickle
import weakref

import joint
import pytest
import timm
import torch
from models import randomized, results
from test_foreign import NORMS, written
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk
from normkit._cli.bench import saved_bytes

LAST = torch.channels_last


class Around(nn.Module):
    """`between` may do anything to the norm's output before its consumer."""

    def __init__(self, norm=None, between=None):
        super().__init__()
        self.first, self.norm = nn.Conv2d(6, 6, 1), norm or nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(inplace=True))
        self.second, self.between = nn.Conv2d(6, 6, 1), between

    def forward(self, x):
        y = self.norm(self.first(x))
        return self.second(y if self.between is None else self.between(y))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.query, self.key = nn.LayerNorm(6), *(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        y = self.norm(self.first(x) + x)
        return self.query(y) + self.key(y)


def both(model):
    return nk.convert(copy.deepcopy(randomized(model))), nk.convert(model, low_memory=True)


def assert_same_bits(models, x, run=lambda model, x: results(model, [x])):
    usual, low = (run(model, x) for model in models)
    torch.testing.assert_close(low, usual, rtol=0, atol=0)


def spared(models, x):
    usual, low = (saved_bytes(lambda model=model: model(x)) for model in models)
    return usual - low


def images(memory_format=torch.contiguous_format, device="cpu"):
    return torch.randn(3, 6, 5, 6, device=device).contiguous(memory_format=memory_format)


MODELS = {
    "batch": Around,
    "frozen statistics": lambda: nk.freeze(Around(), affine=False),
    "group": lambda: Around(nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU())),
    "instance": lambda: Around(nn.Sequential(nn.InstanceNorm2d(6, affine=True), nn.PReLU(6))),
    "foreign": lambda: Around(written(NORMS["rounded before the weight"])),
    "a sum before, and two consumers after": Attention,
}


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("name", MODELS)
def test_the_output_is_not_saved(name, backend, use_backend):
    device = use_backend(backend)
    models, x = [model.to(device) for model in both(MODELS[name]())], images(device=device)
    for training in (True, False):
        assert_same_bits([model.train(training) for model in models], x)
    assert spared(models, x) == x.nbytes


def test_channels_last_and_autocast():
    models, x = [model.to(memory_format=LAST) for model in both(Around())], images(LAST)
    with torch.autocast("cpu", cache_enabled=False):
        assert_same_bits(models, x)
        assert spared(models, x) == x.nbytes // 2


def test_the_output_of_a_covariance_step(monkeypatch):
    taken = joint.allow_everywhere(monkeypatch)
    layers = nn.Conv2d(8, 24, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU6(), nn.Conv2d(24, 8, 3)
    models, x = both(nn.Sequential(*layers).to(memory_format=LAST)), torch.randn(2, 5, 5, 8).permute(0, 3, 1, 2)
    assert_same_bits(models, x)
    assert spared(models, x) == 3 * x.nbytes and taken["covariance"]


def test_the_output_is_freed():
    storages = []
    models = both(Around(between=lambda y: storages.append(weakref.ref(y.untyped_storage())) or y))
    outputs = [model(images()) for model in models]
    assert [storage() is None for storage in storages] == [False, True] and all(y.requires_grad for y in outputs)


def test_nothing_outlives_the_graph():
    storages, (_, model) = [], both(Around())
    model.first.register_forward_hook(lambda module, x, z: storages.append(weakref.ref(z.untyped_storage())))
    gc.disable()
    try:
        model(images())
        assert storages[0]() is None
    finally:
        gc.enable()


def through_data(y):
    y.data.mul_(2)
    return y


def through_numpy(y):
    y.detach().numpy()[0] = 1
    return y


@pytest.mark.parametrize("edit", [lambda y: y.mul_(2), through_data, through_numpy, lambda y: y[1:].transpose(2, 3)])
def test_edits_and_views_before_the_consumer_are_honoured(edit):
    assert_same_bits(both(Around(nn.BatchNorm2d(6), edit)), images())


def test_edits_of_other_saved_tensors_are_still_refused():
    x, (_, model) = images(), both(Around())
    y = model(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def twice(model, x):
    loss = model(x).square().sum()
    model(x + 1)  # which moves the statistics
    return [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2)]


def second_order(model, x):
    gradients = torch.autograd.grad(model(x).square().sum(), list(model.parameters()), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in gradients), model.first.weight)


def checkpointed(reentrant):
    def run(model, x):
        x = x.clone().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad, model.second.weight.grad, model.state_dict()

    return run


def offloaded(model, x):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: packed.append(t.detach().clone()) or len(packed), lambda n: packed[n - 1]
    ):
        y = model(x)
    return torch.autograd.grad(y.square().sum(), list(model.parameters()))


def transformed(model, x):
    return torch.func.grad(lambda x: model.eval()(x).square().sum())(x)


def compiled(model, x):
    return results(torch.compile(model, backend="aot_eager", fullgraph=True), [x])


@pytest.mark.parametrize(
    "run", [twice, second_order, checkpointed(True), checkpointed(False), offloaded, transformed, compiled]
)
def test_it_composes(run):
    assert_same_bits(both(Around()), images(), run)


def test_a_consumer_needs_nothing_that_the_norms_backward_pass_frees():
    def run(model, x):
        outputs = []
        model.between = lambda y: outputs.append(y) or y.detach()
        z = model(x)
        outputs[0].sum().backward()
        return torch.autograd.grad(z.square().sum(), model.second.weight)

    assert_same_bits(both(Around()), images(), run)


def test_it_holds_for_copies_and_inner_blocks_until_it_is_taken_back():
    (usual, low), x = both(Around()), images()
    for copied in (copy.deepcopy(low), pickle.loads(pickle.dumps(low))):
        assert spared([usual, copied], x) == x.nbytes
        assert spared([usual, nk.convert(copied)], x) == 0
    outer = nk.convert(nn.Sequential(nn.BatchNorm2d(6), nn.ReLU(), copy.deepcopy(usual)))
    inside = copy.deepcopy(outer)
    nk.convert(inside[2], low_memory=True)
    assert spared([outer, inside], x) == x.nbytes
    assert [vars(module).keys() for module in nk.revert(low).modules()] == [vars(m).keys() for m in Around().modules()]


def test_a_whole_network():
    models, x = both(timm.create_model("test_efficientnet")), torch.randn(2, 3, 32, 32)
    assert_same_bits(models, x)
    assert spared(models, x) > 0


class Projections(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.query, self.key, self.edit = nn.Linear(64, 1), nn.Linear(64, 1), edit

    def forward(self, x):
        query = self.query(x)
        if self.edit:
            x.data.mul_(2)
        return query + self.key(x.flatten(0, 1)).view_as(query)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("edit", [False, True])
def test_copies_that_autocast_makes_are_recomputed(edit, fuse):
    original, x = randomized(nn.Sequential(nn.LayerNorm(64), Projections(edit))), torch.randn(8, 32, 64)
    low, usual = (nk.convert(copy.deepcopy(original), fuse=fuse, low_memory=low) for low in (True, False))
    actual, wanted = (joint.outcome(model, [x], autocast=torch.bfloat16) for model in (low, usual))
    assert all(torch.equal(actual[name], wanted[name]) for name in wanted)
    with torch.autocast("cpu", torch.bfloat16):
        sizes = [saved_bytes(lambda model=model: model(x)) / x.nbytes for model in (low, usual)]
    assert sizes == pytest.approx([1 + 0.5 * edit, 2], abs=0.1)


class Output(nn.Module):
    """It has no norm, and returns the sum that the next one takes."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(64, 64)

    def forward(self, x, shortcut):
        return self.dense(x) + shortcut


class PreNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.output = nn.LayerNorm(64), Output()

    def forward(self, x):
        x = torch.sin(self.norm(x)) + x
        return self.output(x, x)


class Unforeseen(nn.Module):
    """Only real values show which layers it calls."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"2": nn.BatchNorm1d(8), "3": nn.BatchNorm1d(8)})

    def forward(self, x):
        layer = self.layers[str(x.dim())]
        return torch.nn.functional.silu(layer(x))


@pytest.mark.parametrize("block", [PreNorm, Unforeseen])
def test_it_fuses_no_more_which_would_round_less(block):
    models, x = both(nn.Sequential(block(), block()).bfloat16()), torch.randn(4, 8, 64).bfloat16()
    assert_same_bits(models, x)
    assert_same_bits(pickle.loads(pickle.dumps(models)), x)
