"""`convert`, `revert` and `explain`.

- `layers` says which norm layers can be taken.
- `rewrite` and `handwritten` make the fusing version of a `forward`, whose calls and additions go through a `Scope`.
- `scope` defers a norm until it sees what follows, then runs them as one. `inert` says what may run meanwhile.
- `joining` also defers convolutions and activations, for the steps of `_fusions`.
- `survey` runs that same scope without data, to find the modules that gain, and `install` switches them over.
"""
