"""Finds a private name of torch, or notes that it is gone."""

import pkgutil
from typing import Any

import torch

MISSING: list[str] = []


class _Gone:
    """Takes the place of a missing name. It can be subclassed and named in `isinstance`, but not called."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise AttributeError(complaint())


def lookup(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)
        return _Gone


def require(owner: str, *attributes: str) -> None:
    """Notes which of these attributes `owner` lacks, for code that reads them from its instances."""
    for attribute in attributes:
        lookup(f"{owner}.{attribute}")


def complaint(*others: str) -> str | None:
    """Why nothing can be compiled with this torch, if it lacks one of our names or there are `others`."""
    missing = [*MISSING, *others]
    if not missing:
        return None
    return (
        f"torch {torch.__version__} has no {', '.join(missing)}. Upgrade nnf_trainer, or use an older torch"
    )
