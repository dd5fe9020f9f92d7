"""What all NumPy layers share: state, input checks, and the way to and from memory order."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from normkit._core import modulation, settings
from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.call import Call, Gradients, Modulation
from normkit._core.settings import Norm
from normkit._core.shape_checks import check_mask_shape, check_trailing_shape, check_values_per_statistic
from normkit.numpy import _modulation
from normkit.numpy._modulation import AllGradients, Backward
from normkit.numpy._naming import Naming

# Attribute, PyTorch's key for it, and its starting value.
_STATE = {
    "gamma": ("weight", 1.0),
    "beta": ("bias", 0.0),
    "running_mean": ("running_mean", 0.0),
    "running_var": ("running_var", 1.0),
}
_WRITTEN = ("running_mean", "running_var")
_COUNTER = "num_batches_tracked"


def _numbers(name: str, value: Any) -> np.ndarray:
    """A real array. Floats keep their type, and the rest become float64."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass its data, and mask=")
    if hasattr(value, "detach"):  # a tensor, which may need gradients or be bfloat16
        value = value.detach()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    array = np.asarray(value)
    if array.dtype.kind in "iub":
        return array.astype(np.float64)
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise TypeError(f"{name} must hold float16, float32, float64 or integers, got {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _flags(mask: ArrayLike) -> np.ndarray:
    array = np.asarray(mask)
    if array.dtype.kind not in "iub":
        raise TypeError(f"mask must be boolean or integer 0/1, got {array.dtype}; compare it first, as in mask > 0")
    if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"an integer mask may hold only 0 and 1, got values from {array.min()} to {array.max()}")
    return array.astype(bool)


class Fused(TypedDict, total=False):
    activation: str | None
    negative_slope: ArrayLike
    scale: ArrayLike | None
    shift: ArrayLike | None
    residual: ArrayLike | None
    mask: ArrayLike | None
    keep: bool


class _Forward(NamedTuple):
    """What `backward` needs."""

    shape: tuple[int, ...]
    backward: Backward
    # Of scale, shift and slope: as each was given, and as it met the input.
    shapes: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    total: np.ndarray | None
    is_kept: bool


def _of_nothing(call: Call[np.ndarray]) -> Backward:
    """For an empty input."""
    arrays, zeros = (call.x, call.weight, call.bias, call.residual), np.zeros_like(call.x)
    found = Gradients[Any](*(None if array is None else np.zeros_like(array) for array in arrays))
    return lambda dy, dtotal: AllGradients(found, zeros, zeros, zeros)


class Layer(Naming):
    """A normalization layer. See `forward` and `backward`."""

    gamma: Any
    beta: Any
    running_mean: Any
    running_var: Any
    momentum: float | None
    renorm: tuple[float, float] | None = None
    grad_scale: np.ndarray | None = None
    grad_shift: np.ndarray | None = None
    grad_negative_slope: np.ndarray | None = None
    _earlier: tuple[_Forward, ...] = ()  # kept passes before the latest
    _adds_up = False  # a later kept pass has had its backward
    _ranks: ClassVar[tuple[int, ...]] = ()  # of the inputs that it takes; empty for any

    def __init__(self, shape: tuple[int, ...] | None, state: tuple[str, ...], axis: int | None) -> None:
        if axis is not None and (not isinstance(axis, int | np.integer) or axis == 0):
            raise ValueError(f"axis names the channel axis, and axis 0 is the batch; got {axis!r}")
        self.axis = axis
        self.training = True
        self.grad_gamma: np.ndarray | None = None
        self.grad_beta: np.ndarray | None = None
        self.grad_residual: np.ndarray | None = None
        self._shape = shape  # of gamma; None until a batch or an assignment tells it
        self._state = state
        self._counter = np.zeros((), np.int64)
        self._latest: _Forward | None = None
        for name, (_, start) in _STATE.items():
            setattr(self, name, start if name in state else None)

    def _norm(self, dtype: np.dtype, activation: str | None, negative_slope: float) -> Norm:
        raise NotImplementedError

    def _check_channels(self, channels: int) -> None:
        """Refuse a channel count that this layer cannot take on."""

    # State

    @property
    def num_batches_tracked(self) -> int:
        return int(self._counter)

    @num_batches_tracked.setter
    def num_batches_tracked(self, count: int) -> None:
        settings.check_count(_COUNTER, count, least=0)
        self._counter[...] = count

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STATE:
            value = self._as_state(name, value, self._shape)
            if value is not None and value.ndim:
                self._take_shape(value.shape)
        elif name in settings.ATTRIBUTE_CHECKS and value is not None:
            settings.ATTRIBUTE_CHECKS[name](value)
        super().__setattr__(name, value)

    def _as_state(self, name: str, value: Any, shape: tuple[int, ...] | None) -> np.ndarray | None:
        if name not in self._state:
            if value is not None:
                raise ValueError(f"this {type(self).__name__} has no {name}, only {self._state or 'no state'}")
            return None
        array = _numbers(name, value)
        if array.ndim == 0:
            return np.full(shape or (), array, np.float64)
        if array.shape != (shape or (array.size,)):
            expected = shape or "(channels,)"
            raise ValueError(f"{name} must be a scalar or have shape {expected}, got {array.shape}")
        # A caller's own gamma stays theirs to update. The running statistics are written to, so are ours.
        shared = name in ("gamma", "beta") and isinstance(value, np.ndarray) and array.flags.writeable
        return array if shared or array is self.__dict__.get(name) else np.array(array, np.float64, order="C")

    def _take_shape(self, shape: tuple[int, ...]) -> None:
        if self._shape is None:
            self._check_channels(shape[0])
            self._shape = shape
            for name in self._state:
                setattr(self, name, getattr(self, name))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the state, under PyTorch's keys."""
        if self._shape is None and self._state:
            raise RuntimeError("the number of channels is not known yet; pass it, or call forward first")
        state = {_STATE[name][0]: getattr(self, name).copy() for name in self._state}
        return state | ({_COUNTER: self._counter.copy()} if "running_mean" in self._state else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take arrays or CPU tensors under PyTorch's keys. On an error nothing changes."""
        names = {_STATE[name][0]: name for name in self._state}
        if set(state) - ({_COUNTER} if "running_mean" in self._state else set()) != set(names):
            raise ValueError(f"expected the keys {sorted(names)}, got {sorted(state)}")
        shape, arrays = self._shape, {}
        for key, name in names.items():
            arrays[name] = array = np.array(self._as_state(name, state[key], shape), np.float64)
            shape = shape or array.shape or None
        count = int(state.get(_COUNTER, 0))
        settings.check_count(_COUNTER, count, least=0)
        for name, array in arrays.items():
            setattr(self, name, array)
        self.num_batches_tracked = count

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_latest": None, "_earlier": (), "_adds_up": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Kernels write to the counter, which a memory map may have made read-only.
        self.__dict__.update(state, _counter=np.array(state["_counter"], np.int64).reshape(()))

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    # Passes

    def _channels_first(self, array: np.ndarray) -> np.ndarray:
        if self.axis == 1:
            return array
        return array[:, None] if self.axis is None else np.moveaxis(array, self.axis, 1)

    def _checked_shape(self, norm: Norm, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of gamma that an input of this shape calls for."""
        if norm.trailing:
            check_trailing_shape(norm, shape, ValueError)
            return norm.shape
        rank = len(shape)
        if rank not in self._ranks if self._ranks else rank < 2:
            expected = " or ".join(f"{rank}D" for rank in self._ranks) or "at least 2D"
            raise ValueError(f"{type(self).__name__} expected {expected} input, got {rank}D input of shape {shape}")
        if self.axis is None:
            return (1,)
        if not -rank < self.axis < rank:
            raise ValueError(f"axis={self.axis} is not a channel axis of an input of shape {shape}")
        channels = shape[self.axis]
        if self._shape is None:
            self._check_channels(channels)
        elif (channels,) != self._shape:
            raise ValueError(
                f"expected {self._shape[0]} channels on axis {self.axis}, got {channels} in an input of shape "
                f"{shape}. For channels last, make the layer with axis=-1"
            )
        return (channels,)

    def forward(self, x: ArrayLike, **fused: Unpack[Fused]) -> np.ndarray:
        """activation((gamma * x_hat + beta) * (1 + scale) + shift + residual), leaving out where `mask` is False."""
        return self._forward(x, None, **fused)

    def _forward(
        self,
        x: ArrayLike,
        shortcut: ArrayLike | None,
        /,
        *,
        activation: str | None = None,
        negative_slope: Any = DEFAULT_SLOPE,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        keep: bool = False,
    ) -> np.ndarray:
        slope = None
        if activation == "prelu" and not isinstance(negative_slope, float | int):
            slope, negative_slope = _numbers("negative_slope", negative_slope), DEFAULT_SLOPE
        if activation is not None:
            settings.check_activation(activation, negative_slope, has_slope=slope is not None)
        given = _numbers("x", x)
        norm = self._norm(given.dtype, activation, negative_slope)
        parameter_shape = self._checked_shape(norm, given.shape)
        x = self._channels_first(given)
        residual = None if residual is None else self._like_input("residual", residual, given.shape)
        shortcut = None if shortcut is None else self._like_input("shortcut", shortcut, given.shape)
        shapes, broadcast = {}, {}
        if scale is not None or shift is not None or slope is not None:
            for name, values in {"scale": scale, "shift": shift, "negative_slope": slope}.items():
                if values is not None:
                    array = _numbers(name, values)
                    broadcast[name] = self._broadcastable(name, array, given.shape)
                    shapes[name] = array.shape, broadcast[name].shape
        if mask is not None:
            mask = _flags(mask)
            mask = self._channels_first(mask) if mask.ndim == given.ndim else mask
            check_mask_shape(norm, x.shape, mask.shape)
            mask = mask.reshape(len(x), 1, *x.shape[2:])
        empty = x.size == 0
        if not empty and self._shape is None:
            check_values_per_statistic(norm, x.shape, mask is not None)
        self._take_shape(parameter_shape)
        call = self._describe(norm, x, residual, mask)
        call.shortcut, call.slope = shortcut, broadcast.get("negative_slope")
        if scale is not None or shift is not None:
            factor = (
                None if scale is None else np.add(broadcast["scale"], 1, dtype=np.promote_types(x.dtype, np.float32))
            )
            call.modulation = Modulation(factor, broadcast.get("shift"))
        if shortcut is not None and (empty or x.shape[-1] == 1):  # which no kernel adds
            call.x, call.shortcut = (x + shortcut).astype(x.dtype), None
            call.total = call.x
        total = call.total
        y, backward = (np.zeros_like(x), _of_nothing(call)) if empty else _modulation.run(call)
        latest = _Forward(given.shape, backward, shapes, call.total if total is None else total, keep)
        earlier = (*self._earlier, self._latest) if keep and self._latest and self._latest.is_kept else ()
        vars(self).update(_latest=latest, _earlier=earlier, _adds_up=False)
        return self._as_given(y)

    def _like_input(self, name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        array = _numbers(name, values)
        if array.shape != shape:
            raise ValueError(f"{name} must have the input's shape {shape}, got {array.shape}")
        return self._channels_first(array)

    def _broadcastable(self, name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """With the rank and the order of axes that the input has inside."""
        if name != "negative_slope":
            modulation.check_modulation(shape, **{name: array})
            return self._channels_first(array.reshape((1,) * (len(shape) - array.ndim) + array.shape))
        inside = self._channels_first(np.broadcast_to(0, shape)).shape
        modulation.check_slope(inside, array.shape)
        return modulation.along_channels(array, len(inside))[None]

    def _describe(self, norm: Norm, x: np.ndarray, residual: np.ndarray | None, mask: Any) -> Call[np.ndarray]:
        for name in self._state:
            array = getattr(self, name)
            # Loading from a memory map, or resizing in place, goes past `__setattr__`.
            unfit = type(array) is not np.ndarray or array.shape != self._shape
            if unfit or (name in _WRITTEN and not (array.dtype == np.float64 and array.flags.carray)):
                setattr(self, name, np.array(array))
        call = Call(norm, x, self.gamma, self.beta, residual, mask)
        if self.running_mean is not None:
            settings.check_momentum(self.momentum)
            call.running_mean, call.running_var, call.updates = self.running_mean, self.running_var, self.training
            # As in PyTorch, instance norm counts no batches, unless their average needs it.
            call.counter = self._counter if norm.kind == "batch" or self.momentum is None else None
            call.momentum = self.momentum
            call.renorm = self.renorm if self.training else None
        return call

    def __call__(self, x: ArrayLike, **fused: Unpack[Fused]) -> np.ndarray:
        return self.forward(x, **fused)

    def _as_given(self, array: np.ndarray) -> np.ndarray:
        if self.axis == 1:
            return array
        return array[:, 0] if self.axis is None else np.moveaxis(array, 1, self.axis)

    def backward(self, dy: ArrayLike, dtotal: ArrayLike | None = None) -> np.ndarray:
        """dx for the latest forward pass. Also sets the `grad_*` attributes.

        After `add_norm`, `dtotal` is the sum's own gradient, and dx is the shortcut's too. Passes made with
        `keep=True` are taken newest first, once each, and gamma's and beta's gradients add up over them.
        """
        if self._latest is None:
            raise RuntimeError(
                "backward needs a forward pass first: call forward(x), with keep=True to use the layer again"
            )
        shape, backward, shapes, total, is_kept = self._latest
        dy = _numbers("dy", dy)
        if dy.shape != shape:
            raise ValueError(f"dy must have the shape of the latest output, {shape}; got {dy.shape}")
        if dtotal is not None and total is None:
            raise ValueError("dtotal is the gradient of add_norm's sum, but the latest pass was a plain forward")
        dtotal = None if dtotal is None else self._like_input("dtotal", dtotal, shape)
        in_kernel = dtotal is not None and shape[-1] > 1
        gradients, *broadcast = backward(self._channels_first(dy), dtotal if in_kernel else None)
        found = {"gamma": gradients.weight, "beta": gradients.bias}
        found["residual"] = None if gradients.residual is None else self._as_given(gradients.residual)
        for name, values in zip(("scale", "shift", "negative_slope"), broadcast, strict=True):
            found[name] = self._summed(name, values, *shapes[name]) if name in shapes else None
        if self._adds_up:
            for name in ("gamma", "beta"):
                found[name] = None if found[name] is None else found[name] + getattr(self, f"grad_{name}")
        vars(self).update({f"grad_{name}": values for name, values in found.items()})
        if is_kept:
            *earlier, latest = self._earlier or (None,)
            vars(self).update(_latest=latest, _earlier=tuple(earlier), _adds_up=True)
        return self._as_given(gradients.x if dtotal is None or in_kernel else gradients.x + dtotal)

    def _summed(self, name: str, values: Any, given: tuple[int, ...], inside: tuple[int, ...]) -> np.ndarray:
        summed = _modulation.summed_to(inside, values)
        return (summed if name == "negative_slope" else self._as_given(summed)).reshape(given)
