"""This part reads a model's tensors from disk into a network."""
