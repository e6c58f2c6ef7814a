"""Links a program's data with its functions, which stay loaded for as long as something can call them."""

import ctypes
from ctypes import c_int, c_int64, c_void_p
from typing import Any

from .compiler import Compiler
from .libraries import PendingCode
from .words import WORD_BYTES, CppFunction, Image

# The two entry points in team.h.
RUN, REPEAT = CppFunction("run", cost=50), CppFunction("repeat", cost=5)
_Run = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
_Repeat = ctypes.CFUNCTYPE(c_int, _Run, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p)


class LoadedProgram:
    """It can run once it is linked. Whoever runs it must hold this object until that returns."""

    def __init__(self, image: Image, compiler: Compiler, files: int | None) -> None:
        self._image, self._request = image, PendingCode([RUN, REPEAT, *image.functions], compiler, files)
        self._copies: list[Any] = []  # of the words, one for each thread that came to link them
        self.is_linked = False

    def link(self) -> None:
        """Waits for the compiler."""
        if self.is_linked:
            return
        addresses = {x: library.address_of(x) for x, library in self._request.result().items()}
        self._copies.append(words := self._image.linked(addresses))
        start, _ = words.buffer_info()
        self.segments = [start + root * WORD_BYTES for root in self._image.roots]
        self.run, self._repeat = _Run(addresses[RUN]), _Repeat(addresses[REPEAT])
        self.is_linked = True

    def repeat(self, table: ctypes.Array[Any], strides: ctypes.Array[Any], count: int, done: c_int64) -> int:
        return self._repeat(self.run, self.segments[0], table, strides, len(table), count, ctypes.byref(done))
