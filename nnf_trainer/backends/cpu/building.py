"""From a program to its source and manifest, each made only when it is asked for."""

import functools
from collections.abc import Callable

from ...schedule.program import Program
from . import openmp
from .compiler import Compiler
from .manifest import Manifest
from .source import CppSource, render


class Builder:
    def __init__(self, lower: Callable[[], Program], compiler: Compiler) -> None:
        self._lower, self.compiler = lower, compiler
        self._machine = compiler.machine(openmp.available_threads())

    @functools.cached_property
    def program(self) -> Program:
        return self._lower()

    def source(self, one_by_one: bool = False) -> CppSource:
        return render(self.program, self._machine, one_by_one)

    def manifest(self, one_by_one: bool = False) -> Manifest:
        """With `one_by_one`, each statement is a segment of its own, so that it can be timed."""
        return Manifest.of(self.program, self.source(one_by_one))
