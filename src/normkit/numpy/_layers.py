"""The NumPy layers. Each says only which norm it is."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from normkit._core.settings import Norm, check_count, check_groups, check_renorm_has_running, check_training_eps
from normkit.numpy._base import Fused, Layer


def _channel_shape(channels: int | None) -> tuple[int] | None:
    if channels is None:
        return None
    check_count("channels", channels)
    return (int(channels),)


def _state(affine: bool, running: bool = False) -> tuple[str, ...]:
    return ("gamma", "beta") * bool(affine) + ("running_mean", "running_var") * bool(running)


def _trailing_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    for size in sizes or (None,):
        check_count("each size in shape", size)
    return tuple(map(int, sizes))


def _require_channel_axis(layer: Layer) -> None:
    if layer.axis is None:
        raise ValueError(f"{type(layer).__name__} needs a channel axis; axis=None is for BatchNorm only")


class _BatchNorm(Layer):
    def __init__(
        self,
        channels: int | None = None,
        *,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        axis: int | None = 1,
        unbiased_running_var: bool = True,
        ghost_size: int | None = None,
        renorm: tuple[float, float] | None = None,
        allow_single: bool = False,
    ) -> None:
        super().__init__(_channel_shape(1 if axis is None else channels), _state(affine, track_running_stats), axis)
        self.momentum, self.eps = momentum, eps
        self.unbiased_running_var = unbiased_running_var
        self.ghost_size, self.renorm, self.allow_single = ghost_size, renorm, allow_single
        check_renorm_has_running(renorm, track_running_stats)

    def _norm(self, dtype: np.dtype, activation: str | None, negative_slope: float) -> Norm:
        tracks = self.running_mean is not None
        check_renorm_has_running(self.renorm, tracks)
        if tracks and not self.training:
            return Norm("batch", self.eps, activation, negative_slope, from_running=True)
        check_training_eps(self.eps)
        return Norm(
            kind="batch",
            eps=self.eps,
            activation=activation,
            negative_slope=negative_slope,
            unbiased=self.unbiased_running_var,
            ghost_size=self.ghost_size,
            allow_single=self.allow_single,
        )


class BatchNorm1D(_BatchNorm):
    """Statistics per channel, over the batch and positions of (N, C) or (N, C, L)."""

    _ranks = (2, 3)


class BatchNorm2D(_BatchNorm):
    """Statistics per channel, over the batch and positions of (N, C, H, W)."""

    _ranks = (4,)


class BatchNorm3D(_BatchNorm):
    """Statistics per channel, over the batch and positions of (N, C, D, H, W)."""

    _ranks = (5,)


class _InstanceNorm(Layer):
    def __init__(
        self,
        channels: int | None = None,
        *,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
        affine: bool = False,
        track_running_stats: bool = False,
        axis: int = 1,
    ) -> None:
        super().__init__(_channel_shape(channels), _state(affine, track_running_stats), axis)
        _require_channel_axis(self)
        self.momentum, self.eps = momentum, eps

    def _norm(self, dtype: np.dtype, activation: str | None, negative_slope: float) -> Norm:
        given = self.running_mean is not None and not self.training
        return Norm("instance", self.eps, activation, negative_slope, from_running=given)


class InstanceNorm1D(_InstanceNorm):
    """Statistics per sample and channel, over the positions of (N, C, L)."""

    _ranks = (3,)


class InstanceNorm2D(_InstanceNorm):
    """Statistics per sample and channel, over the positions of (N, C, H, W)."""

    _ranks = (4,)


class InstanceNorm3D(_InstanceNorm):
    """Statistics per sample and channel, over the positions of (N, C, D, H, W)."""

    _ranks = (5,)


class GroupNorm(Layer):
    """Statistics per sample and group of channels, over those channels and all positions."""

    def __init__(
        self, groups: int, channels: int | None = None, *, eps: float = 1e-5, affine: bool = True, axis: int = 1
    ) -> None:
        super().__init__(_channel_shape(channels), _state(affine), axis)
        _require_channel_axis(self)
        check_groups(groups, channels or 0)
        self.groups, self.eps = groups, eps

    def _check_channels(self, channels: int) -> None:
        check_groups(self.groups, channels)

    def _norm(self, dtype: np.dtype, activation: str | None, negative_slope: float) -> Norm:
        check_groups(self.groups, self._shape[0] if self._shape else 0)
        return Norm("group", self.eps, activation, negative_slope, groups=self.groups)


class _Trailing(Layer):
    def add_norm(self, x: ArrayLike, shortcut: ArrayLike, **fused: Unpack[Fused]) -> tuple[np.ndarray, np.ndarray]:
        """The norm of x + shortcut, and that sum. `backward` reads the sum again, so do not change it."""
        if shortcut is None:
            raise TypeError("shortcut must be an array, got None; without one, call forward")
        y = self._forward(x, shortcut, **fused)
        assert self._latest is not None and self._latest.total is not None
        return y, self._latest.total


class LayerNorm(_Trailing):
    """Statistics over the trailing axes, whose sizes are `shape`."""

    def __init__(self, shape: int | Sequence[int], *, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(_trailing_shape(shape), _state(affine), axis=1)
        self.eps = eps

    def _norm(self, dtype: np.dtype, activation: str | None, negative_slope: float) -> Norm:
        return Norm("layer", self.eps, activation, negative_slope, shape=self._shape or ())


class RMSNorm(_Trailing):
    """Divides by the root mean square over the trailing axes. It has no beta.

    `eps=None` is the machine epsilon of the arithmetic: float32's, or float64's.
    """

    def __init__(self, shape: int | Sequence[int], *, eps: float | None = None, affine: bool = True) -> None:
        super().__init__(_trailing_shape(shape), _state(affine)[:1], axis=1)
        self.eps = eps

    def _norm(self, dtype: np.dtype, activation: str | None, negative_slope: float) -> Norm:
        eps = float(np.finfo(np.promote_types(dtype, np.float32)).eps) if self.eps is None else self.eps
        return Norm("rms", eps, activation, negative_slope, shape=self._shape or ())
