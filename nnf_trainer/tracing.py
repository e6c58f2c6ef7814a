"""Exports an objective while watching the Python values around it."""

from typing import Any

from .binding.batches import Batch
from .binding.guards import Fact
from .binding.watch import OnModule, Watch
from .config import Config, Mode
from .errors import UnsupportedError
from .export import Exported, export


class Trace:
    """One attempt. The Python state that it changed stays changed until `watch.undo()`."""

    def __init__(self, config: Config, mode: Mode, batch: Batch, on_module: OnModule) -> None:
        self.watch = Watch(config.roots | batch.objects(), on_module)
        self._config, self._mode = config, mode
        self._attempts = 0
        self.outcome: Exported | Exception
        try:
            self.outcome = self._export(batch)
        except Exception as error:
            self.outcome = error
        except BaseException:
            self.watch.undo()
            raise
        self.causes = [*self.watch.writes(), *self.watch.refusals]

    def _export(self, batch: Batch) -> Exported:
        config, differentiates = self._config, self._mode.differentiates
        args, kwargs = batch.arguments()
        device, names, modules = config.current_device(), config.named_tensors(), config.named_modules()
        trained = config.trained() if differentiates else []
        with self.watch:
            return export(
                self._objective,
                args,
                kwargs,
                device=device,
                trained=trained,
                names=names,
                modules=modules,
                needs_loss=differentiates,
            )

    def _objective(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._attempts:  # the exporter is trying again
            self.watch.undo()
        self._attempts += 1
        return self._config.compute(self._mode, *args, **kwargs)


def trace(
    config: Config, mode: Mode, batch: Batch, on_module: OnModule
) -> tuple[Exported | Exception, list[Fact]]:
    """The objective as ONNX, or why there is none, and the facts on which that answer rests.

    A write to Python state is harmless if a second trace writes nothing more and is the same program.
    """
    first = Trace(config, mode, batch, on_module)
    if not first.causes:
        return first.outcome, first.watch.facts
    facts = [fact for fact in first.watch.facts if fact.holds()]  # eager steps will change the others
    if isinstance(first.outcome, Exported) and not first.watch.refusals and not first.watch.holds_fakes():
        second = Trace(config, mode, batch, on_module)
        if not second.causes:
            if isinstance(second.outcome, Exported) and second.outcome.model == first.outcome.model:
                return second.outcome, second.watch.facts
            facts = first.watch.facts  # only the first call is special
        second.watch.undo()
    first.watch.undo()
    others = str(first.outcome).splitlines() if isinstance(first.outcome, UnsupportedError) else []
    return UnsupportedError("\n".join(dict.fromkeys([*first.causes, *others]))), facts
