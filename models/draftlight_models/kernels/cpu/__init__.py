"""These int8 and int4 kernels are written in C, and built on the user's machine."""
