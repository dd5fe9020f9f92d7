"""Fast, correct normalization layers. Import `normkit.numpy` or `normkit.torch`."""
