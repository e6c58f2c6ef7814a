"""Finds the Python values that a traced function reads, and states a fact for each."""
