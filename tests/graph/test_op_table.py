"""Every op has a rule in each table that needs one, and the verifier holds nodes to the table of ops."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from graphs import random_graph

from nnf_trainer.backends.cpu import expressions, reductions
from nnf_trainer.backends.cuda import instructions
from nnf_trainer.graph import as_torch, autodiff, batching, composites, derivatives, interpreter, ops
from nnf_trainer.graph.ir import Graph, make, toposort
from nnf_trainer.graph.op_table import OPS, PROVISIONAL, AttrType, Domain, OpKind, OpSpec
from nnf_trainer.graph.scan import Scan, ScanInput
from nnf_trainer.graph.verify import ATTRIBUTE_TESTS, verify_graph
from nnf_trainer.onnx_io import writer
from nnf_trainer.schedule import storage, views

POINTWISE_H = Path(expressions.__file__).with_name("pointwise.h").read_text()
VECTOR_FUNCTIONS = set(re.findall(r"^template <class V> (?:INLINE )?V (\w+)\(", POINTWISE_H, re.MULTILINE))
STAY_IN_THEIR_LOOP = {
    "scatter_add",
    "attention",
    "attention_grad",
    "conv",
    "conv_input_grad",
    "conv_weight_grad",
}
MADE_BY_AUTODIFF = {"attention_grad", "conv_weight_grad"}


def tables(specs):
    """For each table of rules, the ops that it has and the ops that it needs."""

    def of(*kinds, unless=lambda spec: False):
        return {name for name, spec in specs.items() if spec.kind in kinds and not unless(spec)}

    on_tensors = (OpKind.MAP, OpKind.VIEW, OpKind.REDUCTION, OpKind.MATMUL, OpKind.MOVE, OpKind.COMPOSITE)
    primitives = specs.keys() - of(OpKind.COMPOSITE) - {"custom_gradient"} - PROVISIONAL
    on_floats = of(OpKind.MAP, unless=lambda spec: spec.domain is Domain.BITS) - {"cast"}
    on_integers = of(OpKind.MAP, unless=lambda spec: spec.domain is Domain.FLOATS) - {"cast"}
    inlined = of(OpKind.MAP, OpKind.VIEW) | {"full", "iota", "gather"}

    def stops_gradients(spec):
        return not spec.differentiable

    return {
        "graph/derivatives.py: RULES": (derivatives.RULES, of(*on_tensors, unless=stops_gradients)),
        "graph/autodiff.py: TUPLE_RULES": (autodiff.TUPLE_RULES, of(OpKind.TUPLE, unless=stops_gradients)),
        "graph/interpreter.py: RULES": (interpreter.RULES | interpreter.DEVICE_RULES, primitives - {"param"}),
        "graph/composites.py: EXPANSIONS": (composites.EXPANSIONS, of(OpKind.COMPOSITE)),
        "graph/as_torch.py: RULES": (as_torch.RULES, of(OpKind.COMPOSITE) - MADE_BY_AUTODIFF),
        "graph/batching.py: RULES": (batching.RULES, of(*on_tensors) - STAY_IN_THEIR_LOOP),
        "schedule/views.py: RULES": (views.RULES, of(OpKind.VIEW) - {"reshape"}),
        "schedule/storage.py: ALWAYS_KEPT": (storage.ALWAYS_KEPT, primitives - inlined),
        "backends/cpu/pointwise.h": (VECTOR_FUNCTIONS | expressions.BUILT_IN_MAPS, of(OpKind.MAP)),
        "backends/cpu/reductions.py: COMBINE": (reductions.COMBINE, of(OpKind.REDUCTION)),
        "backends/cuda/instructions.py: TEMPLATES, float32": (
            instructions.TEMPLATES[torch.float32],
            on_floats,
        ),
        "backends/cuda/instructions.py: TEMPLATES, float64": (
            instructions.TEMPLATES[torch.float64],
            on_floats,
        ),
        "backends/cuda/instructions.py: TEMPLATES, int32": (instructions.TEMPLATES[torch.int32], on_integers),
        "backends/cuda/instructions.py: COMBINE": (instructions.COMBINE, of(OpKind.REDUCTION)),
        "onnx_io/writer.py: RULES": (writer.RULES | writer.FORMULAS, primitives - {"input", "param"}),
    }


def missing_rules(specs):
    return {
        table: sorted(needs - set(has)) for table, (has, needs) in tables(specs).items() if needs - set(has)
    }


def test_every_op_has_its_rules():
    missing = missing_rules(OPS)
    assert not missing, "\n".join(f"{table} has no rule for {names}" for table, names in missing.items())


def test_no_table_has_a_rule_for_an_unknown_op():
    for table, (has, _) in tables(OPS).items():
        if not table.endswith(".h"):  # a header has helpers too
            assert set(has) <= set(OPS), table


def test_a_new_map_is_missed_by_every_table_that_it_needs():
    missing = missing_rules({**OPS, "cbrt": OpSpec(OpKind.MAP, 1, domain=Domain.FLOATS)})
    assert {table.split(":")[0] for table in missing} == {
        *("graph/derivatives.py", "graph/interpreter.py", "graph/batching.py"),
        *("backends/cpu/pointwise.h", "backends/cuda/instructions.py", "onnx_io/writer.py"),
    }


def test_every_type_of_attribute_is_verified():
    assert set(ATTRIBUTE_TESTS) == set(AttrType)


X = ops.placeholder("x", (2, 3), torch.float32)
N = ops.placeholder("n", (2, 3), torch.int32)


def loop():
    stack, _ = ops.scan(
        lambda h, x: [h[0] * x[0] + ops.select(X, 0, 1), -x[0]], [ops.select(X, 0, 0)], [X], 2
    )
    return Scan.of(stack.inputs[0])


def first_stack(**changes):
    scan = dataclasses.replace(loop(), **changes)
    return scan.stack(scan.results[0])


MALFORMED = {
    "not in the table": lambda: make("cbrt", [X], X.shape, X.dtype),
    "has 2 inputs": lambda: make("exp", [X, X], X.shape, X.dtype),
    "lacks the attribute 'axes'": lambda: make("sum", [X], (2, 1), X.dtype),
    "unknown attribute 'axis'": lambda: make("exp", [X], X.shape, X.dtype, axis=0),
    "no valid axis": lambda: make("softmax", [X], X.shape, X.dtype, axis=-1),
    "no valid axes": lambda: make("sum", [X], (2, 1), X.dtype, axes=(2,)),
    "not defined on torch.int32": lambda: make("exp", [N], N.shape, N.dtype),
    "inputs of other dtypes": lambda: make("add", [X, N], X.shape, X.dtype),
    "inputs of other shapes": lambda: make("neg", [X], (6,), X.dtype),
    "is a view of": lambda: make("reshape", [X], (6,), N.dtype),
    "is not result 0": lambda: make("get", [loop().node], (), X.dtype, position=0),
    "several results": lambda: make("reshape", [loop().node], (1,), torch.bool),
    "not declared": lambda: ops.placeholder("y", (), X.dtype),
    "used outside it": lambda: first_stack(invariants=()),
    "5 steps runs along": lambda: first_stack(length=5),
}


@pytest.mark.parametrize("problem", MALFORMED)
def test_the_verifier_names_what_is_wrong(problem):
    with pytest.raises(AssertionError, match=problem):
        verify_graph(Graph({"x": X, "n": N}, {"y": MALFORMED[problem]()}))


def test_a_scan_is_taken_apart_by_role():
    scan = loop()
    assert [x.source for x in scan.carries] == [ops.select(X, 0, 0)]
    assert scan.sequences == (ScanInput(X, ops.param(1, (3,), X.dtype)),)
    assert [x.source for x in scan.invariants] == [ops.select(X, 0, 1)]
    assert [(scan.stack(x).shape, x.offset) for x in scan.results] == [((3, 3), 1), ((2, 3), 0)]


def test_random_graphs_are_well_formed_and_their_scans_are_rebuilt_as_they_were():
    graph, _ = random_graph(range(30))
    verify_graph(graph)
    scans = [node for node in toposort(graph.roots) if node.op == "scan"]
    assert scans
    assert all(Scan.of(node).node is node for node in scans)
