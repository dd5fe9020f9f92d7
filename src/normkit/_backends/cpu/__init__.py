"""Numba kernels. Start at `plan.py`."""
