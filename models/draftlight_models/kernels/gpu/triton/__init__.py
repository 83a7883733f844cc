"""These are our own GPU kernels. They are written in Triton, which is imported only where it is used."""

PREFILL_ROWS = 1024  # each chunk of a prompt dequantises the weights once
