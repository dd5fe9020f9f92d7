"""`recalibrate`: `passes` measures the new statistics, and `api` chooses, writes and reports them."""
