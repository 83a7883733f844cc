"""This part times the decoder and describes the machine, for `bench` and `doctor`."""
