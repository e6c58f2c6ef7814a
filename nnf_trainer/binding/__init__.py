"""What ties a compiled step to the Python objects that it was compiled from."""
