"""Joint steps: BatchNorm run with a neighbouring layer, so that a large tensor is never written, read or saved.

Each of `covariance`, `pooling`, `scaled_weights` and `branch_sum` is a `site.Fusion` and its operator.
`explain` asks the same `matches` as a running model. No rule looks at values or at a clock.
"""
