"""The engine: a Python function, its compiled programs, and when to make another."""
