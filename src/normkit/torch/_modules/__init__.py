"""How a norm module runs, whether it is one of normkit's classes or a PyTorch layer that `convert` took.

- `calls` turns a layer's attributes into a call, and gives it its mask.
- `stock` makes a converted layer look as PyTorch's does, with the help of `strides` and `half`.
"""
