"""Writes the folder: the source of each program, the C interface over them, the weights and a Makefile."""

import shutil
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from ...errors import UnsupportedError
from ...graph.ir import Graph
from ...schedule.program import Program, summary
from .. import cpu
from ..base import Options
from ..cpu.compiler import FLAGS, HEADERS
from ..cpu.machine import Machine
from ..cpu.source import render
from . import weights
from .folder import exporting_to
from .interface import CFunction, Placement, model_header, model_source

_RUNTIME_HEADERS = [
    Path(__file__).with_name(name) for name in ("runtime.h", "safetensors.h", "json.h", "nnf_files.h")
]
_MAKEFILE = f"""\
# For another processor, set CXX and ARCH: make CXX=aarch64-linux-gnu-g++ ARCH=-mcpu=cortex-a76
ARCH ?= $(if $(filter aarch64 arm64,$(shell uname -m)),-mcpu,-march)=native
FLAGS = {" ".join(FLAGS)} -fPIC

libnnf_model.a: model.o step.o predict.o
\t$(AR) rcs $@ $^

%.o: %.cpp $(wildcard *.h)
\t$(CXX) $(FLAGS) $(ARCH) $(CXXFLAGS) -c $<

.PHONY: clean
clean:
\t$(RM) *.o libnnf_model.a
"""


def write_library(
    folder: Path,
    step: Graph,
    predict: Graph,
    tensors: Mapping[str, torch.Tensor],
    rates: Sequence[str],
    required: Container[str],
    aliases: Mapping[str, str],
) -> None:
    """`tensors` holds every input but the batch.

    Among them, `rates` names the learning rates, and `required` those that any file to load must have.
    `aliases` gives some a second name, under which a file may have them.
    """
    graphs, tensors = {"step": step, "predict": predict}, weights.in_file_order(tensors)
    programs = {name: cpu.lower(graph, Options(torch.device("cpu"))) for name, graph in graphs.items()}
    _require_no_calls(programs.values())
    state = Placement.of((name, x.nbytes) for name, x in tensors.items())
    functions = [
        CFunction(name, graphs[name], program, render(program, _machine()), state)
        for name, program in programs.items()
    ]
    files = {
        "nnf_model.h": model_header(functions),
        "model.cpp": model_source(functions, tensors, state, rates, required, aliases),
        **{f"{function.name}.cpp": function.kernels() for function in functions},
        "Makefile": _MAKEFILE,
    }
    with exporting_to(folder) as new:
        for name, text in files.items():
            (new / name).write_text(text, encoding="utf-8")
        for header in (*HEADERS, *_RUNTIME_HEADERS):
            shutil.copyfile(header, new / header.name)
        weights.write_weights(new / "weights.safetensors", tensors)


def _require_no_calls(programs: Iterable[Program]) -> None:
    statements = [statement for program in programs for statement in program.steps]
    if needed := sorted({summary(x) for x in statements if x.kind == "call"}):
        raise UnsupportedError(f"these ops need torch, and have no generated code: {', '.join(needed)}")


def _machine() -> Machine:
    """Tiles suit this processor. The source is correct on any other."""
    match torch.backends.cpu.get_cpu_capability():
        case "AVX512":
            return Machine(vector_bytes=64, registers=32, threads=1)
        case "AVX2":
            return Machine(vector_bytes=32, registers=16, threads=1)
    return Machine(vector_bytes=16, registers=16, threads=1)
