"""How the field models would share their work among many threads. This counts, and times nothing."""

import dataclasses
from collections.abc import Iterator, Sequence

from nnf_trainer import Trainer
from nnf_trainer.backends.cpu import team
from nnf_trainer.backends.cpu.compiler import find_compiler
from nnf_trainer.backends.cpu.kernels import KernelCode, work_of
from nnf_trainer.backends.cpu.panels import share_packing
from nnf_trainer.schedule.program import Call, Program

from .field import MODELS
from .timing import print_table

TEAMS = (16, 64)


def _kernels(actions: Sequence[team.Action], times: int = 1) -> Iterator[tuple[KernelCode, int]]:
    """Each kernel, and how often it runs."""
    for action in actions:
        if isinstance(action, team.SharedKernel):
            yield action.code, times
        elif isinstance(action, team.LockstepLoop):
            yield from _kernels(action.body, action.loop.variable.extent)
        elif isinstance(action, team.IndependentLoop):
            yield from ((code, action.loop.variable.extent) for code in action.body)


def _counts(program: Program, most: int) -> list[str]:
    """A kernel takes as long as its largest part, times the number of parts that a thread has to take."""
    threads = team.useful_threads(program.steps, most)
    machine = dataclasses.replace(find_compiler().machine(most), threads=threads)
    statements = [x for x in share_packing(program.steps, machine) if not isinstance(x, Call)]
    total = longest = serial = 0.0
    for code, times in _kernels(team.plan_actions(statements, machine, program.offsets)):
        work, split = times * work_of(code.kernel), code.split
        total += work
        longest += work / split.speedup * -(-split.parts // threads)
        serial += work * (split.parts == 1)
    return [f"{total / longest:.1f} on {threads}", f"{serial / total:.2%}"]


def by_counting(names: Sequence[str]) -> None:
    def row(name: str) -> list[str]:
        w = MODELS[name]()
        trainer = Trainer(w.model, w.loss, optimizer=w.optimizer, strict=True, verify=False)
        trainer(*w.batch)
        program = trainer._main.programs()[0].executable.program
        return [name, *(cell for most in TEAMS for cell in _counts(program, most))]

    header = ["model", *(cell for most in TEAMS for cell in (f"of {most}: speed-up", "serial work"))]
    print_table("Many threads, by counting", header, map(row, names))
