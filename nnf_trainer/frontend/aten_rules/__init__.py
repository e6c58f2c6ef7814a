"""Direct rules from ATen operators to ONNX, one file a family."""

from . import (
    embeddings,
    factories,
    float8,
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
    "float8",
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
