"""What the compiler did to a model, where the time goes, and why it recompiled."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from .. import pipeline
from ..backends.base import Report, StepReport
from ..binding.batches import Batch
from ..frontend.dynamism import SMALLEST, LeafAxis
from ..graph.ir import type_name
from ..jit.fallback import Fallback
from ..jit.function import JitFunction
from ..jit.verification.dry_runs import on_scratch
from ..runtime import BoundProgram
from ..support.reports import Printable, table
from ..training.steps import TrainingStep

SHOWN = 20  # kernels, so that the text fits one screen
GUESSES_SHOWN = 4
KEEPERS_SHOWN = 3
TIMINGS = 3
_LEAST_SKIPPED = 0.005


@dataclass(frozen=True, repr=False)
class Explanation(Printable):
    summary: str
    steps: tuple[StepReport, ...]
    compilations: tuple[str, ...]
    fallbacks: tuple[str, ...]

    def __str__(self) -> str:
        parts = [self.summary, _step_table(self.steps)] if self.steps else [self.summary]
        numbered = [f"  {i}. {reason}" for i, reason in enumerate(self.compilations, 1)]
        if len(numbered) > 6:
            numbered[2:-3] = ["  ..."]
        if numbered:
            parts.append("\n".join(["Compilations:", *numbered]))
        if self.fallbacks:
            parts.append(
                "Fell back to eager PyTorch because:\n" + textwrap.indent("\n".join(self.fallbacks), "  ")
            )
        return "\n\n".join(parts)


def explain(function: JitFunction, batch: Batch) -> Explanation:
    record, found = function.record, function.specializer.verified(batch)
    if isinstance(found, Fallback):
        causes = tuple(dict.fromkeys([*record.fallbacks, found.cause]))
        return Explanation("This step runs in eager PyTorch.", (), tuple(record.compilations), causes)
    report = min((_timed(found, batch) for _ in range(TIMINGS)), key=lambda report: _seconds(report.steps))
    return Explanation(
        _summary(found, report, function),
        report.steps,
        tuple(record.compilations),
        tuple(record.fallbacks),
    )


def _timed(program: BoundProgram, batch: Batch) -> Report:
    """From the present state, which may be the only one for which the program's guesses hold."""
    with on_scratch(program, {}):
        return program.executable.report(program.dry_run_inputs(batch))


def _seconds(steps: Sequence[StepReport]) -> float:
    return sum(step.seconds or 0.0 for step in steps)


def _summary(program: BoundProgram, report: Report, function: JitFunction) -> str:
    options, kinds = program.target.options, [x.kind for x in report.steps]
    counts = ", ".join(f"{kinds.count(x)} {x}{'s' * (kinds.count(x) > 1)}" for x in dict.fromkeys(kinds))
    state = sum(x.nbytes for x in program.state.bound.values())
    lines = [
        f"The step is compiled for {program.device} by the {options.engine} engine: {counts or 'no work'}.",
        f"Memory: {_bytes(report.arena_bytes)} for temporaries, {_bytes(state)} of weights and state.",
    ]
    if isinstance(function, TrainingStep):
        where = "is part of the compiled step" if program.plan else function.update.describe()
        lines.append(f"{function.optimizers} {where}.")
    if calls := dict.fromkeys(x.summary for x in report.steps if x.kind == "call"):
        lines.append(f"It calls PyTorch for {', '.join(calls)}.")
    if program.autograd_inputs:
        lines.append(f"Autograd takes on the gradient of {', '.join(program.autograd_inputs)}.")
    lines += [*_dead_rows(program, report), *_dynamism(program)]
    if total := _seconds(report.steps):
        lines.append(f"Time: {_duration(total)}, with each part timed alone.")
    return "\n".join(lines)


def _dead_rows(program: BoundProgram, report: Report) -> list[str]:
    """How much was skipped, and what stands in the way of more."""
    options, lines = program.target.options, []
    if report.skipped >= _LEAST_SKIPPED:
        lines.append(
            f"It skips {report.skipped:.0%} of its matmuls on this batch, in rows that no result needs."
        )
    if not pipeline.skips_rows(options.engine, program.device):
        return lines
    for node, is_result in list(pipeline.keepers_of_rows(program.exported, options.flags).items())[
        :KEEPERS_SHOWN
    ]:
        op = (node.inputs[0] if node.op == "get" else node).op.replace("_", " ")
        reader = f"returning the {type_name(node.shape, node.dtype)}" if is_result else f"the {op}"
        place = f" from {node.origin}" if node.origin else ""
        lines.append(f"Rows that a mask leaves out are still computed, because of {reader}{place}.")
    return lines


def _dynamism(program: BoundProgram) -> list[str]:
    """Which other batches the program can take."""
    dynamism = program.exported.dynamism
    if dynamism is None:
        return []
    lines = [
        f"It takes any size from {SMALLEST} to {x.capacity} along {_axes(x.axes)}." for x in dynamism.ranges
    ]
    for cause in dict.fromkeys(dynamism.exact_axes.values()):
        axes = [axis for axis, why in dynamism.exact_axes.items() if why == cause]
        lines.append(f"It takes one size along {_axes(axes)}, because {cause}.")
    lines += [f"It takes one size from {line}, because {why}." for line, why in dynamism.exact_lines.items()]
    guesses = list(dict.fromkeys(program.guesses))
    lines += [f"It guesses {guess}." for guess in guesses[:GUESSES_SHOWN]]
    if rest := guesses[GUESSES_SHOWN:]:
        lines.append(f"It makes {len(rest)} more guesses.")
    return lines


def _axes(axes: Sequence[LeafAxis]) -> str:
    return " and ".join(f"axis {axis} of argument {position}" for position, axis in axes)


def _step_table(steps: Sequence[StepReport]) -> str:
    """The slowest kernels, in the order in which they run."""
    total = _seconds(steps)
    ranked = sorted(range(len(steps)), key=lambda i: -(steps[i].seconds or 0.0))

    def timing(seconds: float | None) -> tuple[str, str]:
        return (_duration(seconds), f"{seconds / total:.0%}") if seconds and total else ("", "")

    rows = []
    for i in sorted(ranked[:SHOWN]):
        step = steps[i]
        origins = ", ".join(filter(None, step.origins))
        rows.append((str(i + 1), *timing(step.seconds), step.kind, _cut(origins, 32), _cut(step.summary, 48)))
    if rest := [steps[i] for i in ranked[SHOWN:]]:
        rows.append(("", *timing(_seconds(rest)), "", "", f"{len(rest)} more, all in .steps"))
    return table(("#", "time", "share", "kind", "modules", "computes"), rows, ">>><<<")


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _bytes(count: int) -> str:
    return f"{count / 2**10:.1f} KiB" if count < 2**20 else f"{count / 2**20:.1f} MiB"
