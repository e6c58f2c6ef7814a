"""Keeps the names of the user's tensors apart from those of a program's own inputs and outputs."""

import re

_OURS = re.compile(
    r"""
    _*  # a name that looks escaped is escaped again, so that no two names become one
    (?: (?: seed | loss | loss_scale | (?:input|output|captured)_\d+ | %\d+ ) (?:\.next|\.grad)?
      | optimizer\.(?: (?:max_)?grad_norm | param_groups\..* | state\..* )
      | predict\..*
    )
    """,
    re.VERBOSE | re.DOTALL,
)


def escaped(name: str) -> str:
    return f"_{name}" if _OURS.fullmatch(name) else name


def unescaped(name: str) -> str:
    return name.removeprefix("_") if _OURS.fullmatch(name) else name
