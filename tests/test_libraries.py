"""A converted model in the hands of other libraries, beside the unconverted one. See the `libraries` extra."""

import copy
import os
import pickle
import socket

import numpy as np
import pytest
import timm
import torch
import torchvision
from models import Block, assert_all_near, assert_same, images, pair
from PIL import Image
from test_distributed import worker
from test_docs import run_examples
from torch import multiprocessing, nn
from torch.utils.data import DataLoader

import normkit.torch as nk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*arguments):
        pytest.fail("a test reached for the network")

    for name, value in {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def is_fused(model):
    return any(row.fused for row in nk.explain(model))


def test_accelerate_mixed_precision_and_unwrapping(monkeypatch):
    from accelerate import Accelerator, state

    monkeypatch.setattr(state.AcceleratorState, "_shared_state", {})  # an earlier Trainer leaves its precision there
    accelerator, x, found = Accelerator(cpu=True, mixed_precision="bf16"), images().float(), []
    converted, original = (model.float() for model in pair(Block()))
    for model in (converted, original):
        prepared = accelerator.prepare(model)
        y = prepared(x)
        accelerator.backward(y.square().mean())
        assert is_fused(model) == (model is converted)
        unwrapped = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
        assert is_fused(pickled(unwrapped)) == (model is converted)
        found.append({"y": y, "gradient": model.bn.weight.grad, "output": pickled(unwrapped)(x)} | model.state_dict())
    assert_all_near(*found, 2e-2)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_accelerate_offloading(before, where, tmp_path):
    import accelerate
    from accelerate.hooks import remove_hook_from_submodules

    model, x = torchvision.models.resnet18().eval(), torch.randn(2, 3, 32, 32)
    wanted = model(x)
    model = model if before else nk.convert(model)
    model = accelerate.cpu_offload(model, "cpu") if where == "cpu" else accelerate.disk_offload(model, tmp_path, "cpu")
    torch.testing.assert_close(nk.convert(model)(x), wanted)
    remove_hook_from_submodules(model)
    torch.testing.assert_close(pickled(model)(x), wanted)
    assert is_fused(model) or before


def test_accelerate_hooks_survive_copies_and_revert():
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    converted, original = pair(nn.Sequential(Block(), Block()))
    for model in (converted, original):
        for name in ("", "0", "1.bn"):
            add_hook_to_module(model.get_submodule(name), Doubling())
    assert_same(copy.deepcopy(converted), copy.deepcopy(original), images())
    assert_same(nk.revert(converted), original, images())


def fit(model, data, **options):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, x):
            return self.model(x).sin().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, use_distributed_sampler=False, **quiet, **options)
    trainer.fit(Task(), DataLoader(data, batch_size=None))
    return model.state_dict()


def test_lightning_in_bfloat16():
    data = list(images(4, 8, 4, 6, 6).float())
    ours, theirs = (fit(model.float(), data, precision="bf16-true") for model in pair(Block()))
    assert [t.dtype for t in ours.values()] == [t.dtype for t in theirs.values()]
    assert_all_near(ours, theirs, 3e-2)


def lightning_rank(rank):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.manual_seed(0)
    data, on_two = images(3, 4, 4, 6, 6), {"devices": 2, "strategy": "ddp", "precision": "64-true"}
    converted, original = pair(Block(), sync=True)
    ours = fit(converted, list(data.chunk(2, dim=1)[rank]), **on_two)
    optimizer = torch.optim.SGD(original.parameters(), 0.1)
    for x in data:
        optimizer.zero_grad()
        original(x).sin().mean().backward()
        optimizer.step()
    assert_all_near(ours, original.state_dict(), 1e-9)
    for model in pair(Block()):
        with pytest.raises(ValueError, match="SyncBatchNorm layers only work with GPU"):
            fit(model, list(data), sync_batchnorm=True, **on_two)


def test_lightning_on_two_ranks(tmp_path):
    multiprocessing.spawn(worker, (2, "gloo", tmp_path / "store", [lightning_rank]), 2)


def test_opacus_validators_and_fix():
    from opacus.validators import ModuleValidator

    norms = nn.BatchNorm2d(4, track_running_stats=False), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    converted, original = pair(nn.Sequential(Block(), *norms))
    errors = [[type(error) for error in ModuleValidator.validate(model)] for model in (converted, original)]
    assert errors[0] == errors[1] and len(errors[0]) >= 4
    fixed = [ModuleValidator.fix(model).double() for model in (converted, original)]
    assert repr(fixed[0]) == repr(fixed[1]) and ModuleValidator.is_valid(fixed[0])
    assert_same(*fixed, images())


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew"])
def test_opacus_per_sample_gradients(mode):
    from opacus.grad_sample.utils import wrap_model

    norms = nn.GroupNorm(2, 4), nn.ReLU(), nn.InstanceNorm2d(4, affine=True), nn.SiLU(), nn.LayerNorm(6), nn.GELU()
    x, found = images(), []
    for model in pair(nn.Sequential(nn.Conv2d(4, 4, 1), *norms, nn.Linear(6, 2))):
        wrap_model(model, grad_sample_mode=mode)(x).square().mean().backward()
        found.append({name: parameter.grad_sample for name, parameter in model.named_parameters()})
    assert_all_near(*found, 1e-9)


def test_ultralytics_fuses_saves_and_loads(tmp_path):
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.torch_utils import initialize_weights

    x, found = torch.rand(1, 3, 64, 64, dtype=torch.float64), []
    for model in pair(DetectionModel("yolo11n.yaml", verbose=False)):
        model.model[0].bn.eps = 0.5
        initialize_weights(model)
        before = model.eval()(x)[0]
        torch.save(model.fuse(verbose=False), tmp_path / "fused.pt")
        found.append({"y": before, "output": torch.load(tmp_path / "fused.pt", weights_only=False)(x)[0]})
    assert_all_near(*found, 1e-6)


def test_ultralytics_trains_by_the_recipe_in_the_docs(tmp_path):
    from ultralytics import YOLO

    rng = np.random.default_rng(0)
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number in range(8):
        picture, (top, left) = rng.integers(0, 80, (64, 64, 3), dtype=np.uint8), rng.integers(0, 32, 2)
        picture[top : top + 32, left : left + 32] += 150
        Image.fromarray(picture).save(tmp_path / "images" / f"{number}.png")
        (tmp_path / "labels" / f"{number}.txt").write_text(f"0 {(left + 16) / 64} {(top + 16) / 64} 0.5 0.5\n")
    (tmp_path / "squares.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [square]\n")
    options = {"epochs": 1, "imgsz": 64, "batch": 8, "workers": 0, "plots": False, "device": "cpu", "project": tmp_path}
    ours, theirs = run_examples("libraries.md", tmp_path)["train"]("squares.yaml", **options), YOLO("yolo11n.yaml")
    theirs.train(data="squares.yaml", **options)
    assert is_fused(ours.trainer.model) and not is_fused(theirs.trainer.model)
    torch.testing.assert_close(ours.trainer.loss, theirs.trainer.loss, rtol=1e-3, atol=0)
    loaded, x = [YOLO(model.trainer.last) for model in (ours, theirs)], torch.rand(1, 3, 64, 64)
    assert is_fused(loaded[0].model)
    torch.testing.assert_close(loaded[0].model(x)[0], loaded[1].model(x)[0], rtol=1e-2, atol=1e-2)
    assert len(loaded[0].predict(x, verbose=False)) == 1


def test_peft():
    import peft

    models, config = [], {"target_modules": ["conv"], "modules_to_save": ["other"], "init_lora_weights": False}
    for model in pair(nn.Sequential(Block(), Block())):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(**config)).double())
    assert_same(*models, images())
    merged = [model.merge_and_unload().requires_grad_() for model in models]
    assert_same(*map(pickled, merged), images())
    assert is_fused(merged[0])


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet"])
def test_timm_freezing_and_averaging(name):
    models, x = pair(timm.create_model(name)), images(4, 3, 64, 64)
    averages = [timm.utils.ModelEmaV3(model, decay=0.5) for model in models]
    assert_same(*models, x, modes=[True])
    for average, model in zip(averages, models, strict=True):
        average.update(model)
    assert_same(*averages, x, modes=[False])
    assert is_fused(averages[0].module)
    for model in models:
        timm.utils.freeze(model)
    torch.testing.assert_close(nk.convert(models[0])(x), models[1](x))
    assert is_fused(models[0])
    for model in models:
        timm.utils.unfreeze(model)
    assert_same(*(model.double() for model in models), x)


def test_the_fx_fuser():
    from torch.fx.experimental.optimization import fuse

    fused = [fuse(model.eval()) for model in pair(torchvision.models.resnet18())]
    assert fused[0].code == fused[1].code and not any(isinstance(m, nn.BatchNorm2d) for m in fused[0].modules())
    assert_same(*fused, images(2, 3, 32, 32), modes=[False])


@pytest.mark.parametrize("by_fx", [False, True])
@pytest.mark.parametrize("while_training", [False, True])
def test_quantization(by_fx, while_training):
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    layers = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(6)
    x, found = images(8, 4, 6, 6).float(), []
    for model in pair(nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())):
        model = model.float().train(while_training)
        qconfig = quantization.get_default_qat_qconfig() if while_training else quantization.get_default_qconfig()
        if by_fx:
            prepare = quantize_fx.prepare_qat_fx if while_training else quantize_fx.prepare_fx
            model = prepare(model, quantization.QConfigMapping().set_global(qconfig), (x,))
        else:
            model = (quantization.fuse_modules_qat if while_training else quantization.fuse_modules)(model, list("123"))
            model.qconfig = qconfig
            model = (quantization.prepare_qat if while_training else quantization.prepare)(model)
        model(x)
        model = (quantize_fx.convert_fx if by_fx else quantization.convert)(model.eval())
        found.append(([type(module) for module in model.children()], model(x)))
    assert found[0][0] == found[1][0] and any("quantized" in kind.__module__ for kind in found[0][0])
    torch.testing.assert_close(found[0][1], found[1][1], rtol=0, atol=1e-4)
