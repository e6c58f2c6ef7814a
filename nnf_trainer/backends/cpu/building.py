"""From a program to its source and manifest, each made only when it is asked for."""

import functools
import os
from collections.abc import Callable

from ...schedule.program import Program
from ...support.files import write_file
from ..base import Options
from . import openmp
from .compiler import Compiler
from .manifest import Manifest
from .source import CppSource, render

_KERNELS_IN_A_FILE = 4  # with fewer, another file costs more than it saves


class Builder:
    def __init__(self, lower: Callable[[], Program], options: Options, compiler: Compiler) -> None:
        self._lower, self._options, self.compiler = lower, options, compiler
        self._machine = compiler.machine(openmp.available_threads())

    @functools.cached_property
    def program(self) -> Program:
        return self._lower()

    def source(self, one_by_one: bool = False) -> CppSource:
        return render(self.program, self._machine, one_by_one)

    def manifest(self, one_by_one: bool = False) -> Manifest:
        """With `one_by_one`, each statement is a segment of its own, so that it can be timed."""
        source, options = self.source(one_by_one), self._options
        automatic = min(os.cpu_count() or 1, 1 + len(source.kernels) // _KERNELS_IN_A_FILE)
        files = source.files(options.source_files or automatic)
        if options.workdir and not one_by_one:
            for number, text in enumerate(files):
                write_file(options.workdir / f"step{number}.cpp", text)
        return Manifest.of(self.program, source, files)
