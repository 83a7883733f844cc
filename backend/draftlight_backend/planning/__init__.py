"""Planning chooses the backend, the precision and the context for a pair, from the memory that it needs."""
