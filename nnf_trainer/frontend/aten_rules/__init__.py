"""Direct rules from ATen operators to ONNX. Importing each file adds its rules to the table."""

from . import embeddings, factories, float8, grouped, indexing, layers  # noqa: F401, I001
from . import logic, losses, pointwise, reductions, resizing, shapes  # noqa: F401
from .table import AtenRule, Site, find, opaque_call

__all__ = ["AtenRule", "Site", "find", "opaque_call"]
