"""Models, layers and `state_dict`s that earlier releases stored open whole, and behave as they did."""

import io
import pickle
from pathlib import Path

import pytest
import stored
import torch
from oracle import TOLERANCE, assert_near
from torch.utils._pytree import keystr, tree_leaves_with_path

FORMATS = {path.stem: torch.load(path, weights_only=False) for path in Path(__file__).parent.glob("formats/*.pt")}
LARGEST_TERM = float(stored.images(4).abs().max())  # of dy


def entries(interface):
    return [
        pytest.param(name, entry, id=f"{version}: {name}")
        for version, content in sorted(FORMATS.items())
        for name, entry in content[interface].items()
    ]


def assert_as_recorded(actual, expected, statistics_narrow=False):
    actual, expected = (
        {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)} for tree in (actual, expected)
    )
    assert list(actual) == list(expected)
    precision = next(iter(expected.values())).dtype
    for name, values in expected.items():
        assert actual[name].dtype == (precision if statistics_narrow and "running" in name else values.dtype), name
        # Before another norm, a parameter's gradient is a sum that cancels. What is left depends on the processor.
        cancels = "gradients" in name and not name.endswith("['x']") and bool(values.abs().max() < LARGEST_TERM / 100)
        assert_near(actual[name], values, TOLERANCE[precision], name, scale=cancels * LARGEST_TERM)


@pytest.mark.parametrize(("name", "entry"), entries("torch"))
def test_models(name, entry):
    models = [torch.load(io.BytesIO(entry["pickle"]), weights_only=False)]
    if entry["state_dict"] is not None:
        models.append(stored.MODELS[name]())
        models[1].load_state_dict(torch.load(io.BytesIO(entry["state_dict"]), weights_only=True))
    for model in models:
        found = stored.behaviour(model)
        assert found["facts"] == entry["expected"]["facts"]
        # A model converted today has PyTorch's types in its `state_dict`.
        assert_as_recorded(found["values"], entry["expected"]["values"], statistics_narrow=model is not models[0])


@pytest.mark.parametrize(("name", "entry"), entries("numpy"))
def test_numpy_layers(name, entry):
    built = stored.NUMPY_LAYERS[name]()
    built.load_state_dict(pickle.loads(entry["state_dict"]))
    for layer in (pickle.loads(entry["pickle"]), built):
        assert_as_recorded(stored.numpy_behaviour(layer), entry["expected"])
