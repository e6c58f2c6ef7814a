"""Finds the Python values that a trace read and wrote, and checks that the trace is still valid."""
