"""model.cpp and nnf_model.h: the C interface over the generated programs, and the table of their tensors."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ...graph.ir import Graph, Node, type_name
from ...schedule.program import Buffer, Program
from ..cpu.machine import round_up
from ..cpu.source import ARENA, FIRST_BUFFER, SCRATCH, CppSource
from . import weights

_ALIGNMENT = 64  # as in runtime.h
_LITERAL_LINE = 100  # bytes of a string on one line of source
_C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "uint16_t",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
_PURPOSES = {"step": "One training step.", "predict": "The model's output, in eval mode."}
_TENSOR_STRUCT = """\
struct Tensor {
  const char *name;
  size_t name_bytes;                // a name may hold a zero byte
  const char *key, *dtype, *shape;  // as JSON, for the weights file
  const char *alias;                // another key that a file may have for it
  size_t offset, bytes;             // in the model's memory
  bool optional;                    // whether nnf_load takes a file without it
};"""


class Placement(NamedTuple):
    """Named stretches of a model's memory."""

    offsets: Mapping[str, int]
    end: int

    @staticmethod
    def of(sizes: Iterable[tuple[str, int]], start: int = 0) -> "Placement":
        offsets = {}
        for name, size in sizes:
            offsets[name] = start
            start += round_up(max(size, 1), _ALIGNMENT)
        return Placement(offsets, start)


def _literal(data: str | bytes) -> str:
    """A C string that holds any bytes."""
    spelled = list(map(_in_a_literal, weights.encoded(data) if isinstance(data, str) else data))
    lines = ["".join(spelled[i : i + _LITERAL_LINE]) for i in range(0, len(spelled), _LITERAL_LINE)]
    return '"' + '"\n  "'.join(lines) + '"'


def _in_a_literal(byte: int) -> str:
    character = chr(byte)
    if character in '"\\?':  # two question marks could start a trigraph
        return f"\\{character}"
    return character if " " <= character <= "~" else f"\\{byte:03o}"


@dataclass(frozen=True)
class CFunction:
    """`nnf_step` or `nnf_predict`. Results are made in the model's memory, and copied out on success."""

    name: str
    graph: Graph
    program: Program
    source: CppSource
    state: Placement

    @functools.cached_property
    def _inputs(self) -> dict[str, str]:
        """The C parameter for each input of the batch."""
        fed = [name for name in self.graph.inputs if name not in self.state.offsets]
        return {name: f"input_{i}" for i, name in enumerate(fed)}

    @functools.cached_property
    def _outputs(self) -> dict[str, str]:
        """The C parameter for each result."""
        names = enumerate(self.graph.outputs)
        return {name: "loss" if name == "loss" else f"output_{i}" for i, name in names}

    @functools.cached_property
    def workspace(self) -> Placement:
        """What a call works in, after the state. Results go by their parameters' names."""
        results = [(self._outputs[buffer.name], buffer.nbytes) for buffer, _ in self.program.outputs]
        sizes = [("arena", self.program.arena_bytes), ("scratch", self.source.scratch_bytes), *results]
        return Placement.of(sizes, self.state.end)

    def _parameters(self) -> tuple[dict[str, Node], dict[str, Node]]:
        """The value behind each parameter: those of the batch, and those of the results."""
        return (
            {parameter: self.graph.inputs[name] for name, parameter in self._inputs.items()},
            {parameter: self.graph.outputs[name] for name, parameter in self._outputs.items()},
        )

    def _signature(self) -> str:
        inputs, outputs = self._parameters()
        parameters = [
            "nnf_model *model",
            *(f"const {_C_TYPES[x.dtype]} *{name}" for name, x in inputs.items()),
            *(f"{_C_TYPES[x.dtype]} *{name}" for name, x in outputs.items()),
        ]
        return f"nnf_status nnf_{self.name}({', '.join(parameters)})"

    def declaration(self) -> str:
        inputs, outputs = self._parameters()
        lines = [f"/* {_PURPOSES[self.name]} A result that is not wanted may be NULL."]
        lines += [f" *   {name}: {type_name(x.shape, x.dtype)}" for name, x in (inputs | outputs).items()]
        return "\n".join([*lines, " */", f"{self._signature()};"])

    @property
    def _entry(self) -> str:
        return f"nnf_run_{self.name}_program"

    def kernels(self) -> str:
        """Each program is generated in the same namespace, so a macro keeps the two apart."""
        return f"#define nnf nnf_{self.name}_program\n{self.source.whole(self._entry)}"

    def definition(self) -> str:
        run = self._entry
        messages = ['""', *(_literal(check.message) for check in self.source.checks)]
        any_is_null = " || ".join(f"!{name}" for name in ("model", *self._inputs.values()))
        body = [
            *self._constants(),
            f"static const char *const failures[] = {{{', '.join(messages)}}};",
            f"if ({any_is_null}) return NNF_BAD_ARGUMENT;",
            "char *const memory = model->memory;",
            "void *const table[] = {",
            *(f"  {pointer}," for pointer in self._table()),
            "};",
            f"if (int failed = {run}(table)) {{",
            "  model->batch_error = failures[failed];",
            "  return NNF_BAD_BATCH;",
            "}",
            *(self._copy_out(buffer) for buffer, _ in self.program.outputs),
            "return NNF_OK;",
        ]
        lines = [f'extern "C" int {run}(void *const *table);', "", f"{self._signature()} {{"]
        return "\n".join([*lines, *(f"  {line}" for line in body), "}", ""])

    def _constants(self) -> Iterable[str]:
        for position, buffer in enumerate(self.source.buffers):
            if buffer.data:
                data = _literal(weights.raw_bytes(buffer.data.tensor))
                yield f"alignas({_ALIGNMENT}) static const char constant_{position}[] = {data};"

    def _table(self) -> list[str]:
        table = ["nullptr"] * FIRST_BUFFER  # one thread needs no pool
        table[ARENA], table[SCRATCH] = self._in_workspace("arena"), self._in_workspace("scratch")
        return table + [
            self._pointer(buffer, position) for position, buffer in enumerate(self.source.buffers)
        ]

    def _in_workspace(self, name: str) -> str:
        return f"memory + {self.workspace.offsets[name]}"

    def _pointer(self, buffer: Buffer, position: int) -> str:
        if buffer.data:
            return f"(void *)constant_{position}"
        if buffer.kind == "output":
            return self._in_workspace(self._outputs[buffer.name])
        if buffer.name in self.state.offsets:
            return f"memory + {self.state.offsets[buffer.name]}"
        return f"(void *){self._inputs[buffer.name]}"

    def _copy_out(self, buffer: Buffer) -> str:
        result = self._outputs[buffer.name]
        return f"if ({result}) memcpy({result}, {self._in_workspace(result)}, {buffer.nbytes});"


def model_header(functions: Sequence[CFunction]) -> str:
    template = Path(__file__).with_name("interface.h").read_text(encoding="utf-8")
    return template.replace("@FUNCTIONS@", "\n\n".join(function.declaration() for function in functions))


def model_source(
    functions: Sequence[CFunction],
    tensors: Mapping[str, torch.Tensor],
    state: Placement,
    rates: Sequence[str],
    required: Container[str],
    aliases: Mapping[str, str],
) -> str:
    rows = [
        _tensor_row(name, aliases.get(name, name), x, state.offsets[name], name not in required)
        for name, x in tensors.items()
    ]
    rate_names = ", ".join([*map(_literal, rates), "nullptr"])
    return "\n".join(
        [
            "#include <stddef.h>",
            "",
            _TENSOR_STRUCT,
            "static const Tensor TENSORS[] = {",
            *rows,
            "  {},",
            "};",
            f"static const char *const LEARNING_RATES[] = {{{rate_names}}};",
            f"static const size_t MEMORY_BYTES = {max(function.workspace.end for function in functions)};",
            f"static const char FILE_HEADER[] = {_literal(weights.file_header(tensors))};",
            "",
            '#include "runtime.h"',
            "",
            *(function.definition() for function in functions),
        ]
    )


def _tensor_row(name: str, alias: str, tensor: torch.Tensor, offset: int, optional: bool) -> str:
    in_the_file = (weights.key_of(name), weights.DTYPES[tensor.dtype], tensor.shape, weights.key_of(alias))
    fields = [
        _literal(name),
        str(len(weights.encoded(name))),
        *(_literal(weights.compact_json(value)) for value in in_the_file),
        str(offset),
        str(tensor.nbytes),
        "true" if optional else "false",
    ]
    return f"  {{{', '.join(fields)}}},"
