"""Every norm class of transformers, diffusers and timm: none is changed, and nearly all plain ones are taken."""

import contextlib
import copy
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from models import assert_all_near, results
from torch import nn

import normkit.torch as nk
from normkit.torch._run.plan import Plan

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")]

WIDTH = 32
FILES = {"transformers": "models/*/modeling_*.py", "diffusers": "models/**/*.py", "timm": "layers/*.py"}
CLASS = re.compile(
    r"^class (\w*(?:RMSNorm|RMS_norm|RmsNorm|LayerNorm|GroupNorm|L2Norm|PixelNorm)(?:[123]d|1P)?(?:Fp32)?)\(", re.M
)
# By their code these are no plain norm: they give the scale alone, scale the input first, or sum along time.
NOT_PLAIN = re.compile("HYV4.*UnweightedRMSNorm|InputScaled|Cumulative")


def classes(library):
    root = Path(importlib.import_module(library).__file__).parent
    for path in sorted(root.glob(FILES[library])):
        for name in CLASS.findall(path.read_text("utf-8")):
            with contextlib.suppress(ImportError):
                yield getattr(
                    importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts)), name
                )


def built(kind):
    """With an input that it takes alone. None for a class that needs more, or that only holds other layers."""
    config = SimpleNamespace(hidden_size=WIDTH, layer_norm_eps=1e-5, rms_norm_eps=1e-5, d_model=WIDTH)
    for arguments in [(), (WIDTH,), (WIDTH, 1e-5), (4, WIDTH), (config,), ((WIDTH,),)]:
        with contextlib.suppress(Exception):
            layer = kind(*arguments)
            for shape in [(2, 5, WIDTH), (2, WIDTH, 3, 5), (2, WIDTH, 3, 4, 5), (2, WIDTH, 5), (2, 5, 3, WIDTH)]:
                with contextlib.suppress(Exception):
                    if layer(x := torch.randn(shape) + 0.5).shape == shape and not list(layer.children()):
                        return layer, x
    return None


@pytest.mark.parametrize("library", FILES)
def test_census(library, monkeypatch):
    calls, forward = [], Plan.forward
    monkeypatch.setattr(Plan, "forward", lambda *given, **more: calls.append(1) or forward(*given, **more))
    taken, left = [], []
    for kind in classes(library):
        if (found := built(kind)) is None:
            continue
        layer, x = found
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        runs = []
        for dtype, tolerance in ((torch.float32, 2e-5), (torch.bfloat16, 5e-2)):
            original = copy.deepcopy(layer).to(dtype)
            calls.clear()
            inputs = [x.to(dtype, copy=True).requires_grad_()]
            try:
                wanted = results(original, inputs)
            except RuntimeError:  # it does not take this type itself
                continue
            actual = results(nk.convert(copy.deepcopy(original)), inputs)
            assert_all_near(actual, wanted, tolerance, f"of {kind.__name__} in {dtype}")
            assert [(t.dtype, t.stride()) for t in actual.values()] == [(t.dtype, t.stride()) for t in wanted.values()]
            runs.append(bool(calls))
        if NOT_PLAIN.search(kind.__name__):
            assert not any(runs), kind
        else:
            (taken if all(runs) else left).append(kind.__name__)
    print(f"{library}: {len(taken)} taken of {len(taken) + len(left)} plain norms; left: {left}")
    assert len(taken) >= 0.95 * (len(taken) + len(left)) > 5
