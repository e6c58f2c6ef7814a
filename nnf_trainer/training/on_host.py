"""What eager PyTorch wants on the host, though the Trainer has moved it to a GPU."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..binding.optimizers import Optimizers
from ..graph.optimizers import COUNTER, RULES
from ..support.private.dispatch import PACK_SEQUENCES


class LengthsOnHost(TorchFunctionMode):
    """Lets `pack_padded_sequence` take lengths that came with the batch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is PACK_SEQUENCES:
            args = (args[0], args[1].cpu(), *args[2:])
        return function(*args, **kwargs or {})


def return_counters(optimizers: Optimizers) -> None:
    """Programs keep step counts on the device. There the optimizer would wait for each one, at every step."""
    for optimizer, group in optimizers.groups():
        if type(optimizer) in RULES and not (group.get("fused") or group.get("capturable")):
            for parameter in group["params"]:
                counter = optimizer.state.get(parameter, {}).get(COUNTER)
                if isinstance(counter, torch.Tensor) and not counter.is_cpu:
                    optimizer.state[parameter][COUNTER] = counter.cpu()


def move_moments(optimizers: Optimizers) -> None:
    """Has state follow its weight. Adagrad makes it at once, and any other may have been loaded."""
    for optimizer, group in optimizers.groups():
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, x in state.items():
                # As in `load_state_dict`, a count stays on the host unless the optimizer's kernels take it.
                stays = key == COUNTER and not (group.get("fused") or group.get("capturable"))
                if isinstance(x, torch.Tensor) and x.device != parameter.device and not stays:
                    state[key] = x.to(parameter.device)
