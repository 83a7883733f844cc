"""This part holds the thread that owns the models, its queue, and the pair in use."""
