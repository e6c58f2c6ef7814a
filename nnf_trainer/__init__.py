"""A training compiler for PyTorch."""
