"""The Python numbers among a piece's arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..frontend.exporter import Exported
from ..frontend.scalars.formulas import with_formulas
from .recording import running_positions


class Scalars:
    """Some are baked in. The others are inputs, as are the formulas that Python computed from them."""

    def __init__(self, exported: Exported, args: Sequence[Any]) -> None:
        self._script, self._fed = exported.script, list(exported.fed.values())
        running = running_positions(args)
        self._baked = [(i, x) for i, x in enumerate(args) if not isinstance(x, Tensor) and i not in running]

    def values(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """The value at each position, if any is needed. None if these numbers need another trace."""
        for position, value in self._baked:
            if args[position] != value:
                return None
        try:
            return with_formulas(args, self._script) if self._script else ()
        except Exception:  # an assumption fails, or arithmetic that will fail in eager PyTorch too
            return None

    def inputs(self, values: Any) -> list[Tensor]:
        numbers = [values[position] for position in self._fed]
        dtypes = [torch.float64 if isinstance(x, float) else torch.int64 for x in numbers]
        return [torch.full((), x, dtype=dtype, device="cpu") for x, dtype in zip(numbers, dtypes)]
