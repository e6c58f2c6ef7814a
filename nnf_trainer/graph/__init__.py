"""The tensor graph: its nodes, gradients, rewrites and reference interpreter."""
