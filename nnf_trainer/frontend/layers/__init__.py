"""Torch layers that the tracer must see whole, before torch picks a kernel for them."""
