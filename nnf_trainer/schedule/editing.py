"""Makes new kernels from finished ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .index import Digit, Index, Lookup, Var, ravel
from .program import Access, Instruction, Kernel, Store


def with_accesses(kernel: Kernel, moved: Callable[[Access], Access]) -> Kernel:
    body = tuple(replace(x, attr=moved(x.attr)) if x.op == "load" else x for x in kernel.body)
    stores = tuple(replace(store, access=moved(store.access)) for store in kernel.stores)
    operands = kernel.operands and (moved(kernel.operands[0]), moved(kernel.operands[1]))
    return replace(kernel, body=body, stores=stores, operands=operands)


def with_affine_indices(kernel: Kernel) -> Kernel:
    """Splits loop variables wherever that does away with a division."""
    while split := _division(kernel):
        variable, inner_extent = split
        parts = (
            Var(f"{variable.name}a", variable.extent // inner_extent),
            Var(f"{variable.name}b", inner_extent),
        )
        outer, inner = (
            tuple(part for v in variables for part in (parts if v == variable else [v]))
            for variables in (kernel.outer, kernel.inner)
        )
        kernel = replace(substituted(kernel, {variable: ravel(parts)}), outer=outer, inner=inner)
    return kernel


def _division(kernel: Kernel) -> tuple[Var, int] | None:
    indices = [*(x.index for x in kernel.body if x.index), *(access.index for access in kernel.writes)]
    for atom in (atom for index in indices for atom in index.atoms() if isinstance(atom, Digit)):
        for variable, weight in atom.base.terms:
            for unit in (atom.divisor, atom.divisor * atom.extent):
                steps, left = divmod(unit, abs(weight))
                fits = not left and 1 < steps < variable.extent and variable.extent % steps == 0
                if fits and isinstance(variable, Var) and variable in (*kernel.outer, *kernel.inner):
                    return variable, steps
    return None


def substituted(kernel: Kernel, values: dict[Var, Index]) -> Kernel:
    """The kernel with its variables replaced in every index."""
    body = [replace(x, attr=x.attr.substitute(values)) if x.op == "index" else x for x in kernel.body]
    kernel = replace(kernel, body=tuple(body))
    return with_accesses(kernel, lambda access: Access(access.buffer, access.index.substitute(values)))


def appended(
    first: Sequence[Instruction], kernel: Kernel, known: Callable[[Instruction], int | None]
) -> tuple[tuple[Instruction, ...], tuple[Store, ...]]:
    """The kernel's body after `first`, and its stores. `known` finds an instruction among `first`."""
    body, positions = list(first), list[int]()
    for x in kernel.body:
        position = known(x)
        if position is None:
            position, attr = len(body), x.attr
            if x.index:
                index = _renumbered(x.index, positions)
                attr = Access(attr.buffer, index) if x.op == "load" else index
            body.append(Instruction(x.op, x.dtype, tuple(positions[i] for i in x.args), attr))
        positions.append(position)
    stores = tuple(
        Store(
            Access(s.access.buffer, _renumbered(s.access.index, positions)), positions[s.value], s.accumulate
        )
        for s in kernel.stores
    )
    return tuple(body), stores


def _renumbered(index: Index, positions: Sequence[int]) -> Index:
    terms = []
    for atom, weight in index.terms:
        if isinstance(atom, Lookup):
            atom = Lookup(positions[atom.value], atom.extent)
        elif isinstance(atom, Digit):
            atom = Digit(_renumbered(atom.base, positions), atom.divisor, atom.extent)
        terms.append((atom, weight))
    return Index(tuple(terms), index.constant)
