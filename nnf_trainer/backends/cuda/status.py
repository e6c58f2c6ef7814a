"""How a check that fails on the device reaches the host, with no step having to wait for it."""

from collections.abc import Sequence

import torch

from ...graph.ir import Check
from ..base import Options, reported_by_device
from .gpu import Gpu
from .rewrites import INTERLOCK, STATUS


class Status:
    """A failed step changes a status, which each step copies to a mailbox on the host."""

    def __init__(self, checks: Sequence[Check], options: Options, gpu: Gpu) -> None:
        self._checks, self._gpu = checks, gpu
        with torch.inference_mode(False):
            self._status = gpu.empty(1, torch.int64).zero_().view(())
            self._mailbox = gpu.mailbox()
        self.inputs = {STATUS: self._status}
        if interlock := options.trips or options.obeys:
            self.inputs[INTERLOCK] = interlock.flag(gpu.device)
        self._tripped = self.inputs[INTERLOCK] if options.trips else None
        self._posted = self._mailbox.numpy()  # the same memory, and quicker to read
        self._reported = 0  # the status that was last raised
        self._may_have_failed = False  # whether a run with checks may still be on the device

    def for_a_dry_run(self) -> dict[str, torch.Tensor]:
        return {name: torch.zeros_like(x) if name == INTERLOCK else x for name, x in self.inputs.items()}

    def begin_run(self) -> None:
        """Raises the failure of an earlier run, if news of it has come."""
        self._raise_failure()
        self._may_have_failed = bool(self._checks)

    def post(self) -> None:
        if self._checks:
            self._mailbox.copy_(self._status, non_blocking=True)

    def wait(self) -> None:
        if self._may_have_failed:
            self._gpu.synchronize()
            self._may_have_failed = False
        self._raise_failure()

    def _raise_failure(self) -> None:
        status = self._posted.item()
        if status != self._reported:
            self._reported, check = status, self._checks[status % len(self._checks)]
            if self._tripped is not None:  # whatever was to be stopped has been, or will now not run
                self._tripped.zero_()
            late = "on a GPU this is reported late; the step that met it changed nothing"
            raise reported_by_device(check.error(f"{check.message} ({late})"))
