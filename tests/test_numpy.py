"""The NumPy interface. `test_properties.py` checks its arithmetic."""

import copy
import pickle

import numpy as np
import pytest
import torch

import normkit.torch as nk
from normkit.numpy import BatchNorm1D, BatchNorm2D, GroupNorm, InstanceNorm1D, InstanceNorm2D, LayerNorm, RMSNorm

RNG = np.random.default_rng(0)
X = RNG.normal(2, 3, (4, 3, 5, 6))
near = np.testing.assert_allclose


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_the_first_batch_sets_the_channels():
    layer, x = BatchNorm1D(), RNG.random((2, 3))
    layer.gamma = 2
    near(layer.forward(x), 2 * standardized(x, 0))
    near(layer.running_var, 0.9 + 0.1 * x.var(0, ddof=1))
    with pytest.raises(ValueError, match="expected 3 channels on axis 1, got 4"):
        layer(np.ones((2, 4)))


def test_channel_axis():
    last = np.ascontiguousarray(np.moveaxis(X, 1, -1))
    layer = BatchNorm2D(3, axis=-1)
    y = layer(last, mask=np.ones((4, 5, 6, 1), bool))
    near(y, standardized(last, (0, 1, 2)))
    assert y.flags.c_contiguous and layer.backward(last).shape == last.shape
    whole = BatchNorm2D(axis=None)
    near(whole(X), standardized(X, None))
    near(whole.running_mean, [0.1 * X.mean()])


@pytest.mark.parametrize(
    "x",
    [
        X[::-1, :, ::2],
        np.asfortranarray(X),
        X.astype(">f8"),
        np.broadcast_to(X[:1], X.shape),
        X.astype(int),
        X.tolist(),
    ],
)
def test_any_array(x):
    y = BatchNorm2D(3)(x)
    assert y.dtype == np.float64
    near(y, standardized(np.array(x, float), (0, 2, 3)), atol=1e-12)


def test_read_only_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", X)
    near(InstanceNorm2D(3)(np.load(tmp_path / "x.npy", mmap_mode="r")), standardized(X, (2, 3)))


def test_backward_uses_gamma_as_it_was():
    layer = BatchNorm2D(3)
    layer(X, activation="relu")
    wanted = layer.backward(X**2)
    layer.gamma -= 5 * layer.grad_gamma
    layer.beta = 7
    near(layer.backward(X**2), wanted)


def test_state_goes_to_pytorch_and_back():
    theirs, ours = torch.nn.BatchNorm2d(3).double(), BatchNorm2D()
    theirs(torch.tensor(X))
    ours.load_state_dict(theirs.state_dict(keep_vars=True))
    ours(X), theirs(torch.tensor(X))
    returned = torch.nn.BatchNorm2d(3).double()
    returned.load_state_dict({key: torch.tensor(values) for key, values in ours.state_dict().items()})
    torch.testing.assert_close(returned.state_dict(), theirs.state_dict())
    assert list(RMSNorm(4).state_dict()) == ["weight"] and InstanceNorm2D(3).state_dict() == {}


def test_copies_are_independent():
    layer = BatchNorm2D(3)
    layer(X)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin(X)
        assert (twin.num_batches_tracked, layer.num_batches_tracked) == (2, 1)


def test_assigned_running_statistics_are_not_written_through():
    layer, start = BatchNorm2D(3), np.zeros(3)
    layer.running_mean = start
    layer(X)
    assert not start.any() and layer.running_mean.all()


def test_empty_batch():
    layer = BatchNorm2D(3)
    assert layer(X[:0]).shape == layer.backward(X[:0]).shape == (0, 3, 5, 6)
    assert layer.grad_gamma.tolist() == [0, 0, 0] and layer.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda layer: layer(X[0]), ValueError, "expected 4D input, got 3D"),
        (lambda layer: layer(X.astype(complex)), TypeError, "got complex128"),
        (lambda layer: layer(np.ma.array(X)), TypeError, "mask="),
        (lambda layer: layer(X[:1, :, :1, :1]), ValueError, "more than 1 value"),
        (lambda layer: layer(X, residual=X[0]), ValueError, r"got \(3, 5, 6\)"),
        (lambda layer: layer(X, activation="tanh"), ValueError, "got 'tanh'"),
        (lambda layer: layer(X, activation=["relu"]), ValueError, "activation must"),
        (lambda layer: layer(X, mask=X[:, 0]), TypeError, "boolean or integer"),
        (lambda layer: layer(X, mask=X > 0), ValueError, "without its channel axis"),
        (lambda layer: layer.backward(X), RuntimeError, "forward pass first"),
        (lambda layer: setattr(layer, "gamma", np.ones(4)), ValueError, r"\(3,\), got \(4,\)"),
        (lambda layer: setattr(layer, "momentum", 2), ValueError, "got 2"),
        (lambda layer: layer.load_state_dict({"weight": 2}), ValueError, "expected the keys"),
        (
            lambda layer: layer.load_state_dict(layer.state_dict() | {"weight": 2, "running_var": [1]}),
            ValueError,
            "running_var",
        ),
        (lambda layer: GroupNorm(2, 3), ValueError, "divisible"),
        (lambda layer: GroupNorm(2)(X), ValueError, "divisible"),
        (lambda layer: LayerNorm(5)(X), ValueError, r"\[\*, 5\]"),
        (lambda layer: LayerNorm(6)(X, mask=X[:, 0] > 0), ValueError, "takes no mask"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(action, error, message):
    layer = BatchNorm2D(3)
    with pytest.raises(error, match=message):
        action(layer)
    np.testing.assert_equal(layer.state_dict(), BatchNorm2D(3).state_dict())


def test_addresses_are_those_that_numpy_reports():
    from normkit.numpy._memory import address_of

    arrays = [np.zeros(()), np.ones((3, 4))[1:, 2:], np.frombuffer(b"12345678"), np.ones(2).view(np.recarray)]
    assert list(map(address_of, arrays)) == [array.ctypes.data for array in arrays]


def test_memory_is_recycled_only_after_the_last_view_is_gone():
    layer, x = LayerNorm(257), RNG.normal(size=(259, 257))
    y = layer(x)
    address, row, wanted = y.ctypes.data, y[3, ::2], y[3, ::2].copy()
    del y
    others = [layer(-x) for _ in range(3)]
    near(row, wanted)
    del row
    assert layer(x).ctypes.data == address and address not in [other.ctypes.data for other in others]


def test_kept_passes_give_the_gradients_of_a_recurrent_network():
    rng = np.random.default_rng(0)
    start, dy, gamma = rng.normal(size=(4, 5)), rng.normal(size=(4, 5)), rng.uniform(0.5, 2, 5)
    layer, theirs = LayerNorm(5), torch.nn.LayerNorm(5, dtype=torch.float64)
    layer.gamma, theirs.weight.data = gamma, torch.tensor(gamma)
    leaf = torch.tensor(start, requires_grad=True)
    theirs(theirs(theirs(leaf))).backward(torch.tensor(dy))
    layer(dy, keep=True), layer(dy)  # a plain pass drops those kept before it
    for _ in range(2):
        state, gradient = start, dy
        for _ in range(3):
            state = layer(state, keep=True)
        for _ in range(3):
            gradient = layer.backward(gradient)
        for ours, right in [(gradient, leaf), (layer.grad_gamma, theirs.weight), (layer.grad_beta, theirs.bias)]:
            np.testing.assert_allclose(ours, right.grad, rtol=1e-10)
        with pytest.raises(RuntimeError, match="keep=True"):
            layer.backward(dy)


def test_instance_norm_without_momentum_averages_all_batches():
    batches = np.random.default_rng(0).normal(5, 2, size=(6, 4, 3, 20))
    options = {"momentum": None, "track_running_stats": True}
    layers = InstanceNorm1D(3, **options), nk.InstanceNorm1d(3, dtype=torch.float64, **options)
    for x in batches:
        layers[0](x), layers[1](torch.tensor(x))
    for layer in layers:
        np.testing.assert_allclose(layer.running_mean, batches.mean((0, 1, 3)), rtol=1e-12)
        np.testing.assert_allclose(layer.running_var, batches.var(3, ddof=1).mean((0, 1)), rtol=1e-12)
