"""The stages from a training graph to a program."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from ..graph import composites
from ..graph.ir import Graph, Node, Rewrite, behind_broadcast, make
from ..graph.op_table import COMPOSITES
from ..graph.scan import Scan
from ..graph.simplify import simplify
from ..graph.splitting import split_long
from ..graph.traversal import postorder
from . import views
from .arena import plan_arena
from .blocks import in_blocks
from .editing import with_affine_indices
from .fusion import Fusion, Group
from .index import Index, Var, contiguous_strides, ravel
from .limits import Limits, Prefix, limits_of, marked_prefix, may_stop_early, without_selections
from .lowering import Lowering
from .ordering import ordered
from .overwriting import overwrite_dead
from .program import Access, Buffer, Call, Kernel, Limit, Loop, Program, Require, Statement, Store, View
from .recomputation import recompute_operands
from .rows import as_scatter_into, by_rows
from .slopes import keep_slopes
from .storage import ALWAYS_KEPT, kept_values
from .units import Target, Unit, Units
from .verify import verify_program

Edit = Callable[[Sequence[Statement]], list[Statement]]


def to_primitives(graph: Graph, library: Rewrite = lambda node: None) -> Graph:
    """Expands and simplifies. `library` may replace a composite or a matmul outside loops with a call."""
    graph = _offered(graph, library, ["biased"])  # first, as a library must take it with its product
    graph = simplify(_offered(graph, library, COMPOSITES - {"biased"}).rewritten(composites.expand))
    return _offered(graph, library, ["matmul"]).rewritten(split_long)


def _offered(graph: Graph, library: Rewrite, candidates: Container[str]) -> Graph:
    """Lets `library` replace the nodes with these ops. Unlike `rewritten`, it stays out of scans."""

    def build(node: Node, new: Mapping[Node, Node]) -> Node:
        node = node.over(new)
        replacement = library(node) if node.op in candidates else None
        return replacement or node

    return graph.rebuilt(build)


def schedule(
    graph: Graph, fusion_level: int = 3, frugal: bool = False, limited: bool = False, edit: Edit = list
) -> Program:
    """`graph` holds only primitives. `frugal` saves a CPU memory and work, with more kernels.

    If it is `limited`, kernels stop at the last row that is needed, wherever that saves enough.
    With `edit`, a back end changes the statements before their memory is planned and they are verified.
    """
    graph = by_rows(in_blocks(graph)) if frugal else graph
    stops_early = limited and may_stop_early(graph)
    graph = without_selections(graph) if stops_early else graph
    graph = recompute_operands(keep_slopes(graph)) if frugal else graph
    limits = limits_of(graph) if stops_early else Limits()
    inputs = {x: Access(Buffer("input", name, x.dtype, x.size), Index()) for name, x in graph.inputs.items()}
    outputs = {Buffer("output", name, x.dtype, x.size): x for name, x in graph.outputs.items()}
    # A write to state must not read other state, which may be gone by then. So its value is kept, as a copy
    # if need be, and fusion does away with that wherever it is safe.
    updates = {graph.inputs[name]: _copied(x) for name, x in graph.updates.items() if x.size}
    in_place = _scatters_in_place(updates)
    updates |= in_place
    conditions = [check.holds for check in graph.checks]
    roots = [*conditions, *outputs.values(), *updates.values()]
    operands = [behind_broadcast(y) for x in in_place.values() for y in x.inputs[1:]]
    written = [*updates.values(), *(x for x in operands if _may_inline(x, updates))]
    scope = _Scope(roots, [*conditions, *written], inputs, fusion_level, itertools.count(), limits)
    wanted = [scope.units.require(check) for check in graph.checks]
    for buffer, x in outputs.items():
        wanted += scope.units.deliver(x, Access(buffer, Index())) if x.size else []
    for state, x in updates.items():
        write = scope.units.scatter_in_place if state in in_place else scope.units.copy
        wanted.append(write(x, Target(inputs[state])))
    statements = scope.statements(wanted)
    if frugal:
        statements = overwrite_dead(statements)
    statements = edit(statements)
    output_shapes = tuple((buffer, x.shape) for buffer, x in outputs.items())
    program = Program(tuple(statements), output_shapes, *plan_arena(statements))
    verify_program(program)
    return program


def _copied(x: Node) -> Node:
    """An input as a node of its own, which can be kept apart from the input itself."""
    return make("reshape", (x,), x.shape, x.dtype) if x.op == "input" else x


def _scatters_in_place(updates: Mapping[Node, Node]) -> dict[Node, Node]:
    """The updates that can be scattered straight into their state. No operand of one is itself state."""
    scatters = {state: as_scatter_into(state, x) for state, x in updates.items()}
    return {
        state: x
        for state, x in scatters.items()
        if x is not None and not any(behind_broadcast(y) in updates for y in x.inputs[1:])
    }


def _may_inline(node: Node, states: Container[Node]) -> bool:
    """Whether a kernel that computes `node` for itself might read any of `states`."""
    cone = postorder([node], lambda x: () if x.op in ALWAYS_KEPT else x.inputs)
    return any(x in states for x in cone)


class _Scope:
    """Schedules a graph, or the body of one of its scans."""

    def __init__(
        self,
        roots: Sequence[Node],
        forced: Sequence[Node],
        places: Mapping[Node, Access],
        fusion_level: int,
        numbers: Iterable[int],
        limits: Limits,
    ) -> None:
        roots = [*roots, *limits.stored]
        self.units = Units(
            roots, kept_values(roots, [*forced, *limits.stored], fusion_level), limits.prefixes
        )
        self._places, self._level, self._numbers = dict(places), fusion_level, iter(numbers)

    def _locate(self, node: Node) -> Access:
        """Where the first element of a kept node is."""
        if node in self.units.homes:
            return self._target(self.units.homes[node], node, Index())
        if node not in self._places:
            data = node.attrs["data"] if node.op == "constant" else None
            buffer = Buffer(
                "constant" if data else "arena", f"t{next(self._numbers)}", node.dtype, node.size, data
            )
            self._places[node] = Access(buffer, Index())
        return self._places[node]

    def _target(self, target: Target, node: Node, position: Index) -> Access:
        """Where the element of `node` at `position` goes."""
        place = target.within if isinstance(target.within, Access) else self._locate(target.within)
        return Access(place.buffer, place.index + target.index(node, position))

    def _resolve(self, node: Node, position: Index) -> Access:
        """Where an element is, of a kept node or of a view of one."""
        source, position = views.resolve(node, position, self.units.kept)
        place = self._locate(source)
        return Access(place.buffer, place.index + position)

    def statements(self, wanted: Sequence[Unit]) -> list[Statement]:
        groups = Fusion(self.units, self._locate, self._level).run(ordered(self.units, wanted))
        in_memory = _read_by_other_groups(groups) | self.units.homes.keys()
        return [self._statement(group, in_memory) for group in groups]

    def _statement(self, group: Group, in_memory: set[Node]) -> Statement:
        first = group.members[0]
        origins = tuple(dict.fromkeys(unit.node.origin for unit in group.members if unit.node.origin))
        if check := first.check:
            return Require(self._resolve(first.node, Index()), check.error, check.message, origins)
        if group.kind == "call":
            return self._call(first.node, origins)
        if group.kind == "scan":
            return self._loop(first.node)
        return self._kernel(group, in_memory, origins)

    def _kernel(self, group: Group, in_memory: set[Node], origins: tuple[str, ...]) -> Kernel:
        assert group.space
        lowering = Lowering(group.space, self.units.kept, self._locate)
        stores = []
        for unit in group.members:
            value, position = lowering.add(unit)
            if unit.target or unit.node in in_memory:
                access = self._target(unit.target or Target(unit.node), unit.node, position)
                adds = unit.kind == "scatter_add" and "overwrites" not in unit.node.attrs
                stores.append(Store(access, value, accumulate=adds))
        outer, body = group.space.outer, tuple(lowering.body)
        first = group.members[0]
        if lowering.operands:
            depth = views.matmul_space(first.node).depth
            kernel = Kernel(outer, (depth,), body, tuple(stores), lowering.operands, origins)
            if prefix := marked_prefix(first.node):
                return self._limited(kernel, depth, prefix)
        else:
            kernel = with_affine_indices(Kernel(outer, group.space.inner, body, tuple(stores), None, origins))
        if first.prefix is None:
            return kernel
        return self._limited(kernel, next(v for v in kernel.outer if v.extent > 1), first.prefix)

    def _limited(self, kernel: Kernel, variable: Var, prefix: Prefix) -> Kernel:
        count, start, size = prefix.rows
        return dataclasses.replace(kernel, limit=Limit(variable, self._resolve(count, Index()), start, size))

    def _view(self, node: Node) -> View:
        axes = views.axes_of(node)
        access = self._resolve(node, ravel(axes) if node.size else Index())
        strides = contiguous_strides(node.shape)  # what axes of size one keep
        for number, axis in enumerate(axes):
            if axis.extent > 1:
                strides[number] = access.index.stride(axis) or 0
        return View(access.buffer, access.index.constant, node.shape, tuple(strides))

    def _call(self, node: Node, origins: tuple[str, ...]) -> Call:
        used = {x.attrs["position"]: self._view(x) for x in self.units.results[node]}
        results = tuple(used.get(position) for position in range(len(node.attrs["types"])))
        return Call(node.attrs, tuple(map(self._view, node.inputs)), results, origins)

    def _loop(self, node: Node) -> Loop:
        scan = Scan.of(node)
        time = Var("t", scan.length)

        def entry(stack: Node, offset: int = 0) -> Access:
            """Where the entry `time + offset` of a stack starts."""
            start, entry_size = self._resolve(stack, Index()), stack.size // stack.shape[0]
            return Access(start.buffer, start.index + (Index.of(time) + offset) * entry_size)

        places = {x.param: entry(x.source) for x in scan.sequences}
        places |= {x.param: self._resolve(x.source, Index()) for x in scan.invariants}
        for carry, result in zip(scan.carries, scan.carry_results):
            places[carry.param] = entry(scan.stack(result), scan.carry_offset)
        read_outside = {x.attrs["position"] for x in self.units.results[node]}
        needed = [x for x in scan.results if x.carry or x.position in read_outside]
        body = _Scope([x.value for x in needed], [], places, self._level, self._numbers, Limits())
        wanted = []
        for result in needed:
            wanted += body.units.deliver(result.value, entry(scan.stack(result), result.offset))
        kernels = tuple(x for x in body.statements(wanted) if isinstance(x, Kernel))
        origins = tuple(dict.fromkeys(name for kernel in kernels for name in kernel.origins))
        return Loop(time, scan.reverse, kernels, origins)


def _read_by_other_groups(groups: Sequence[Group]) -> set[Node]:
    """The values that cannot stay in the registers of the kernel that computes them."""
    found = set()
    for group in groups:
        computed_here = {unit.node for unit in group.members if not unit.target and not unit.check}
        found |= {x for unit in group.members for x in unit.reads} - computed_here
    return found
