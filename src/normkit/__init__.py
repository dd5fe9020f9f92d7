"""Fast, correct normalization layers. Import `normkit.numpy` or `normkit.torch`."""

from normkit import _moved

_moved.register_modules()
