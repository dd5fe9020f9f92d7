"""How NumPy layers print, and what they say to PyTorch's names."""

import numpy as np
import pytest

import normkit.numpy as layers


@pytest.mark.parametrize(
    "written",
    [
        "BatchNorm1D()",
        "BatchNorm2D(3, momentum=None, eps=0.001, axis=-1, ghost_size=2, renorm=(3, 5))",
        "BatchNorm3D(3, affine=False, track_running_stats=False)",
        "InstanceNorm2D(4, affine=True, track_running_stats=True)",
        "GroupNorm(2, 4)",
        "LayerNorm((3, 5), affine=False)",
        "RMSNorm((5,), eps=0.1)",
    ],
)
def test_repr_is_the_call_that_builds_the_layer(written):
    assert repr(eval(written, vars(layers))) == written


def test_repr_follows_what_the_layer_learns_and_is_given():
    layer = layers.BatchNorm1D()
    layer(np.arange(6.0).reshape(2, 3))
    layer.eps = 0.5
    assert repr(layer) == "BatchNorm1D(3, eps=0.5)"


@pytest.mark.parametrize(
    ("name", "advice"),
    [("weight", "gamma"), ("bias", "beta"), ("moving_variance", "running_var"), ("affine", "new layer with affine=")],
)
def test_other_libraries_names_are_refused_with_ours(name, advice):
    layer = layers.BatchNorm1D(3)
    with pytest.raises(AttributeError, match=advice):
        setattr(layer, name, np.ones(3))
    assert not hasattr(layer, name)


def test_a_subclass_keeps_its_own_names():
    class Scaled(layers.LayerNorm):
        def __init__(self):
            super().__init__(3)
            self.scale = 2

    assert (Scaled().scale, repr(Scaled())) == (2, "Scaled((3,))")
