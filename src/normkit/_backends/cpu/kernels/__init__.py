"""Compiled code. `entry.py` has the norms' two kernels, and `pointwise.py` and `pooling.py` the joint steps'."""
