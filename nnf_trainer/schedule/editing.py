"""Makes new kernels from finished ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .index import Digit, Index, Lookup, Var, ravel
from .program import Access, Instruction, Kernel, Store


def with_accesses(kernel: Kernel, moved: Callable[[Access], Access]) -> Kernel:
    """The kernel with `moved` applied to everything that it reads and writes."""
    body = tuple(replace(x, attr=moved(x.attr)) if x.op == "load" else x for x in kernel.body)
    stores = tuple(replace(store, access=moved(store.access)) for store in kernel.stores)
    operands = kernel.operands and (moved(kernel.operands[0]), moved(kernel.operands[1]))
    limit = kernel.limit and replace(kernel.limit, count=moved(kernel.limit.count))
    return replace(kernel, body=body, stores=stores, operands=operands, limit=limit)


def with_affine_indices(kernel: Kernel) -> Kernel:
    """Splits loop variables wherever that does away with a division."""
    while division := _division(kernel):
        variable, low_extent = division
        high = Var(f"{variable.name}a", variable.extent // low_extent)
        low = Var(f"{variable.name}b", low_extent)
        kernel = replace(
            substituted(kernel, {variable: ravel([high, low])}),
            outer=_spliced(kernel.outer, variable, (high, low)),
            inner=_spliced(kernel.inner, variable, (high, low)),
        )
    return kernel


def _spliced(variables: Sequence[Var], old: Var, new: Sequence[Var]) -> tuple[Var, ...]:
    return tuple(part for v in variables for part in (new if v == old else [v]))


def _division(kernel: Kernel) -> tuple[Var, int] | None:
    """A loop variable that some index divides, and after how many of its steps the quotient changes."""
    indices = [*(x.index for x in kernel.body if x.index), *(access.index for access in kernel.writes)]
    digits = (atom for index in indices for atom in index.atoms() if isinstance(atom, Digit))
    for digit in digits:
        for variable, weight in digit.base.terms:
            if not isinstance(variable, Var) or variable not in (*kernel.outer, *kernel.inner):
                continue
            for boundary in (digit.divisor, digit.divisor * digit.extent):  # where it changes, and wraps
                period, left_over = divmod(boundary, abs(weight))
                if not left_over and 1 < period < variable.extent and variable.extent % period == 0:
                    return variable, period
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
    body = list(first)
    positions: list[int] = []  # in `body`, of each of the kernel's instructions
    for x in kernel.body:
        position = known(x)
        if position is None:
            position = len(body)
            body.append(_renumbered_instruction(x, positions))
        positions.append(position)
    stores = []
    for store in kernel.stores:
        access = Access(store.access.buffer, _renumbered(store.access.index, positions))
        stores.append(Store(access, positions[store.value], store.accumulate))
    return tuple(body), tuple(stores)


def _renumbered_instruction(x: Instruction, positions: Sequence[int]) -> Instruction:
    attr = x.attr
    if x.op == "load":
        attr = Access(attr.buffer, _renumbered(attr.index, positions))
    elif x.op == "index":
        attr = _renumbered(attr, positions)
    return Instruction(x.op, x.dtype, tuple(positions[i] for i in x.args), attr)


def _renumbered(index: Index, positions: Sequence[int]) -> Index:
    terms = []
    for atom, weight in index.terms:
        if isinstance(atom, Lookup):
            atom = Lookup(positions[atom.value], atom.extent)
        elif isinstance(atom, Digit):
            atom = Digit(_renumbered(atom.base, positions), atom.divisor, atom.extent)
        terms.append((atom, weight))
    return Index(tuple(terms), index.constant)
