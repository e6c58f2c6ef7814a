"""The CPU back end: generated C++, built with the system's compiler."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch

from ...errors import UnsupportedError
from ...graph.calls import storable
from ...graph.ir import Graph, Rewrite
from ...graph.text import format_graph
from ...schedule.program import Program, format_program
from ...schedule.scheduler import schedule, to_primitives
from ...support.files import write_file
from .. import aten_calls
from ..base import Options
from . import libraries, openmp
from .attention import fused
from .bfloat16 import on_bfloat16_operands
from .building import Builder
from .compiler import find_compiler
from .executable import Native
from .library import library_call
from .loading import REPEAT, RUN
from .machine import Machine
from .manifest import Manifest
from .matmul import multiplier, packer
from .panels import share_packing
from .phases import by_phases
from .rewrites import for_vector_loops, in_single_precision
from .syntax import TYPES
from .winograd import by_winograd

storable(aten_calls.matmul)
storable(aten_calls.addmm)


def lower(
    graph: Graph, options: Options, library: Rewrite = lambda node: None, machine: Machine | None = None
) -> Program:
    """With no `library`, the only calls are those that the graph has. With no `machine`, it suits any."""
    graph = _expanded(graph, library, machine).rewritten(in_single_precision)
    graph = graph.rewritten(for_vector_loops)
    if machine and machine.bfloat16_dots:
        graph = graph.rewritten(on_bfloat16_operands)
    edit = functools.partial(share_packing, machine=machine)
    program = schedule(graph, options.fusion_level, frugal=True, limited=True, edit=edit)
    if options.workdir:
        write_file(options.workdir / "primitives.txt", format_graph(graph))
        write_file(options.workdir / "program.txt", format_program(program))
    if unknown := {str(buffer.dtype) for buffer in program.buffers if buffer.dtype not in TYPES}:
        raise UnsupportedError(f"generated code has no {', '.join(sorted(unknown))} tensors")
    if any(buffer.size >= 2**31 for buffer in program.buffers):
        raise UnsupportedError("generated code takes no tensor of 2**31 elements or more")
    return program


def _expanded(graph: Graph, library: Rewrite, machine: Machine | None) -> Graph:
    graph = graph.rewritten(lambda node: by_winograd(node, machine) or by_phases(node))
    return to_primitives(graph, lambda node: fused(node) or library(node))


def build(graph: Graph, options: Options) -> Native:
    builder = _builder(lambda: graph, options)
    manifest = builder.manifest()
    if options.workdir:
        for number, batch in enumerate(libraries.batches(manifest.image.functions, options.source_files)):
            write_file(options.workdir / f"step{number}.cpp", libraries.source_of(batch))
    return Native(manifest, options, builder)


def prepare() -> None:
    """Has the code that nearly every step needs compiled in the background, unless the cache has it."""
    with contextlib.suppress(UnsupportedError, PermissionError):  # `build` meets these again, and raises them
        compiler = find_compiler()
        transposer = packer("f32", compiler.machine(1).vector_bytes // 4, "transposing")
        libraries.PendingCode([RUN, REPEAT, multiplier("f32"), transposer], compiler, files=1)


def primitives(graph: Graph) -> Graph:
    """With composites expanded as `build` would, for a caller that cuts the graph into several programs."""
    return _expanded(graph, _library(), find_compiler().machine(1))


def _builder(graph: Callable[[], Graph], options: Options) -> Builder:
    library, compiler = _library(), find_compiler()
    machine = compiler.machine(openmp.available_threads())
    return Builder(lambda: lower(graph(), options, library, machine), compiler)


def _library() -> Rewrite:
    # On AMD's processors, MKL is slower than our matmuls even on the largest.
    compiler = find_compiler()
    has_bfloat16 = compiler.has_matrix_units and bool(torch.backends.mkldnn.enabled)
    return functools.partial(library_call, products=not compiler.targets_amd, bfloat16=has_bfloat16)


def surroundings() -> tuple[str, ...]:
    """All that decides the generated code, besides our own source, the graph and the options."""
    compiler = find_compiler()
    of_torch = torch.backends.cpu.get_cpu_capability(), torch.backends.mkldnn.enabled
    return (*compiler.command, compiler.macros, repr((openmp.available_threads(), of_torch)))


def stored(executable: Native) -> dict[str, bytes] | None:
    """The files from which `restored` makes the executable again, if it can."""
    return executable.manifest.to_files()


def restored(files: Mapping[str, bytes], graph: Callable[[], Graph], options: Options) -> Native:
    """It asks for the graph only to make a report."""
    return Native(Manifest.from_files(files), options, _builder(graph, options))
