"""The back ends of `_core/backend.py`: Numba kernels, Triton kernels, and the formulas where neither can serve."""
