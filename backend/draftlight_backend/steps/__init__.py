"""A step runs a network's passes. Its stages and its head are routines, each on an executor."""
