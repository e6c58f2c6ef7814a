"""What a file from one of torch's two exporters says of the module that it came from."""

import collections
import re
from collections.abc import Iterator, Mapping

import onnx

from .element_types import to_proto, to_torch, torch_dtype
from .importer import all_nodes

# An exporter rearranges the weights of these ops, which changes nothing about how they train.
_REARRANGING = ("MatMul", "Gemm", "LSTM", "GRU", "RNN", "PRelu")
# The TorchScript exporter names a module's own tensors by their paths, and those that it computed otherwise.
_ATTRIBUTE_PATH = re.compile(r"(?!\d+$)\w+(\.\w+)*")
_COMPUTED = re.compile(r"onnx::\w+|\d+")
_TEMPORARY = re.compile(r"val_\d+")  # a constant or an intermediate value of the dynamo exporter's own


class Provenance:
    """Which initializers were parameters, and which buffers. For another tool's file, all sets are empty."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        signature = _metadata(graph).get("pkg.torch.export.ExportedProgram.graph_signature", "")
        self._variables = {name: x for x, name in re.findall(r"(\w+): PARAMETER target='(.*)'", signature)}
        self._is_torchscript = model.producer_name == "pytorch" and not signature
        stored = {tensor.name for tensor in graph.initializer}
        notes = {info.name: _metadata(info) for info in graph.value_info if signature and info.name in stored}
        self._folded_from = {
            name: set(re.findall(r"'([^']*)'", note["pkg.onnxscript.optimizer.folded_from"]))
            for name, note in notes.items()
            if "pkg.onnxscript.optimizer.folded_from" in note
        }
        self.declared = stored & self._variables.keys()  # the parameters themselves
        from_parameters = {name for name, x in self._folded_from.items() if x & self._variables.keys()}
        self.derived = from_parameters - self.declared  # computed from parameters by constant folding
        kinds = {name: x.get("pkg.torch.export.graph_signature.InputSpec.kind") for name, x in notes.items()}
        self.fixed = {name for name, kind in kinds.items() if kind in ("BUFFER", "CONSTANT_TENSOR")}
        self.fixed |= self._folded_from.keys() - self.derived - self.declared
        # The TorchScript exporter does not say which of a module's tensors were parameters.
        self.undecided = set(filter(_ATTRIBUTE_PATH.fullmatch, stored)) if self._is_torchscript else set()

    def doubts(self, copies: Mapping[str, str]) -> Iterator[str]:
        """Why the weights may not train as the module's did. `copies` is from `separate_copies`."""
        if self._is_torchscript:
            causes, advice = list(self._torchscript_doubts(copies)), "do_constant_folding=False"
        else:
            causes, advice = list(self._dynamo_doubts()), "optimize=False"
        if causes:
            yield f"{'; '.join(causes)}. To keep the module's own weights, export it with {advice}"

    def _only_rearranged(self) -> set[str]:
        readers = collections.defaultdict(set)
        for node in all_nodes(self._graph):
            for name in node.input:
                readers[name].add(node.op_type)
        return {name for name, ops in readers.items() if ops.issubset(_REARRANGING)}

    def _dynamo_doubts(self) -> Iterator[str]:
        homes = {x: [name for name in self.derived if x in self._folded_from[name]] for x in self._variables}
        # The signature also lists second names of tied weights, and unused ones. No node mentions those.
        notes = [_metadata(node) for node in all_nodes(self._graph)]
        mentioned = set(re.findall(r"%(\w+)", " ".join(x.get("pkg.torch.onnx.fx_node", "") for x in notes)))
        was_rewritten = any("pkg.onnxscript.rewriter.rule_name" in x for x in notes)
        gone = [x for x, names in homes.items() if not names and x not in self.declared]
        if gone := [x for x in gone if was_rewritten or self._variables[x] in mentioned]:
            yield f"the exporter merged {listed(gone)} with equal weights, or folded them away"
        if split := [x for x, names in homes.items() if len(names) + (x in self.declared) > 1]:
            yield f"{listed(split)} became several tensors, which train apart"
        rearranged = self._only_rearranged()

        def trains_as_its_source(name: str) -> bool:
            sources = self._folded_from[name]
            uses_no_buffer = all(x in self._variables or _TEMPORARY.fullmatch(x) for x in sources)
            return name in rearranged and uses_no_buffer

        if computed := [name for name in sorted(self.derived) if not trains_as_its_source(name)]:
            sources = [x for x, names in homes.items() if set(names).intersection(computed)]
            yield f"{listed(computed)} were computed from {listed(sources)}, and train in their place"

    def _torchscript_doubts(self, copies: Mapping[str, str]) -> Iterator[str]:
        tensors = {x.name: x for x in self._graph.initializer if torch_dtype(x.data_type).is_floating_point}
        folded = [name for name in tensors if _COMPUTED.fullmatch(name)]
        pairs = [(a, b) for a, b in copies.items() if a in folded or b in folded]
        pairs += _transposes(
            [tensors[name] for name in folded], [x for x in tensors.values() if x.name not in folded]
        )
        if pairs:
            equal = listed([f"{a} and {b}" for a, b in pairs])
            yield f"the equal weights {equal} train apart, but may have been one that is used several times"
        if computed := sorted(set(folded) - self._only_rearranged()):
            yield f"{listed(computed)} were computed from tensors that are gone, such as a BatchNorm's"


def _transposes(some: list[onnx.TensorProto], others: list[onnx.TensorProto]) -> Iterator[tuple[str, str]]:
    """The pairs of matrices of which one is the other's transpose, as a tied output layer's is."""
    by_content = collections.defaultdict(list)
    shapes = {tuple(reversed(x.dims)) for x in some if len(x.dims) == 2}
    for other in (x for x in others if tuple(x.dims) in shapes):
        by_content[hash(to_proto(to_torch(other).t()).raw_data)].append(other.name)
    for matrix in (x for x in some if by_content and len(x.dims) == 2):
        yield from ((matrix.name, name) for name in by_content.get(hash(matrix.raw_data), ()))


def _metadata(proto: onnx.GraphProto | onnx.ValueInfoProto | onnx.NodeProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
