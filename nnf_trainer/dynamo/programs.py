"""The forward program of a recording, and a backward program for each route that gradients take."""

import threading
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import pipeline
from ..backends.base import Executable
from ..codegen_flags import Flags
from ..errors import UnsupportedError
from ..frontend.autograd.grads import gradient_name
from ..frontend.results import Computed, all_of, cropped, evaluator, outputs_in
from ..frontend.tracing.batch import padded
from ..frontend.tracing.fakes import memory_order
from ..graph import autodiff, composites, ops
from ..graph.ir import Graph, Node, behind_views, substitute, toposort
from ..graph.op_table import OPS
from ..graph.outline import Census
from ..graph.verify import verify_graph
from ..pipeline import positions_name
from ..schedule.limits import selections_among
from .nodes import SavedTensors
from .partition import partition
from .recording import Recording
from .saved_rows import SavedRows, extended

_CUT = "cut_{}"
_ROUNDING = 1e-2  # what two runs may differ by, with a sum in another order in half precision


class Request(NamedTuple):
    """What a backward program is to compute."""

    used: tuple[int, ...]  # the places in `Recording.differentiable` of the outputs that have a cotangent
    cut: tuple[int, ...] = ()  # the exposed tensors at which gradients stop, and whose own are wanted


class _Saved(NamedTuple):
    """How a backward program takes a tensor that was saved."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: list[int] | None = None  # of the axes of an argument, if it was not contiguous
    is_trimmed: bool = False  # whether only its first elements were saved

    def as_input(self, tensor: Tensor) -> Tensor:
        """A hook may have unpacked it with other strides, and an argument may have been given other data."""
        tensor = tensor if self.order is None else tensor.permute(self.order)
        tensor = extended(tensor, self.shape) if self.is_trimmed else tensor
        if tensor.shape != self.shape or tensor.dtype != self.dtype:
            raise RuntimeError(
                f"a tensor that was saved for the backward pass as {self.dtype} {list(self.shape)} "
                f"is now {tensor.dtype} {list(tensor.shape)}"
            )
        return tensor.contiguous()


class _Program:
    """Takes a tensor for each of the graph's inputs that is at one of `positions`. It needs no others."""

    def __init__(
        self, graph: Graph, device: torch.device, flags: Flags, streams: frozenset[int], background: bool
    ) -> None:
        """With `background`, it is the first call that waits for the compiler."""
        needed = set(toposort(graph.roots))
        self.positions = [i for i, x in enumerate(graph.inputs.values()) if x in needed]
        graph = replace(graph, inputs={name: x for name, x in graph.inputs.items() if x in needed})
        verify_graph(graph)
        options = pipeline.options_for(device, tuple(graph.inputs), flags)
        options = replace(options, shared_streams=streams, among_eager=True, background=background)
        self.executable = pipeline.backend_for("native", device).build(graph, options)
        self._kind = device.type
        self._turn = threading.Lock()  # an executable has memory of its own

    def __call__(self, fed: list[Tensor]) -> list[Tensor]:
        """It may empty the list."""
        with self._turn:
            if not torch.is_autocast_enabled(self._kind):
                return self.executable.consume(fed)
            with torch.autocast(self._kind, enabled=False):
                return self.executable.consume(fed)


class BackwardPass:
    """Gives a gradient, or None, for each of `Programs.trained`, and then for each tensor of the cut."""

    def __init__(
        self,
        graph: Graph,
        program: _Program,
        saved: Sequence[_Saved],
        likes: Mapping[str, Tensor],
        padded: Mapping[int, int],
    ) -> None:
        """`padded` has the position of the argument behind each gradient that has padding."""
        self.program, self._padded = program, padded
        self._shapes = [x.shape for x in graph.inputs.values()][len(saved) :]  # of the cotangents
        self._saved = [(i, saved[i]) for i in program.positions if i < len(saved)]
        self._cotangents = [i - len(saved) for i in program.positions if i >= len(saved)]
        positions = {name: i for i, name in enumerate(graph.outputs)}
        self._positions = [positions.get(gradient_name(name)) for name in likes]
        self._sparse, self._permuted = [], []
        for i, (name, like) in enumerate(likes.items()):
            if positions_name(name) in positions:
                self._sparse.append((i, positions[positions_name(name)], like.shape))
            elif gradient_name(name) in positions and not like.is_contiguous():
                self._permuted.append((i, ops.inverse(memory_order(like.stride()))))

    def __call__(self, saved: SavedTensors, cotangents: Sequence[Tensor], args: Sequence[Any]) -> list[Any]:
        """It asks `saved` only for what it reads, since the rest may have been changed or freed."""
        fed = [each.as_input(saved[i]) for i, each in self._saved]
        saved.clear()
        for i in self._cotangents:
            cotangent, shape = cotangents[i].resolve_neg(), self._shapes[i]
            if cotangent.shape != shape:  # an output that is a vector has no padding between its elements
                cotangent = extended(cotangent, shape) if len(shape) == 1 else padded(cotangent, shape)
            fed.append(cotangent.contiguous())
        outputs = self.program(fed)
        gradients: list[Any] = [None if i is None else outputs[i] for i in self._positions]
        for i, position in self._padded.items():
            if gradients[i] is not None:
                gradients[i] = cropped(gradients[i], *args[position].shape)
        for i, order in self._permuted:
            gradients[i] = gradients[i].permute(order)
        for i, position, shape in self._sparse:
            counted = outputs[position] >= 0
            rows, values = outputs[position][counted], gradients[i][counted]
            gradients[i] = torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)
        return gradients


class Programs:
    def __init__(self, recording: Recording, flags: Flags) -> None:
        exported, self._device, self._flags = recording.exported, recording.device, flags
        graph, checkpoints = pipeline.forward_graph(exported, flags, self._device)
        self._activations = [graph.inputs[recording.names[i]] for i in recording.activations]
        # The tracer takes every argument for a weight, and so does not list it among a checkpoint's inputs.
        self._checkpoints = [replace(x, inputs=(*x.inputs, *self._activations)) for x in checkpoints]
        self._recording, self._inputs, self._sparse = recording, graph.inputs, exported.sparse
        names = [outputs_in(x)[0].name for x in recording.outputs]
        padded = {i: x for i, x in enumerate(recording.outputs) if isinstance(x, Computed)}
        self._real_sizes = {i: evaluator(all_of(x.operands[1:])) for i, x in padded.items()}
        self.overwritten = [i for i in recording.written if i not in recording.tracked]
        self._differentiable = [graph.outputs[names[i]] for i in recording.differentiable]
        self.output_count = len(names)
        names += [exported.updates[recording.names[i]] for i in self.overwritten]
        graph = replace(graph, outputs={name: graph.outputs[name] for name in names})
        self._cotangents = {
            f"cotangent_{i}": ops.placeholder(f"cotangent_{i}", x.shape, x.dtype)
            for i, x in enumerate(self._differentiable)
        }

        positions = {name: i for i, name in recording.names.items()}
        gradients = self._gradients(Request(tuple(range(len(self._differentiable)))), exported.trained)
        trained = [name for name in exported.trained if gradient_name(name) in gradients]
        if self._differentiable and not trained:
            raise UnsupportedError("its results require grad, but none of its arguments would get one")
        self.trained = [positions[name] for name in trained]
        self._likes = {name: exported.captured[name].to("meta") for name in trained}
        # For each differentiable output, the arguments from which it is computed.
        self.sources = [
            {
                positions[name]
                for x in toposort([output])
                if x.op == "input" and (name := x.attrs["name"]) in positions
            }
            for output in self._differentiable
        ]

        joint = replace(graph, outputs={**graph.outputs, **gradients})
        self.census = Census.of(joint)
        self._locate_inputs(recording, positions)
        # The dropouts that torch's own attention draws. Both passes seed it alike.
        self._masks = pipeline.backend("cuda").drawable_masks(joint) if self._device.type == "cuda" else {}
        self.library_streams = frozenset(self._masks)
        self._forward = self._program(self._saving(graph, joint, recording), background=True)
        self._fed = [self._places[i] for i in self._forward.positions]

    def _program(self, graph: Graph, background: bool = False) -> _Program:
        return _Program(graph, self._device, self._flags, self.library_streams, background)

    def _gradients(self, request: Request, wrt: Sequence[str]) -> dict[str, Node]:
        """As the outputs of a graph. Meanwhile an input stands for each value of the cut."""
        cut = {_CUT.format(i): self._exposed(i) for i in request.cut}
        stops = {
            x: ops.placeholder(name, x.shape, x.dtype)
            for name, output in cut.items()
            for x in [behind_views(output)]
        }

        def stopped(nodes: Sequence[Node]) -> tuple[Node, ...]:
            return tuple(substitute(nodes, stops) if stops else nodes)

        cotangents = list(self._cotangents.values())
        found = autodiff.gradients(
            stopped([self._differentiable[i] for i in request.used]),
            [cotangents[i] for i in request.used],
            [*(self._inputs[name] for name in wrt), *(stops[behind_views(x)] for x in cut.values())],
            [replace(x, inputs=stopped(x.inputs), outputs=stopped(x.outputs)) for x in self._checkpoints],
        )
        gradients = {name: x for name, x in zip([*wrt, *cut], found) if x is not None}
        if stops:
            restored = substitute(list(gradients.values()), {stop: x for x, stop in stops.items()})
            gradients = dict(zip(gradients, restored))
        for name in cut.keys() & gradients.keys():
            (gradients[name],) = substitute([cut[name]], {behind_views(cut[name]): gradients[name]})
        return pipeline.gradient_outputs(gradients, self._sparse)

    def _exposed(self, position: int) -> Node:
        if self._recording.padding:
            raise UnsupportedError("its sizes change")
        if position not in self._recording.exposed_outputs:
            raise UnsupportedError("it is a view of another tensor")
        return self._differentiable[self._recording.exposed_outputs[position]]

    def _expanded(self, graph: Graph) -> Graph:
        """Inside a composite and its gradient are the values that the two have in common."""
        if pipeline.BACKENDS.get(self._device.type) == "cpu":
            return pipeline.backend("cpu").primitives(graph)
        return graph.rewritten(lambda node: None if OPS[node.op].library else composites.expand(node))

    def _saving(self, graph: Graph, joint: Graph, recording: Recording) -> Graph:
        """The forward graph, with the values to store for the backward pass as further outputs."""
        arguments = {
            graph.inputs[recording.names[i]]: i
            for i in recording.tensors
            if recording.names[i] in graph.inputs
        }
        saved = {**recording.history.saved, **dict.fromkeys(recording.code.checkpointed, True)}
        saved_by_eager = {x for x, i in arguments.items() if i in saved and i not in recording.written}
        norms = [
            x for x in toposort(graph.roots) if x.op == "normalize" and _is_among(x.inputs[0], saved_by_eager)
        ]
        redone = (
            toposort(self._expanded(Graph({}, {str(i): x for i, x in enumerate(norms)})).roots)
            if norms
            else []
        )

        joint = self._expanded(joint)
        forward = replace(joint, outputs={name: joint.outputs[name] for name in graph.outputs})
        gradients = [x for name, x in joint.outputs.items() if name not in graph.outputs]
        constant = set(graph.inputs.values()).difference(arguments)
        skips_rows = pipeline.skips_rows("native", self._device)
        selections = selections_among(toposort(joint.roots)) if skips_rows else {}
        cotangents = list(self._cotangents.values())
        unsaved = {x for x in toposort(list(self._masks.values())) if x.op != "input"}
        self._partition = parts = partition(
            forward.roots, gradients, cotangents, constant, saved_by_eager, set(redone), selections, unsaved
        )
        self._rows = SavedRows(parts.stored, forward.roots, gradients if skips_rows else [])
        self.readers = parts.readers
        # The arguments whose own memory the backward programs read.
        self.referred_to = {
            arguments[x] for x in parts.kept if x in arguments
        } - recording.padding.shapes.keys()
        places = dict(zip(graph.inputs.values(), self._places))
        # Eager's view of an argument stays with the old memory if the argument gets another `.data`.
        self._kept = [(places[x], x in arguments and not saved[arguments[x]]) for x in parts.kept]
        self._saved = [_Saved(x.shape, x.dtype, self._orders.get(places[x])) for x in parts.kept]
        self._saved += [
            _Saved(x.shape, x.dtype, None, self._rows.is_trimmed(i)) for i, x in enumerate(parts.stored)
        ]
        stored = {f"saved_{i}": x for i, x in enumerate(self._rows.outputs)}
        return replace(forward, outputs={**forward.outputs, **stored})

    def _locate_inputs(self, recording: Recording, positions: Mapping[str, int]) -> None:
        """Inputs come from the arguments, and after those from `_constants`, the numbers and the seed."""
        exported = recording.exported
        constants = [name for name in exported.captured if name not in positions]
        self._constants = [exported.captured[name].to(self._device) for name in constants]
        order = [*positions, *constants, *exported.fed, exported.seed]
        places = {name: i for i, name in enumerate(order)}
        self._places = [places[name] for name in self._inputs]
        self._orders = {
            places[name]: memory_order(x.stride())
            for name, x in exported.captured.items()
            if not x.is_contiguous()
        }

    def cropped(self, outputs: Sequence[Tensor], values: Sequence[Any]) -> list[Tensor]:
        """The outputs of `forward` with their real sizes, which are among the call's numbers."""
        real = list(outputs)
        for i, sizes in self._real_sizes.items():
            real[i] = cropped(outputs[i], *sizes((), values))
        return real

    def forward(self, args: Sequence[Any], scalars: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and then the next values of the `overwritten` arguments, and the saved tensors.

        `scalars` are the fed numbers and the seed. Call it with grad disabled.
        """
        given, orders = (*self._recording.padding.pad(args), *self._constants, *scalars), self._orders
        outputs = self._forward(
            [given[i].permute(orders[i]).contiguous() if i in orders else given[i] for i in self._fed]
        )
        count = self.output_count + len(self.overwritten)
        kept = [given[i].detach() if as_view else given[i] for i, as_view in self._kept]
        return outputs[:count], [*kept, *self._rows.trimmed(outputs[count:])]

    def would_store(
        self, saved: SavedTensors, args: Sequence[Any], scalars: Sequence[Tensor], used: Set[int]
    ) -> bool:
        """Whether these arguments still give the values that were stored for the `used` outputs.

        A write through `.data` shows in no other way.
        """
        with torch.no_grad():
            again = self.forward(args, scalars)[1]
            stored = [i for i in range(len(self._kept), len(again)) if self.readers[i] & used]
            return all(
                saved[i].shape == again[i].shape
                and torch.allclose(saved[i], again[i], _ROUNDING, _ROUNDING**2, equal_nan=True)
                for i in stored
            )

    @property
    def executable(self) -> Executable:
        """Of the forward pass."""
        return self._forward.executable

    def backward(self, request: Request) -> BackwardPass:
        """Compiles one. Zeros would not do for a missing cotangent: they give gradients, and maybe NaN."""
        graph = self._expanded(Graph({}, self._gradients(request, list(self._likes))))
        inputs = {f"saved_{i}": ops.placeholder(f"saved_{i}", *x[:2]) for i, x in enumerate(self._saved)}
        graph = graph.with_roots(self._partition.reading(graph.roots, list(inputs.values())))
        cotangents = list(self._cotangents.items())
        graph = replace(graph, inputs=inputs | dict(cotangents[i] for i in request.used))
        likes = self._likes | {_CUT.format(i): torch.empty(0, device="meta") for i in request.cut}
        with_padding = {i: x for i, x in enumerate(self.trained) if x in self._recording.padding.shapes}
        return BackwardPass(graph, self._program(graph), self._saved, likes, with_padding)

    def likely_request(self) -> Request:
        """Beside a loss, other outputs are mostly for metrics."""
        scalars = tuple(i for i, x in enumerate(self._differentiable) if x.rank == 0)
        return Request(scalars or tuple(range(len(self._differentiable))))


def _is_among(x: Node, inputs: Container[Node]) -> bool:
    """Whether `x` is one of them, but for its shape and its precision."""
    x = behind_views(x)
    return (behind_views(x.inputs[0]) if x.op == "cast" else x) in inputs
