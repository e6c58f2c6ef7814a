"""Exports an objective while watching the Python values around it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .binding.batches import Batch
from .binding.guards import Fact
from .binding.watch import Watch
from .config import Config, Mode
from .errors import UnsupportedError
from .export import Exported, export


class Trace:
    """One attempt. The Python state that it changed stays changed until `watch.undo()`."""

    def __init__(
        self, config: Config, mode: Mode, batch: Batch, on_module: Callable[[torch.nn.Module], None]
    ) -> None:
        self.watch = Watch(config.roots | batch.objects(), on_module)
        self.exported: Exported | None = None
        self.error: Exception | None = None
        args, kwargs = batch.arguments()
        try:
            with self.watch:
                self.exported = export(
                    functools.partial(self._objective, config, mode),
                    args,
                    kwargs,
                    device=config.current_device(),
                    trained=config.trained() if mode.differentiates else (),
                    names=config.named_tensors(),
                    modules=config.named_modules(),
                    needs_loss=mode.differentiates,
                )
        except Exception as error:
            self.error = error
        except BaseException:
            self.watch.undo()
            raise
        self.writes = self.watch.writes()

    def _objective(self, config: Config, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        self.watch.undo()  # the exporter may try again
        return config.compute(mode, *args, **kwargs)


def trace(
    config: Config, mode: Mode, batch: Batch, on_module: Callable[[torch.nn.Module], None]
) -> tuple[Exported | Exception, list[Fact]]:
    """The objective as ONNX, or why there is none, and the facts on which that answer rests.

    A write to Python state is harmless if a second trace writes nothing more and is the same program.
    """
    first = Trace(config, mode, batch, on_module)
    causes = [*first.writes, *first.watch.impure]
    if not causes:
        return first.exported or first.error, first.watch.facts
    facts = [fact for fact in first.watch.facts if fact.holds()]  # eager steps will change the others
    if first.exported and not first.watch.impure and not first.watch.holds_fakes():
        second = Trace(config, mode, batch, on_module)
        if not second.writes:
            if second.exported and second.exported.model == first.exported.model:
                return second.exported, second.watch.facts
            facts = first.watch.facts  # only the first call is special
        second.watch.undo()
    first.watch.undo()
    if isinstance(first.error, UnsupportedError):
        causes.append(str(first.error))
    return UnsupportedError("\n".join(causes)), facts
