"""What users store. `python tests/stored.py FILE`, on a release's source, records it for `test_stored.py`.

The files in `formats/` name the classes here, so these may only be added to.
"""

import io
import pickle
import sys

import numpy as np
import timm
import torch
import torchvision
from torch import nn

import normkit.numpy as layers
import normkit.torch as nk


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)

    def branch(self, x):
        return self.bn(self.conv(x))

    def forward(self, x):
        return torch.relu(self.branch(x) + x)


class Direct(Residual):
    def forward(self, x):
        return self.bn(self.conv(x), residual=x, activation="relu")


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nk.BatchNorm2d(4)

    def forward(self, x):
        y = nk.functional.layer_norm(self.bn(x, activation="relu"), (5,), residual=x)
        y = nk.functional.batch_norm(y, self.bn.running_mean, self.bn.running_var, self.bn.weight, training=True)
        return nk.functional.group_norm(y, 2, eps=0.5, activation="leaky_relu", negative_slope=0.3)


def network():
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.LayerNorm(5)
    return nn.Sequential(Residual(), *norms, nn.RMSNorm(5))


def subclasses():
    frozen = torchvision.ops.FrozenBatchNorm2d(4), nn.ReLU()
    return nn.Sequential(Doubled(4), timm.layers.BatchNormAct2d(4), timm.layers.LayerNorm2d(4), *frozen)


def images(seed):
    return torch.randn(6, 4, 3, 5, generator=torch.Generator().manual_seed(seed)) * 2 + 1


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.uniform_(0.5, 1.5)
        model(images(1))
    return model


MODELS = {
    "converted": lambda: trained(nk.convert(network())),
    "converted without fusion": lambda: trained(nk.convert(network(), fuse=False)),
    "converted with options": lambda: trained(nk.convert(Residual(), ghost_size=2, renorm=(2, 1))),
    "converted subclasses": lambda: trained(nk.convert(subclasses())),
    "converted lazy layer": lambda: nk.convert(nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU()), allow_single=True),
    "frozen": lambda: nk.freeze(trained(nk.convert(Residual()))),
    "frozen statistics of a plain model": lambda: nk.freeze(trained(Residual()), affine=False),
    "synchronized": lambda: trained(nk.convert(nn.Sequential(Residual(), Doubled(4)), sync=True)),
    "folded": lambda: nk.fold(trained(nk.convert(nn.Sequential(Direct(), network()))), images(2)),
    "float16": lambda: trained(nk.convert(Residual())).half(),
    "bfloat16": lambda: trained(nk.convert(Residual())).bfloat16(),
    "traced": lambda: torch.fx.symbolic_trace(trained(Functions())),
    "layers with options": lambda: trained(
        nn.Sequential(
            nk.BatchNorm2d(4, momentum=None, unbiased_running_var=False, ghost_size=3, renorm=(1.5, 0.5)),
            nk.SyncBatchNorm(4, eps=0.1, allow_single=True),
            nk.InstanceNorm2d(4, momentum=0.5, affine=True, track_running_stats=True),
            nk.GroupNorm(2, 4),
            nk.LayerNorm(5, bias=False),
            nk.RMSNorm((3, 5)),
        )
    ),
}
NUMPY_LAYERS = {
    "batch": lambda: layers.BatchNorm2D(momentum=None, ghost_size=2, renorm=(2, 1), unbiased_running_var=False),
    "batch, channels last": lambda: layers.BatchNorm2D(5, axis=-1),
    "batch, one statistic": lambda: layers.BatchNorm2D(axis=None),
    "instance": lambda: layers.InstanceNorm2D(4, affine=True, track_running_stats=True),
    "group": lambda: layers.GroupNorm(2),
    "layer": lambda: layers.LayerNorm((3, 5), eps=0.1),
    "rms": lambda: layers.RMSNorm(5),
}


def behaviour(model):
    """Results, gradients and state in both modes; then what is fused, and what `unfreeze` and `revert` leave."""
    found, dtype = {}, next(model.parameters()).dtype
    for mode in ("train", "eval"):
        x = images(3).to(dtype).requires_grad_()
        y = getattr(model, mode)()(x)
        leaves = {"x": x} | {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), images(4).to(dtype), materialize_grads=True)
        found[mode] = {"y": y.detach(), "gradients": dict(zip(leaves, gradients, strict=True))}
        found[mode]["state"] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    facts = {"fused": [row.fused for row in nk.explain(model)]}
    facts["trainable"] = [name for name, p in nk.unfreeze(model).named_parameters() if p.requires_grad]
    facts["reverted"] = [type(module).__name__ for module in nk.revert(model).modules() if module is not model]
    return {"values": found, "facts": facts}


def numpy_behaviour(layer):
    found = {}
    for mode in ("train", "eval"):
        y = getattr(layer, mode)()(images(3).double().numpy())
        arrays = {"y": y, "dx": layer.backward(images(4).double().numpy()), "dgamma": layer.grad_gamma}
        found[mode] = {name: torch.tensor(values) for name, values in (arrays | layer.state_dict()).items()}
    return found


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def record():
    torch.manual_seed(0)
    models, numpy_layers = {}, {}
    for name, build in MODELS.items():
        model = build()
        state = None if "lazy" in name else saved(model.state_dict())
        models[name] = {"pickle": saved(model), "state_dict": state, "expected": behaviour(model)}
    for name, build in NUMPY_LAYERS.items():
        layer = build()
        layer(images(1).double().numpy())
        layer.gamma = np.random.default_rng(0).uniform(0.5, 1.5, layer.gamma.shape)
        stored = {"pickle": pickle.dumps(layer), "state_dict": pickle.dumps(layer.state_dict())}
        numpy_layers[name] = stored | {"expected": numpy_behaviour(layer)}
    return {"torch": models, "numpy": numpy_layers}


if __name__ == "__main__":
    import stored  # so that the pickles name this module, not __main__

    torch.save(stored.record(), sys.argv[1])
