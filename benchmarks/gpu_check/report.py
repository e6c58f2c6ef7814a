"""A round's folder: a log for each part, and all that they have found so far, as a table and as JSON."""

import itertools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .parts import Part

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step": ("µs a step", lambda x: f"{x * 1e6:.1f}"),
    "first_step": ("first step, s", "{:.1f}".format),
    "first_peak": ("first MiB", lambda x: str(x >> 20)),
    "later_peak": ("later MiB", lambda x: str(x >> 20)),
    "loss": ("fifth loss", "{:.5g}".format),
    "parity": ("parity", str),
    "problem": ("problem", str),
}


class RoundReport:
    def __init__(self, parent: Path, name: str, heading: str) -> None:
        """A round that has been run before keeps its folder, and this one gets the next."""
        names = itertools.chain([name], (f"{name}-again-{number}" for number in itertools.count(1)))
        self.folder = next(parent / x for x in names if not (parent / x).exists())
        self.folder.mkdir(parents=True)
        self.heading, self._writing = heading, threading.Lock()
        self.races: list[Part] = []
        self.tests: list[Part] = []

    def write(self) -> None:
        with self._writing:
            facts = {part.label: part.facts for part in (*self.races, *self.tests)}
            (self.folder / "results.json").write_text(json.dumps(facts, indent=1), encoding="utf-8")
            (self.folder / "summary.txt").write_text(str(self), encoding="utf-8")

    def __str__(self) -> str:
        rows = [["", *(title for title, _ in _COLUMNS.values())]]
        for part in sorted(self.races, key=lambda part: part.label.rpartition(":")[0]):
            facts = part.facts
            rows.append(
                [part.label, *(text(facts[x]) if x in facts else "" for x, (_, text) in _COLUMNS.items())]
            )
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        tests = [f"{part.label}: {_outcome(part)}" for part in self.tests]
        return "\n".join([self.heading, "", *map(str.rstrip, table), "", *tests, ""])


def _outcome(tests: Part) -> str:
    if not tests.facts.get("has_ended"):
        return tests.facts.get("problem", "not finished")
    last_lines = tests.log.read_text(encoding="utf-8").splitlines()[-1:]
    return ", ".join([*filter(None, [tests.facts.get("problem")]), *(x.strip("= ") for x in last_lines)])
