"""From a trace to a program. Nothing here knows of a Trainer or runs a step."""

from .building import Compiled, compile_trace, options_for
from .goal import Averager, Captured, Goal
from .gradients import gradient_outputs, positions_name
from .live_rows import skips_rows
from .stages import forward_graph, keepers_of_rows
from .toolchain import BACKENDS, ENGINES, Toolchain, backend, backend_for

__all__ = [
    "BACKENDS",
    "ENGINES",
    "Averager",
    "Captured",
    "Compiled",
    "Goal",
    "Toolchain",
    "backend",
    "backend_for",
    "compile_trace",
    "forward_graph",
    "gradient_outputs",
    "keepers_of_rows",
    "options_for",
    "positions_name",
    "skips_rows",
]
