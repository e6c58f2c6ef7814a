"""Support for `CausalBias`, a tensor that only describes a mask. Its module is too slow to import here."""

import contextlib
import sys
from typing import Any

from torch import Tensor

from ...support.patches import Patch
from ...support.private.dispatch import dispatch_modes, without_dispatch_modes
from ..tracing.batch import real_class


def _kind() -> Any:
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)


def _new(kind: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Makes a bias on a real, empty tensor, since a fake one could not become an instance of a subclass."""
    if not dispatch_modes():
        return Tensor.__new__(kind, *args, **kwargs)
    with without_dispatch_modes():
        return Tensor.__new__(kind)


_NEW = Patch("__new__", staticmethod(_new))


def constructible() -> contextlib.AbstractContextManager[None]:
    return _NEW.on(_kind()) if _kind() else contextlib.nullcontext()


def restored(fake: Tensor) -> Tensor:
    """The `CausalBias` behind a tensor of the batch, if it was one. A bias has its fields as its shape."""
    if (kind := real_class(fake)) is not _kind():
        return fake
    variant, queries, keys = fake.shape
    return kind(sys.modules[kind.__module__].CausalVariant(int(variant)), queries, keys)
