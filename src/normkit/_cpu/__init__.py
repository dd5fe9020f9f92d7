"""Numba kernels on raw addresses, shared by the NumPy and PyTorch layers. Start at `plan.py`."""
