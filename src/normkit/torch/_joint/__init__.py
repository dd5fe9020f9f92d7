"""Steps that join BatchNorm with a neighbouring layer, so that a large tensor is never written, read or saved.

- `rules` decides when each runs.
- `covariance`, `pooling`, `frozen` and `branch` are the steps.
- `shared` has what they have in common, and `cpu` hands their tensors to the CPU kernels.
"""
