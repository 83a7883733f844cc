"""A step is one way to run a pass: as a native replay, in eager PyTorch, or in fixed shapes."""
