"""`CausalBias`, a tensor that only describes a mask. Its module is slow to import, so we never do."""

import contextlib
import sys
from typing import Any

from torch import Tensor

from ...support.patches import Patch
from ...support.private.dispatch import dispatch_modes, without_dispatch_modes


def _kind() -> Any:
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)


def _new(kind: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A fake tensor could not become an instance of a subclass. Nothing reads this one's elements."""
    if not dispatch_modes():
        return Tensor.__new__(kind, *args, **kwargs)
    with without_dispatch_modes():
        return Tensor.__new__(kind)


_NEW = Patch("__new__", staticmethod(_new))


def constructible() -> contextlib.AbstractContextManager[None]:
    return _NEW.on(_kind()) if _kind() else contextlib.nullcontext()


def restored(fake: Tensor, kind: type) -> Tensor:
    """The bias that `fake` stands for, if the argument was one. A bias has its fields as its shape."""
    if kind is not _kind():
        return fake
    variant, queries, keys = fake.shape
    return kind(sys.modules[kind.__module__].CausalVariant(int(variant)), queries, keys)
