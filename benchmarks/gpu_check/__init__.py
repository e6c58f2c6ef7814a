"""Checks the CUDA back end on a real GPU, and races it against its peers: `make gpu-check`."""
