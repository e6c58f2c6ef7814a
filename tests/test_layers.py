"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "nnf_trainer"
BASE = {"errors", "interrupts", "version", "graph"}
MAY_IMPORT = {
    "graph": BASE,
    "schedule": BASE | {"schedule"},
    "frontend": BASE | {"frontend"},
    "backends": BASE | {"schedule", "cache", "frontend", "backends"},
}


def module_name(path):
    return tuple(part for part in path.relative_to(PACKAGE).with_suffix("").parts if part != "__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(module):
    folder = MODULES[module].relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (
                *folder[: len(folder) + 1 - node.level],
                *(node.module.split(".") if node.module else ()),
            )
            yield from ((*source, x.name) if (*source, x.name) in MODULES else source for x in node.names)


def test_lower_layers_know_nothing_of_higher_ones():
    for module in MODULES:
        if module and module[0] in MAY_IMPORT:
            assert {other[0] for other in imports(module)} <= MAY_IMPORT[module[0]], module


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)
