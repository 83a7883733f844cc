"""This part defines the transformer, once for every family and every set of kernels."""
