"""`diagnose`: `observe` gathers the evidence, `checks`, `mismatch` and `values` weigh it, and `report` shows it."""
