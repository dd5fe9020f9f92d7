"""`convert`, `revert` and `explain`.

- `layers` says which of PyTorch's norms can be taken. `recognition` and `foreign` take others by what they compute.
- `rewrite`, with `liveness` and `wrappers`, and `handwritten` make the fusing version of a `forward`.
- `scope` defers a norm until it sees what follows, then runs them as one. `fitting` says which operands suit.
- `deferring` runs what is deferred before any unknown code, and `inert` and `known` say what is not unknown.
- `joining` also defers convolutions and activations, for the steps of `_fusions`.
- `compiling` and `tracing` are the scopes that `torch.compile` traces.
- `survey` runs that same scope without data, to find the modules that gain, and `install` switches them over.
"""
