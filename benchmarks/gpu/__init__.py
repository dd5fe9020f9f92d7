"""`make gpu`: from a few minutes of a card to a tuning table and a table of results. Start at `__main__.py`."""
