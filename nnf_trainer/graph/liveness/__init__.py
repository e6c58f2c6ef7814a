"""Computes only the rows that a result depends on, where a mask says at run time which those are.

`needs.py` finds the live rows of each value in the forward graph, and `packing.py` gathers them to the front.
The new graph has static shapes and ordinary ops, so its gradient is packed too, and any engine can run it. It
selects zeros past the last live row, from which `schedule/limits.py` learns where loops may stop.

Each live element is computed from the same elements as before, so results and random draws keep their values.
As with `pruning.py`, a NaN or infinity in a dead row stays out of them, where PyTorch multiplies it by zero.
"""
