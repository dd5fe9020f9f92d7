"""How a NumPy layer prints, and what it says to the names that PyTorch and Keras use."""

import inspect
from typing import Any

# Assigning one of these would make a new attribute, which nothing reads.
_OUR_NAME = {
    "weight": "gamma",
    "scale": "gamma",
    "bias": "beta",
    "weight_grad": "grad_gamma",
    "grad_weight": "grad_gamma",
    "bias_grad": "grad_beta",
    "grad_bias": "grad_beta",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "running_variance": "running_var",
    "epsilon": "eps",
    "num_groups": "groups",
}
_CONSTRUCTOR_ONLY = {
    "affine": "affine",
    "elementwise_affine": "affine",
    "track_running_stats": "track_running_stats",
    "num_features": "channels",
    "num_channels": "channels",
    "normalized_shape": "shape",
}


class Naming:
    """For a layer that keeps its constructor's arguments as attributes, or in `_shape` and `_state`."""

    _shape: tuple[int, ...] | None
    _state: tuple[str, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        # A user's subclass may have attributes of its own by any name.
        if (name in _OUR_NAME or name in _CONSTRUCTOR_ONLY) and kind.__module__.startswith("normkit."):
            if name in _OUR_NAME:
                raise AttributeError(f"{kind.__name__} has no {name}; assign to {_OUR_NAME[name]}")
            raise AttributeError(f"{name} cannot be assigned; build a new layer with {_CONSTRUCTOR_ONLY[name]}=")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        """The constructor's call, without the keywords that are at their defaults."""
        values = {
            "channels": self._shape and self._shape[0],
            "shape": self._shape,
            "affine": "gamma" in self._state,
            "track_running_stats": "running_mean" in self._state,
        }
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("normkit."))
        arguments = []
        for name, parameter in inspect.signature(ours).parameters.items():
            value = values[name] if name in values else getattr(self, name, parameter.default)
            if value is not parameter.default and not (isinstance(value, int | float) and value == parameter.default):
                arguments.append(f"{name}={value!r}" if parameter.kind is parameter.KEYWORD_ONLY else repr(value))
        return f"{type(self).__name__}({', '.join(arguments)})"
