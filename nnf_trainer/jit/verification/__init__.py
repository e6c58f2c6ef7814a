"""Compares a program with eager PyTorch, when it is new and now and then after that."""
