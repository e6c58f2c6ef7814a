"""Finds what a traced function writes to Python values, undoes it, and repeats it after each run."""
