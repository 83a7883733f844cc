"""The operations a network is made of, in PyTorch and as native CPU kernels."""
