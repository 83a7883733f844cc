"""This internal package finds, downloads and reads models, and holds the network and its kernels."""
