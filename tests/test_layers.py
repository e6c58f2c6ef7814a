"""The package's layout: imports point one way, and a name has one meaning."""

import ast
import collections
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "nnf_trainer"
# From the bottom up. Each may import only from those before it.
LAYERS = [
    *("version", "errors", "support", "codegen_flags"),
    *("graph", "schedule", "backends", "onnx_io", "frontend"),
    *(
        "guards",
        "pipeline",
        "binding",
        "runtime",
        "jit",
        "training",
        "distributed",
        "dynamo",
        "api",
        "export",
        "trainer",
    ),
]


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


def test_every_part_of_the_package_is_a_layer():
    assert {module[0] for module in MODULES if module} == set(LAYERS)


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_lower_layers_know_nothing_of_higher_ones():
    for module in filter(None, MODULES):
        for other in imports(module):
            assert LAYERS.index(other[0]) <= LAYERS.index(module[0]), f"{module} imports {other}"


def test_few_modules_lie_at_the_top():
    assert len([path for path in PACKAGE.glob("*.py") if path.name != "__init__.py"]) <= 8


def test_no_folder_of_the_front_end_the_guards_or_the_engine_is_crowded():
    files = collections.Counter(path.parent for path in MODULES.values())
    parts = [PACKAGE / name for name in ("frontend", "guards", "binding", "jit")]
    assert {x: n for x, n in files.items() if n > 16 and any(map(x.is_relative_to, parts))} == {}


def type_names(path):
    """The public classes and type aliases that a file defines."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.BinOp):
            yield from (x.id for x in node.targets if isinstance(x, ast.Name) and not x.id.isupper())


def test_a_type_name_has_one_meaning():
    homes = collections.defaultdict(list)
    for module, path in MODULES.items():
        for name in type_names(path):
            homes[name].append(module)
    assert {name: found for name, found in homes.items() if len(set(found)) > 1 and name[0] != "_"} == {}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_torchs_private_names_are_in_one_folder():
    """Outside it, every private attribute that is used is one that the package itself, or Python, defines."""
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    nodes = [(module, node) for module, tree in trees.items() for node in ast.walk(tree)]
    own = {"_getframe", "_current_frames", "_handle", "_replace", "_fields"}
    own |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        node.target.id for _, node in nodes if isinstance(node, ast.AnnAssign) and hasattr(node.target, "id")
    }
    found = []
    for module, node in nodes:
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            own.add(node.attr)
        elif module[:2] != ("support", "private"):
            if isinstance(node, ast.Attribute):
                found.append((module, node.attr))
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                found += [(module, part) for part in (*node.module.split("."), *(x.name for x in node.names))]
    assert [(module, name) for module, name in found if is_private(name) and name not in own] == []
