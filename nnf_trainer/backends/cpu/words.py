"""A step's data, as lists of 64-bit words that point at each other and at functions. words.h reads them."""

from __future__ import annotations

import functools
import hashlib
import struct
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...schedule.program import Buffer

WORD_BYTES = 8
_OFFSET_BITS = 40  # as in words.h
_DIGEST_LENGTH = 24  # hexadecimal digits
_USUAL_HEADERS = ("matmul.h", "pointwise.h", "team.h")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


@dataclass(frozen=True)
class CppFunction:
    """A C++ function: the unit in which code is compiled, kept and shared. It calls no other by name."""

    name: str  # which decides the code. For a template, it has the arguments
    cost: float  # roughly the compiler's milliseconds
    definition: str = ""  # unless a header has it
    header: str = ""  # if that is not one of the usual ones

    @functools.cached_property
    def symbol(self) -> str:
        """Under which a library has its address."""
        return f"nnf_{digest(self.name)}"


# A tuple is the address of another list, a buffer is its place, and None is a null pointer.
Word: TypeAlias = "int | CppFunction | Buffer | tuple[Word, ...] | None"


def sequence(items: Iterable[Word]) -> Word:
    """The `Sequence` of words.h."""
    words = tuple(items)
    return (len(words), *words)


def real(value: float) -> int:
    """The word that holds a floating-point number."""
    return struct.unpack("q", struct.pack("d", value))[0]


def place(slot: int, offset: int) -> int:
    return slot << _OFFSET_BITS | offset


def translation_unit(functions: Collection[CppFunction], ending: Iterable[str]) -> str:
    definitions = [function.definition for function in functions if function.definition]
    headers = sorted({*_USUAL_HEADERS, *(function.header for function in functions if function.header)})
    includes = "".join(f'#include "{name}"\n' for name in headers)
    return "\n".join([includes, "namespace nnf {\n", *definitions, *ending, "\n}  // namespace nnf\n"])


@dataclass(frozen=True)
class Image:
    """Lists, laid out end to end. Until it is linked, an address is a position in `words` or `functions`."""

    words: array[int]
    links: array[int]  # the positions of the words that point at a list
    calls: array[int]  # and of those that point at a function
    functions: Sequence[CppFunction]
    roots: Sequence[int]  # where the lists that it was made of begin

    @staticmethod
    def of(roots: Iterable[tuple[Word, ...]], place_of: Callable[[Buffer], int]) -> Image:
        """Equal lists are stored once."""
        words, links, calls = array("q"), array("q"), array("q")
        functions: dict[CppFunction, int] = {}

        def value(word: Word) -> int:
            if isinstance(word, tuple):
                return start_of(word)
            if isinstance(word, CppFunction):
                return functions.setdefault(word, len(functions))
            return place_of(word) if isinstance(word, Buffer) else word or 0

        @functools.cache
        def start_of(items: tuple[Word, ...]) -> int:
            values = list(map(value, items))
            start = len(words)
            words.extend(values)
            links.extend(i for i, word in enumerate(items, start) if isinstance(word, tuple))
            calls.extend(i for i, word in enumerate(items, start) if isinstance(word, CppFunction))
            return start

        starts = list(map(start_of, roots))
        return Image(words, links, calls, list(functions), starts)

    def linked(self, addresses: Mapping[CppFunction, int]) -> array[int]:
        """A copy of the words, with real addresses."""
        words = array("q", self.words)
        start, _ = words.buffer_info()
        by_number = [addresses[function] for function in self.functions]
        for position in self.links:
            words[position] = start + words[position] * WORD_BYTES
        for position in self.calls:
            words[position] = by_number[words[position]]
        return words

    def initializers(self, name: str) -> list[str]:
        """Each word in C++, for an array of that name."""
        texts = [str(word) if word > -(2**63) else "Word(1ull << 63)" for word in self.words]
        for position in self.links:
            texts[position] = f"Word({name} + {self.words[position]})"
        for position in self.calls:
            texts[position] = f"Word(&{self.functions[self.words[position]].name})"
        return texts
