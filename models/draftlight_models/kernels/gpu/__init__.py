"""These kernels run quantised weights on a GPU."""
