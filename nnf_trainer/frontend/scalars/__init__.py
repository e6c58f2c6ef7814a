"""Python numbers in a trace: those that change between calls, and those that come from tensors."""
