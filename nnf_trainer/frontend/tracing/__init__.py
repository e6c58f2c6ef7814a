"""Runs an objective on fake tensors, and records what it computes as ONNX values."""
