"""`freeze`, `recalibrate`, `masked` and `fold`, and what checkpointing must replay."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from models import Block, images, pair, randomized
from oracle import assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk

plain_or_converted = pytest.mark.parametrize("prepare", [lambda model: model, nk.convert], ids=["plain", "converted"])


@plain_or_converted
@pytest.mark.parametrize("clone", [nk.convert, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_frozen_stays_frozen(prepare, clone):
    model = prepare(Block())
    model.other.bias.requires_grad_(False)
    model = clone(nk.freeze(model))
    model.train()(images().float()).sum().backward()
    assert model.conv.training and not model.bn.running_mean.any() and model.bn.weight.grad is None
    nk.unfreeze(model)(images().float())
    assert model.bn.running_mean.all() and model.other.weight.requires_grad and not model.other.bias.requires_grad


def test_freeze_without_the_parameters():
    layer = nk.freeze(nk.freeze(nn.BatchNorm2d(4)), affine=False)
    assert layer.weight.requires_grad and not layer.train().training
    with pytest.raises(ValueError, match="no running statistics"):
        nk.freeze(nn.BatchNorm2d(4, track_running_stats=False))


@plain_or_converted
def test_pooled_statistics_are_exact(prepare):
    model = prepare(nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(1)))
    batches = [torch.zeros(100, 1), (torch.full((1, 1), 10.0), "target"), {"input": torch.full((1, 1), 10.0)}]
    nk.recalibrate(model, iter([*batches, torch.zeros(0, 1), torch.full((3, 1), torch.inf)]))
    everything = torch.tensor([0.0] * 100 + [10.0] * 2)
    assert_near(
        torch.cat([model[1].running_mean, model[1].running_var]),
        torch.stack([everything.mean(), everything.var()]),
        1e-6,
    )
    assert model.training and model[0].training


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.twice, self.unused = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.first, self.fixed = timm.layers.BatchNormAct2d(4), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.fixed(self.first(x))
        return self.last(self.twice(x).relu() * self.twice(x * x + 3))


def inputs_of_layers(model, batches):
    seen = {}
    for name in ("first", "twice", "last"):
        getattr(model, name).register_forward_pre_hook(
            lambda _, inputs, name=name: seen.setdefault(name, []).extend(inputs)
        )
    for batch in batches:
        model(batch)
    return {name: torch.cat(inputs) for name, inputs in seen.items()}


@plain_or_converted
@pytest.mark.parametrize("layerwise", [False, True])
def test_recalibrate_matches_what_each_layer_is_fed(prepare, layerwise):
    original = randomized(Deep().double())
    nk.freeze(original.fixed)
    batches = [images(size, 4, 3, 3) + size for size in (2, 5, 3)]
    model = nk.recalibrate(prepare(copy.deepcopy(original)), batches, layerwise=layerwise)
    watched = copy.deepcopy(model).eval() if layerwise else copy.deepcopy(original)
    for name, x in inputs_of_layers(watched, batches).items():
        assert_near(getattr(model, name).running_mean, x.mean((0, 2, 3)), 1e-10, name)
        assert_near(getattr(model, name).running_var, x.var((0, 2, 3)), 1e-10, name)
    for name in ("fixed", "unused"):
        torch.testing.assert_close(getattr(model, name).state_dict(), getattr(original, name).state_dict())


@plain_or_converted
def test_a_failed_recalibration_leaves_the_model_as_it_was(prepare):
    def interrupted():
        yield images()
        raise KeyboardInterrupt

    model = prepare(randomized(Block().double()))
    model.other.eval()
    before = copy.deepcopy(model)
    for batches, options, error in [
        (interrupted(), {}, KeyboardInterrupt),
        ([], {}, ValueError),
        ([images(), "text"], {}, TypeError),
        (iter([images()]), {"layerwise": True}, TypeError),
    ]:
        with pytest.raises(error):
            nk.recalibrate(model, batches, **options)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert [set(vars(m)) | {m.training} for m in model.modules()] == [
            set(vars(m)) | {m.training} for m in before.modules()
        ]


def two_layers():
    return nn.Sequential(nn.BatchNorm1d(2), nn.Sequential(nn.BatchNorm1d(2))).double()


@plain_or_converted
def test_recalibrate_chosen_layers(prepare):
    model, x, reports = prepare(two_layers()), images(50, 2) + 5, []
    nk.recalibrate(model, [x], layers=["1"], report=reports.append)
    assert not model[0].running_mean.any() and list(reports[0].changed) == ["1.0"]
    assert_near(model[1][0].running_mean, model[0].eval()(x).mean(0), 1e-10)
    nk.freeze(model[0])
    for options, message in [
        ({"layers": "1.1"}, "did you mean '1.0'"),
        ({"layers": model[0]}, "frozen"),
        ({"layers": []}, "empty"),
        ({"prior": -1}, "weight of the old"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.recalibrate(model, [x], **options)


def test_the_prior_counts_in_samples():
    layer, x = nn.BatchNorm1d(2).double(), images(10, 2, 7) + 4
    nk.recalibrate(layer, x.split(3), prior=30)
    mean, variance = x.mean((0, 2)), x.var((0, 2))
    assert_near(layer.running_mean, mean / 4, 1e-10)
    assert_near(layer.running_var, 3 / 4 + variance / 4 + 3 / 16 * mean**2, 1e-10)


def test_new_statistics_stay_only_if_they_score_better():
    model, x = two_layers(), images(50, 2) + 5
    before, scores = copy.deepcopy(model.state_dict()), iter([1.0])
    with pytest.warns(UserWarning, match="changed 0 layers. The old statistics score"):
        nk.recalibrate(model, [x], score=lambda model: model(x).mean())
    with pytest.raises(StopIteration):
        nk.recalibrate(model, [x], score=lambda model: next(scores))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert nk.recalibrate(model, [x], score=lambda model: -model(x).mean()) is model and model.training
    assert_near(model[0].running_mean, x.mean(0), 1e-10)


@plain_or_converted
@pytest.mark.parametrize("batched", [True, False])
def test_instance_norm_with_running_statistics(prepare, batched):
    model = prepare(nn.Sequential(nn.InstanceNorm1d(3, track_running_stats=True)).double())
    x = images(7, 3, 9) + images(7, 3, 1) * 5
    nk.freeze(nk.recalibrate(model, x.split(4) if batched else list(x))).train()(x + 9)
    assert_near(model[0].running_mean, x.mean((0, 2)), 1e-10)
    assert_near(model[0].running_var, x.var(2).mean(0), 1e-10)
    assert [finding.kind for finding in nk.diagnose(model, [x * 9]).findings] == ["shifted-input"]


def test_a_variance_past_float16_is_kept():
    model, x = nk.convert(nn.Sequential(nn.BatchNorm1d(2))).half(), (torch.randn(64, 2) * 1000).half()
    scores = iter([1, 0])
    nk.recalibrate(model, [x], score=lambda model: next(scores), report=str)
    assert model[0].running_var.dtype == torch.float16 and model[0].running_var.tolist() == [1, 1]
    assert_near(nk.recalibrate(model, [x])[0].running_var, x.float().var(0), 1e-6)
    with pytest.warns(UserWarning, match="type cannot hold"):
        nk.recalibrate(nn.BatchNorm1d(2).half(), [x])


def test_a_tool_that_does_nothing_says_so():
    linear, x = nn.Linear(2, 2), torch.randn(4, 2)
    for call, message in [
        (lambda: nk.recalibrate(Deep().double(), [images()]), "'unused': no batch reached it"),
        (lambda: nk.recalibrate(linear, [x]), "no layer with running statistics"),
        (lambda: nk.freeze(linear), "no layer with running statistics"),
        (lambda: nk.fold(linear, x), "no BatchNorm"),
        (lambda: nk.masked(linear, print).__enter__(), "no mask is applied"),
    ]:
        with pytest.warns(UserWarning, match=message):
            call()


def test_padding_stays_out_of_wav2vec2_conformer():
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    front = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "feat_extract_norm": "layer"}
    config = Wav2Vec2ConformerConfig(
        **sizes, **front, layerdrop=0, apply_spec_augment=False, num_conv_pos_embedding_groups=2
    )
    model = nk.convert(Wav2Vec2ConformerModel(config).double())
    attention = (torch.arange(800) < torch.tensor([[800], [120]])).long()
    batch = {"input_values": images(2, 800) * attention, "attention_mask": attention}
    layer, seen = model.encoder.layers[1].conv_module.batch_norm, []
    layer.momentum = 1
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().transpose(1, 2)))

    def frames(name, x):
        return model._get_feature_vector_attention_mask(x.shape[-1], attention)

    for update in (lambda: model.train()(**batch), lambda: nk.recalibrate(model, [batch])):
        with nk.masked(model, frames):
            update()
        speech = seen[-1][frames("", seen[-1].transpose(1, 2))]
        assert_near(layer.running_var, speech.var(0), 1e-10)
        assert not torch.allclose(layer.running_var, seen[-1].var((0, 1)), rtol=0.05)
    model(**batch)
    assert_near(layer.running_var, seen[-1].var((0, 1)), 1e-10)


def test_masked_gives_the_same_fused_or_not():
    fused, original = pair(Block())
    x, mask, outputs = images(), images(3, 6, 6) > 0, []
    for model in (fused, nk.convert(copy.deepcopy(original), fuse=False)):
        with nk.masked(model, lambda name, x: mask if name == "bn" else None):
            outputs.append(model(x))
    torch.testing.assert_close(*outputs)
    with pytest.raises(ValueError, match="convert"), nk.masked(original, lambda name, x: None):
        pass


@pytest.mark.parametrize("modes", [[False], [True], [True, False], [False, False], [True, True]])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointing_replays_renorm_and_masks(modes, together, device):
    """Two batches, each through one layer twice, go forward before any goes backward."""
    start = nk.convert(Block().to(device, torch.float64), renorm=(1.5, 0.5))
    x, masks, found = images().to(device) * 3, (images(4, 3, 6, 6) > -0.5).to(device), []
    for nesting in ([], modes):
        model, leaf, losses = copy.deepcopy(start), x.clone().requires_grad_(), []

        def run(x, nesting=nesting, model=model):
            return checkpoint(run, x, nesting[1:], use_reentrant=nesting[0]) if nesting else model(model(x))

        supply = iter(masks)
        for _ in range(2):
            with nk.masked(model, lambda name, x, supply=supply: next(supply) if name == "bn" else None):
                losses.append(run(leaf).sin().sum())
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        found.append([leaf.grad, model.bn.weight.grad, model.state_dict()])
    torch.testing.assert_close(*found)


def norms_in(model):
    return sum("BatchNorm" in type(module).__name__ for module in model.modules())


@plain_or_converted
@pytest.mark.parametrize(
    ("layers", "shape", "left"),
    [
        (lambda: (nn.Conv1d(4, 6, 3, groups=2), nn.BatchNorm1d(6, affine=False)), (2, 4, 7), 0),
        (lambda: (nn.Conv3d(4, 6, 2, bias=False), nn.BatchNorm3d(6)), (2, 4, 3, 3, 3), 0),
        (lambda: (nn.ConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d(6)), (2, 4, 3, 3), 0),
        (lambda: (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU()), (2, 4), 0),
        (lambda: (nn.Conv2d(4, 6, 1), torchvision.ops.FrozenBatchNorm2d(6, 0.0)), (2, 4, 3, 3), 0),
        (lambda: (timm.layers.Conv2dSame(4, 6, 3, 2), timm.layers.BatchNormAct2d(6)), (2, 4, 4, 4), 0),
        (lambda: (timm.layers.StdConv2d(4, 6, 3), nn.BatchNorm2d(6)), (2, 4, 4, 4), 1),
        (lambda: (nn.Linear(4, 4), nn.BatchNorm1d(4)), (2, 4, 4), 1),
        (lambda: (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), (4, 4), 1),
        (lambda: (nn.Conv1d(4, 4, 1), nn.ReLU(inplace=True), nn.BatchNorm1d(4)), (2, 4, 4), 1),
        (lambda: (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, track_running_stats=False)), (2, 4, 4), 1),
        (lambda: (nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 6, bias=False)), (2, 4), 0),
        (lambda: (nn.BatchNorm2d(4), nn.Conv2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d(6)), (2, 4, 4, 4), 0),
        (lambda: (nn.BatchNorm1d(4), nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect")), (2, 4, 5), 0),
        (lambda: (nn.BatchNorm1d(4), nn.Conv1d(4, 6, 3, padding="same")), (2, 4, 5), 1),
        (lambda: (nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 6, 3)), (2, 4, 5), 1),
        (lambda: (nn.BatchNorm1d(4), nn.Linear(4, 4)), (2, 4, 4), 1),
        (lambda: (nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 4)), (2, 4), 1),
        (lambda: (timm.layers.BatchNormAct2d(4), nn.Conv2d(4, 4, 1)), (2, 4, 3, 3), 1),
        (lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)), (2, 4), 1),
    ],
)
def test_fold_layers(prepare, layers, shape, left):
    model = prepare(randomized(nn.Sequential(*layers()).double()))
    before = copy.deepcopy(model.state_dict())
    reports = []
    folded = nk.fold(model, images(*shape), report=reports.append)
    assert norms_in(folded) == len(reports[0].left) == left and model.training and not folded.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    x = images(*shape)
    assert_near(folded(x), model.eval()(x), 1e-10)


def shared_convolution(self, x):
    return self.bn(self.conv(x)) - self.conv(2 * x)


def output_used_twice(self, x):
    y = self.conv(x)
    return self.bn(y) + y


def output_returned(self, x):
    y = self.conv(x)
    return self.bn(y), y


def shared_norm(self, x):
    return self.bn(self.conv(x)) + self.bn(self.side(x))


def weight_read(self, x):
    return self.bn(self.conv(x)) * self.conv.weight.sum()


def statistics_read(self, x):
    return self.bn(self.conv(x)) * self.bn.running_var.sum()


@pytest.mark.parametrize(
    "forward", [shared_convolution, output_used_twice, output_returned, shared_norm, weight_read, statistics_read]
)
def test_fold_leaves_unsafe_pairs(forward):
    model = randomized(type("Custom", (Block,), {"forward": forward})().double()).eval()
    with pytest.warns(UserWarning, match="'bn'.*: before it, (other code|one of the two)"):
        folded, x = nk.fold(model, images()), images()
    assert isinstance(folded.bn, nn.BatchNorm2d)
    torch.testing.assert_close(folded(x), model(x))


@pytest.mark.parametrize("order", [1, -1])
def test_a_folded_linear_layer_refuses_another_rank(order):
    model, x = randomized(nn.Sequential(*[nn.Linear(4, 4), nn.BatchNorm1d(4)][::order]).double()).eval(), images(3, 4)
    folded = nk.fold(model, x)
    torch.testing.assert_close(torch.fx.symbolic_trace(folded)(x), model(x))
    with pytest.raises(ValueError, match="folded for inputs with 2 axes"):
        folded(images(3, 4, 4))


def test_folding_what_is_left_of_a_norm_changes_nothing():
    model = randomized(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).double())
    folded, x = nk.fold(model, images()), images()
    assert list(folded.state_dict()) == ["0.weight", "0.bias"]
    torch.testing.assert_close(nn.utils.fuse_conv_bn_eval(*folded)(x), model.eval()(x))


def test_fold_keeps_what_the_call_fused():
    class Direct(Block):
        def forward(self, x):
            return self.bn(self.conv(x), residual=x, activation="relu")

    model, x = nk.convert(randomized(Direct().double())).eval(), images()
    folded = nk.fold(model, {"x": images()})
    assert not isinstance(folded.bn, nn.BatchNorm2d)
    torch.testing.assert_close(folded(x), model(x))


@plain_or_converted
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_fold_whole_networks(prepare, name):
    model, x = prepare(torchvision.models.get_model(name)), torch.randn(8, 3, 64, 64)
    nk.recalibrate(model, [x]).eval()
    folded = nk.fold(model, x[:1])
    assert norms_in(folded) == 0 and b"normkit" not in pickle.dumps(folded)
    assert (folded(x) - model(x)).norm() < 1e-4 * model(x).norm()
