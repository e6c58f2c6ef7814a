"""Finds and runs the system's C++ compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UnsupportedError
from .machine import Machine
from .words import digest

HEADERS = sorted(Path(__file__).parent.glob("*.h"))
# No fast math, and no multiply-adds but those that the headers ask for: results round as PyTorch's do.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-exceptions", "-w")
_NATIVE = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
_LIBRARY_FLAGS = (_NATIVE, "-fPIC", "-fvisibility=hidden", "-pipe")
_LONGEST_MESSAGE = 3000  # characters of the compiler's own


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str  # all that it predefines, which covers its version and the processor's features

    def machine(self, threads: int) -> Machine:
        if "__AVX512F__" in self.macros:
            dots = "__AVX512BF16__" in self.macros and not self.has_matrix_units
            return Machine(
                vector_bytes=64, registers=32, threads=threads, amd=self.targets_amd, bfloat16_dots=dots
            )
        if "__AVX2__" in self.macros:
            return Machine(vector_bytes=32, registers=16, threads=threads, amd=self.targets_amd)
        return Machine(vector_bytes=16, registers=32 if "__aarch64__" in self.macros else 16, threads=threads)

    @property
    def targets_amd(self) -> bool:
        return "__SSE4A__" in self.macros  # no other maker has these instructions

    @property
    def has_matrix_units(self) -> bool:
        """Intel's AMX, for bfloat16. Those processors' vector dot products are no faster than float32."""
        return "__AMX_BF16__" in self.macros or "__AMXBF16__" in self.macros  # older Clangs' spelling

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides a library's code, besides its source."""
        headers = (header.read_text(encoding="utf-8") for header in HEADERS)
        return digest(repr((*self.command, self.macros, *headers)))

    def build(self, source: str, library: Path) -> None:
        """The source is left beside the library."""
        file = library.with_suffix(".cpp")
        file.write_text(source, encoding="utf-8")
        _run(
            [*self.command, "-I", str(HEADERS[0].parent), "-shared", file.name, "-o", library.name],
            file.parent,
        )


def _run(command: Sequence[str], folder: Path | None = None) -> str:
    result = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",  # a message quotes paths, and may be in any language and encoding
    )
    if result.returncode:
        message = result.stderr[:_LONGEST_MESSAGE]
        raise UnsupportedError(f"the C++ compiler failed: {shlex.join(command)}\n{message}")
    return result.stdout


def find_compiler() -> Compiler:
    """`CXX` is a command, such as `ccache g++`. Flags at its end take precedence over ours."""
    try:
        words = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise UnsupportedError(f"the environment variable CXX is not a command: {error}") from error
    path = shutil.which(words[0])
    if path is None:
        raise UnsupportedError(
            f"no C++ compiler was found (looked for {words[0]!r}): install g++ 12 or newer, for example with "
            "`apt install g++`, or name one in the environment variable CXX"
        )
    end = _start_of_flags(words)
    # The compiler runs in another folder, where a relative path would not lead to it.
    launch = [os.path.abspath(x) if os.sep in x and shutil.which(x) else x for x in words[1:end]]
    return _probed((os.path.abspath(path), *launch, *FLAGS, *_LIBRARY_FLAGS, *words[end:]))


def _start_of_flags(words: Sequence[str]) -> int:
    """The first flag after the last program. Any before that are a wrapper's, as in `nice -n 5 g++`."""
    last_program = max(position for position, word in enumerate(words) if shutil.which(word))
    return next((i for i in range(last_program + 1, len(words)) if words[i].startswith("-")), len(words))


@functools.cache
def _probed(command: tuple[str, ...]) -> Compiler:
    return Compiler(command, _run([*command, "-dM", "-E", "-x", "c++", "-"]))
