"""An emulated NVIDIA card. It executes the PTX that Triton really compiles, on CPU tensors."""
