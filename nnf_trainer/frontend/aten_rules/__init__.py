"""Direct rules from ATen operators to ONNX, one file a family."""

from . import (
    embeddings,
    factories,
    grouped,
    indexing,
    layers,
    logic,
    losses,
    pointwise,
    reductions,
    resizing,
    shapes,
)
from .table import AtenRule, Site, find

__all__ = [
    "AtenRule",
    "Site",
    "embeddings",
    "factories",
    "find",
    "grouped",
    "indexing",
    "layers",
    "logic",
    "losses",
    "pointwise",
    "reductions",
    "resizing",
    "shapes",
]
