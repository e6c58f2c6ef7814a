"""Tells which instructions make the operands of another, in code that has no branch."""

from collections.abc import Sequence

from .expressions import CONSTANTS, Op

CALLS = ("CALL", "CALL_KW")
COLLECTING = ("BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_TAKING = {
    **dict.fromkeys((*CONSTANTS, "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"), 0),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "FORMAT_SIMPLE", "CONVERT_VALUE", "UNARY_NEGATIVE"), 1),
    **dict.fromkeys(("BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "FORMAT_WITH_SPEC"), 2),
}


def taken_by(op: Op) -> int | None:
    """How many values an instruction takes, if it leaves one. A callee counts as one, bound or not."""
    if op.name in CALLS:
        return op.arg + 1 + (op.name == "CALL_KW")
    if op.name in (*COLLECTING, "BUILD_SLICE"):
        return 2 * op.value if op.name == "BUILD_MAP" else op.value + (op.name == "BUILD_CONST_KEY_MAP")
    return 1 + bool(op.arg & 4) if op.name == "FORMAT_VALUE" else _TAKING.get(op.name)


def start_of_values(ops: Sequence[Op], at: int, count: int) -> int | None:
    """Where the code starts that makes the `count` values which are on top of the stack at `at`."""
    while count:
        if ops[at].is_jump_target:
            return None
        at -= 1
        if (taken := 1 if ops[at].name == "KW_NAMES" else taken_by(ops[at])) is None:
            return None
        count += taken - 1
    return at


def start_of_arguments(ops: Sequence[Op], call: int) -> int | None:
    return start_of_values(ops, call, ops[call].arg + (ops[call].name == "CALL_KW"))
