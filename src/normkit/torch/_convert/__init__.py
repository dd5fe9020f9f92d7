"""`convert`, `revert` and `explain`.

- `swap` gives each norm layer normkit's class.
- `rewrite` makes a version of a `forward` whose calls and additions go through a `Scope`.
- `scope` holds a norm back until it sees what follows, then runs them as one.
- `joining` also holds convolutions and activations back, for the steps of `_joint`.
- `survey` follows that without data, to find the modules that gain, and `install` switches them over.
"""
