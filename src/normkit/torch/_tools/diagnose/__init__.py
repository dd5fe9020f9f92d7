"""`diagnose`: `observe` gathers the evidence, `checks` weighs it, and `report` shows it."""
