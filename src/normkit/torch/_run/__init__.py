"""From a described call to its result. Start at `dispatch.py`."""
