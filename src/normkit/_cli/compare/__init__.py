"""`normkit compare`: `study` plans the runs, `training` makes one, and `results` shows them."""
