"""Traces sizes that change, so that everything after the front end can go on assuming fixed ones.

A changing axis has a fixed *capacity*, and an *extent* that is known when the step runs. The objective is
given tensors of their capacities, and is told their extents. What lies between the two is *padding*.

Padding holds garbage, which may be NaN, and so does its gradient. An operator that reads along such an axis,
in the forward or the backward pass, first masks it: it selects a harmless value there.
"""
