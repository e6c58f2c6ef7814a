"""From PyTorch to ONNX, and from ONNX to the graph."""
