"""Finds tensors that are changed behind autograd's back, after it has saved them for a backward pass.

Our gradients use the values that the forward pass saw. Eager PyTorch would use the new ones, or raise.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...support import trees
from ...support.private.autograd import clock, made_at, saved_slots
from ...support.private.dispatch import storage_id
from ..tracing import frames
from ..tracing.captures import Captures
from ..tracing.rebinding import Rebindings

GradFn = Any


def ancestors(*roots: GradFn) -> Iterator[GradFn]:
    """The nodes, and every node that they send gradients to."""
    seen, frontier = set(roots), list(roots)
    while frontier:
        yield (node := frontier.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                frontier.append(parent)


def slots_of(node: GradFn) -> list[Any]:
    """Each has the `data` of one saved tensor, which is whatever a hook packed if it has an `unpack_hook`."""
    return [slot for slot in trees.flatten(saved_slots(node))[0] if slot is not None]


class HiddenWrites:
    def __init__(self, captures: Captures, rebindings: Rebindings) -> None:
        self._captures, self._rebindings = captures, rebindings
        self._last: dict[int, tuple[int, str]] = {}  # by storage: autograd's clock, and the source line

    def note(self, fake: Tensor, by_newest_node: bool) -> None:
        """Notes a write. One `by_newest_node` is dated before that node, which expects to find it."""
        self._last[storage_id(fake)] = clock() - by_newest_node, frames.user_line()

    def conflicts(self, loss: Tensor) -> Iterator[str]:
        if loss.grad_fn is None or not (self._last or self._rebindings):
            return
        for node in ancestors(loss.grad_fn):
            for tensor in _saved(node):
                written_at, line = self._last.get(storage_id(self._captures.fake_if_any(tensor)), (0, ""))
                if written_at > made_at(node):
                    yield f"a tensor is overwritten after it was saved for the backward pass ({line})"
                if moved := self._rebindings.moved_after(tensor, made_at(node)):
                    yield f"a tensor's .data is replaced after it was saved for the backward pass ({moved})"


def _saved(node: GradFn) -> list[Tensor]:
    if isinstance(node, BackwardCFunction) and not hasattr(node, "is_fused_layer"):
        return []  # a user's own backward is traced last, so it sees the new values too
    return trees.tensors_in([slot.data for slot in slots_of(node) if slot.unpack_hook is None])
