"""The calls and the types written in C that guards know. Whatever is not listed here is refused.

A call is listed if its result follows from its arguments, and it changes nothing that the journal would miss.
A type is listed if its instances never change, or if the walker has a rule for what they hold.
"""

import collections
import contextvars
import datetime
import decimal
import functools
import operator
import random
import re
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from ..frontend.scalars.traced_arrays import LegacyType
from .python.bytecode import READS_NOTHING, Use, UseKind
from .python.introspection import ATOMS, CONTAINERS
from .reads.arrays import ARRAYS
from .reads.caches import CachedFunction


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The packages all of whose functions and classes are listed, in C or in Python, but for a few.
_PURE_PACKAGES = _names(
    """abc annotationlib array ast base64 binascii bisect blake2 cmath codecs collections collections_abc
    contextlib contextvars copy copyreg dataclasses decimal dis enum fnmatch fractions functools genericpath
    graphlib hashlib heapq inspect itertools json keyword math md5 numbers numpy opcode operator pathlib
    posixpath pprint re reprlib sha1 sha2 sha256 sha512 sre statistics string struct textwrap token tokenize
    types typing unicodedata weakref weakrefset zlib"""
)
_EXCEPTIONS = {"numpy": _names("fromfile _load_from_filelike"), "decimal": _names("getcontext setcontext")}
# The listed functions of other modules.
_PURE_FUNCTIONS = {
    "builtins": _names(
        """__build_class__ __import__ abs all any ascii bin callable chr compile delattr dir divmod eval exec
        format getattr globals hasattr hash hex id isinstance issubclass iter len locals max min next oct ord
        pow repr round setattr sorted sum vars"""
    ),
    "gc": _names("collect"),
    "importlib": _names("import_module find_spec"),
    "os": _names("fspath getenv fsencode fsdecode"),
    "posix": _names("fspath _path_normpath _path_splitroot_ex"),
    "sys": _names("_getframe _getframemodulename exc_info exception getrecursionlimit getsizeof intern"),
    "thread": _names("allocate_lock get_ident"),
    "threading": _names("RLock"),
}
_IMPURE_METHODS = {
    datetime.date: _names("now utcnow today fromtimestamp astimezone timestamp"),
    np.ndarray: _names("tofile dump"),
}

# What is in `torch._C` is mostly about the state of the process. These are guarded among torch's settings, or
# are the same in every step, or change no value.
_TORCH_HARMLESS = re.compile(
    r"_?(is|has|get|len)_.*(grad|autocast|tracing|torch_function|dispatch|default_dtype|inference|functorch).*"
    r"|_get_.*precision.*|_cuda_(emptyCache|synchronize)|_log_api_usage_once"
)
_TORCH_QUERY = re.compile(r"_?(\w+_)?(is|has|get)_\w+|_cuda_get\w+")
_TORCH_SWITCH = re.compile(r"_?(\w+_)?set_\w+")

LOCKS = (type(threading.Lock()), type(threading.RLock()))
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# The names by which code gets at the state of one of those, other than by a draw.
GENERATOR_STATE = ("seed", "getstate", "setstate", "get_state", "set_state", "bit_generator", "spawn")

_TABLES: tuple[Any, ...] = ({}, collections.OrderedDict())
_FRAMES = {types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType, types.FrameType}
_KNOWN_TYPES = {
    *(*ATOMS, *CONTAINERS, *LOCKS, bool, object, type, super, property, staticmethod, classmethod),
    *(collections.defaultdict, functools.partial, CachedFunction, weakref.ref, threading.local),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller, re.Pattern, re.Match, decimal.Decimal),
    *(contextvars.ContextVar, contextvars.Token),
    *(np.ndarray, np.ufunc, type(np.mean), torch.finfo, torch.iinfo),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(datetime.timezone, datetime.tzinfo),
    *(type(view) for table in _TABLES for view in (table.keys(), table.values(), table.items())),
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
    *{kind for kind in vars(types).values() if isinstance(kind, type)} - _FRAMES - {types.CellType},
    *(*torch.Tensor.__mro__, *torch.autograd.function.BackwardCFunction.__mro__),
}
_LEGACY_TYPES = (type(torch.FloatTensor), LegacyType)
_SCRATCH_TYPES = ("_io.StringIO", "_io.BytesIO", "_random.Random")  # which the objective may make for itself

_HEAP_TYPE = 1 << 9  # in `__flags__`
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType)


def _package(module: Any) -> str:
    """A module's package, with no leading underscore, so that `_heapq` counts as `heapq`."""
    return str(module).partition(".")[0].lstrip("_")


# Calls


def is_pure_function(module: Any, name: str) -> bool:
    package = _package(module)
    if package in _PURE_PACKAGES:
        return name not in _EXCEPTIONS.get(package, ())
    return name in _PURE_FUNCTIONS.get(package, ())


def module_of(function: Any) -> str | None:
    """The module of a function that is written in C, or None for a method."""
    owner = function.__self__
    return owner.__name__ if issubclass(type(owner), types.ModuleType) else function.__module__


def is_pure_builtin(function: Any) -> bool:
    """Whether a function that is written in C, or a bound method of that kind, is listed."""
    owner, name, module = function.__self__, function.__name__, module_of(function)
    if module is not None:
        return (
            _is_pure_in_torch(module, name) if _package(module) == "torch" else is_pure_function(module, name)
        )
    if owner is None:  # a static method, such as `str.maketrans`
        return True
    kinds = (*owner.__mro__, type) if issubclass(type(owner), type) else type(owner).__mro__
    definers = (kind for kind in kinds if name in vars(kind) and is_written_in_c(kind))
    return _is_pure_method(next(definers, kinds[0]), name)


def _is_pure_method(kind: type, name: str) -> bool:
    is_excepted = any(issubclass(kind, base) and name in names for base, names in _IMPURE_METHODS.items())
    return _can_be_made(kind) and not (is_excepted or is_handle(kind))


def _is_pure_in_torch(module: str, name: str) -> bool:
    """Functions on tensors count as pure, since the tracer sees all that they do."""
    if module.startswith(("torch._C._distributed", "torch._C._profiler")):
        return name in ("rank", "size")
    if module not in ("torch", "torch._C") or _TORCH_HARMLESS.fullmatch(name):
        return True
    is_about_settings = module == "torch._C" or is_torch_switch(name) or is_torch_query(name)
    return not is_about_settings or hasattr(torch.ops.aten, name)


def is_torch_query(name: str) -> bool:
    """Whether a function of torch's only reads a setting, so that a guard can call it again."""
    return bool(_TORCH_QUERY.fullmatch(name))


def is_torch_switch(name: str) -> bool:
    """Whether it changes a setting, which does no harm if a `with` block changes it back."""
    return bool(_TORCH_SWITCH.fullmatch(name))


# Objects


def why_unguardable(value: Any, use: Use) -> str | None:
    """Why this use of `value` cannot be guarded, if it cannot, in words that can follow its name."""
    kind, is_called = type(value), use == (UseKind.CALL,)
    if use in READS_NOTHING:
        return None
    if kind is types.BuiltinFunctionType:  # the watch sees it called, but not as in `map(print, lines)`
        return None if is_called or is_pure_builtin(value) else "which may have an effect"
    if issubclass(kind, type):
        is_unknown = is_called and is_written_in_c(value) and not _can_be_made(value)
        return "which may have an effect" if is_unknown else None
    if issubclass(kind, np.ndarray) and value.dtype.hasobject and use != (UseKind.MEASURE,):
        return "an array of objects, which cannot be guarded"
    if value is sys.modules and not (use and type(use[0]) is str):
        return "which cannot be guarded as a whole"
    if kind is torch.jit.ScriptFunction:  # it never changes, and the tracer sees its operators
        return "which prints" if "prim::Print" in str(value.inlined_graph) else None
    if issubclass(kind, (*GENERATORS, *ARRAYS)) or _is_numpys_function(value):
        return None
    hidden = next((base for base in kind.__mro__ if _hides_state(base)), None)
    return f"whose state cannot be guarded, as {hidden.__name__} is written in C" if hidden else None


def is_handle(kind: type) -> bool:
    """Whether code can only pass an instance to torch, or call its methods, which the watch sees."""
    is_torchs = _package(kind.__module__) == "torch"
    return is_torchs and kind.__name__ in ("Generator", "ProcessGroup", "ReduceOp")


def _is_numpys_function(value: Any) -> bool:
    """Whether Cython made it for NumPy. A generator's method leads to the generator, which is journaled."""
    is_cythons = type(value).__name__ in ("cython_function_or_method", "fused_cython_function")
    return is_cythons and _package(value.__module__) == "numpy"


@functools.lru_cache(maxsize=4096)
def _hides_state(kind: Any) -> bool:
    """Whether a class has unknown state in C. pybind11's own, such as its record of a function, keep none."""
    return is_written_in_c(kind) and not _is_known(kind) and not kind.__name__.startswith("pybind11_")


@functools.lru_cache(maxsize=4096)
def is_written_in_c(kind: Any) -> bool:
    if not kind.__flags__ & _HEAP_TYPE:
        return True
    members = vars(kind)
    is_pybinds = (
        kind.__base__.__name__ == "pybind11_object"
        and type(members.get("__init__")) is not types.FunctionType
    )
    has_own_new = getattr(members.get("__new__"), "__self__", None) is kind
    has_own_methods = any(type(x) in _C_METHODS and x.__objclass__ is kind for x in members.values())
    return is_pybinds or has_own_new or has_own_methods


def _can_be_made(kind: type) -> bool:
    """Whether the objective may make an instance of a class that is written in C, and then use it."""
    package = _package(kind.__module__)
    is_builtin = package == "builtins" and not kind.__flags__ & _HEAP_TYPE  # PyO3 claims that module too
    is_scratch = f"{kind.__module__}.{kind.__name__}" in _SCRATCH_TYPES
    makes_tensors = type(kind) in _LEGACY_TYPES
    return is_builtin or is_scratch or makes_tensors or package in _PURE_PACKAGES or _is_known(kind)


def _is_known(kind: type) -> bool:
    package = _package(kind.__module__)
    is_constant = issubclass(kind, (*ATOMS, tuple, BaseException, type)) and not issubclass(kind, np.void)
    is_torchs_enum = package == "torch" and hasattr(kind, "__members__")
    is_listed = kind in _KNOWN_TYPES or package in ("typing", "abc")
    return is_constant or is_torchs_enum or is_listed or is_handle(kind)
