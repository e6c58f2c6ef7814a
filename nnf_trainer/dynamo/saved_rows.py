"""Values that are saved for a backward program which reads only their first rows."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..graph import ops
from ..graph.ir import Node, Shape, toposort
from ..schedule.limits import first_rows, needed_prefixes
from ..support.memory import in_huge_pages


class SavedRows:
    def __init__(self, stored: Sequence[Node], results: Sequence[Node], gradients: Sequence[Node]) -> None:
        needed, known = needed_prefixes(gradients, set(stored)), set(toposort(results))
        prefixes = {
            i: prefix for i, x in enumerate(stored) if (prefix := needed.get(x)) and prefix.leads(x.size)
        }
        self._prefixes = {i: prefix for i, prefix in prefixes.items() if prefix.count in known}
        self._counts = list(dict.fromkeys(prefix.count for prefix in self._prefixes.values()))
        # What the forward program is to give: the values, and then the counts.
        self.outputs = [*stored, *self._counts]
        for i, prefix in self._prefixes.items():
            self.outputs[i] = first_rows(prefix, stored[i], ops.unspecified(stored[i].dtype))

    def trimmed(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The values without the rows that hold garbage, which a hook on saved tensors must not see."""
        values = list(outputs[: len(outputs) - len(self._counts)])
        counts = dict(zip(self._counts, map(int, outputs[len(values) :])))
        for i, prefix in self._prefixes.items():
            rows = max(counts[prefix.count] - prefix.start, 0)
            values[i] = values[i].view(-1)[: rows * prefix.dim.stride]
        return values

    def is_trimmed(self, position: int) -> bool:
        return position in self._prefixes


def extended(tensor: Tensor, shape: Shape) -> Tensor:
    """A tensor of this shape that begins with these elements. It shares their memory, if that has room."""
    size = math.prod(shape)
    end = (tensor.storage_offset() + size) * tensor.element_size()
    if tensor.is_contiguous() and end <= tensor.untyped_storage().nbytes():
        return tensor.as_strided((size,), (1,)).view(shape)
    whole = in_huge_pages(tensor.new_empty(size))
    whole[: tensor.numel()].view(tensor.shape).copy_(tensor)
    return whole.view(shape)
