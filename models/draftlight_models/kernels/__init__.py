"""Kernels are the operations that a network is made of, in PyTorch, for CPUs and for GPUs."""
