"""This part runs one model over its cache, on the fastest path that has passed its check."""
