"""How each ATen operator is done on padded tensors. One that has no rule gets exact sizes."""

from . import indexing, layers, pointwise, reductions, shapes, top_k, windows  # noqa: F401  # they add rules
from .selections import may_size_by_values, with_sizes_read
from .table import REWRITTEN, UNKNOWN, Operation, apply

__all__ = ["REWRITTEN", "UNKNOWN", "Operation", "apply", "may_size_by_values", "with_sizes_read"]
