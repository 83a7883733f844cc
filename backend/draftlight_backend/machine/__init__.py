"""This part knows the devices, threads and memory at hand, and what fits them."""
