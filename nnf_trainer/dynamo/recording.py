"""Traces a piece for one kind of call, as a pure function from its arguments to outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..codegen_flags import Flags
from ..errors import UnsupportedError
from ..frontend.dynamism import Dynamism
from ..frontend.exporter import Exported, export
from ..frontend.objective import Objective
from ..frontend.padding.mode import without_extents
from ..frontend.scalars.symbolic_numbers import NumberInputs, is_number
from ..frontend.tracing.fakes import Layout
from ..graph.ops import inverse
from ..guards.settings import Settings
from ..pipeline import Toolchain
from ..support.private.autograd import version_of
from ..support.private.dispatch import UNSAFE_VIEW
from ..support.process import tracing
from .copies import DistinctCopies
from .fx_code import FxCode
from .history import EagerHistory, edge_of
from .padding import PaddedArguments
from .wiring import Wiring

Inspection = Callable[[Sequence[Any], Sequence[Tensor]], None]  # of an eager run's arguments and owners


def argument_name(position: int) -> str:
    return f"argument_{position}"


class Recording:
    """The outputs are those that `wiring` picks, and then the last values of the `tracked` arguments.

    Each tensor argument is an input of `exported`, with its axes in memory order. Exposed tensors are
    numbered by their positions among the results, which the `tracked` arguments follow.
    """

    wiring: Wiring
    tracked: list[int]  # the arguments that it writes to in a way that becomes their history
    counted: set[int]  # those whose writes autograd counts. Batch norm's to its statistics are not
    differentiable: list[int]  # the outputs that require grad
    history: EagerHistory

    def __init__(self, code: FxCode, args: Sequence[Any], dynamism: Dynamism) -> None:
        if code.leaves_autocast_open:
            raise UnsupportedError("it enters autocast, or leaves it, for the code that follows")
        self.code, self.dynamism, self.padding = code, dynamism, PaddedArguments(args, dynamism.ranges)
        self.names = {i: argument_name(i) for i in range(len(args))}  # of the arguments' inputs
        tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
        self.device = next((x.device for x in tensors.values() if not x.is_cpu), torch.device("cpu"))
        Toolchain("native", Flags()).prepare(self.device)
        self.tensors = list(tensors)
        self.activations = [i for i, x in tensors.items() if not isinstance(x, nn.Parameter)]  # and buffers
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = (
            torch.get_autocast_dtype(self.device.type),
            torch.is_autocast_enabled(self.device.type),
        )
        with torch.inference_mode(False):
            placeholders = {i: _placeholder(x) for i, x in tensors.items()}
            self._true = torch.ones((), dtype=torch.bool, device=self.device)
        self.exported = self._export(args, placeholders)
        self.written = [i for i in tensors if self.names[i] in self.exported.updates]
        # What stands for each output, after the loss: an `Output`, or the cropping of one.
        self.outputs = self.exported.leaves[1:][: len(self.wiring.picks) + len(self.tracked)]
        self._refuse_what_programs_lack(placeholders)
        for placeholder in placeholders.values():  # only their layouts are needed from here on
            placeholder.untyped_storage().resize_(0)

    def _export(self, args: Sequence[Any], placeholders: dict[int, Tensor]) -> Exported:
        """The tracer takes a tensor with a range as part of the batch, and any other as a weight."""
        weights = {i: x for i, x in placeholders.items() if i not in self.padding.shapes}

        def objective(*leaves: Any) -> dict[str, Any]:
            return self._traced(self.padding.with_sizes([weights.get(i, x) for i, x in enumerate(leaves)]))

        described = Objective(
            objective,
            self.device,
            trained=[x for x in weights.values() if x.requires_grad],
            names={argument_name(i): x for i, x in weights.items()},
            dynamism=self.dynamism if self.padding else None,
            differentiates_inputs=bool(self.padding),
        )
        args = self.padding.without_sizes(args)
        leaves = [None if i in weights else placeholders.get(i, x) for i, x in enumerate(args)]
        with tracing():
            exported = export(described, leaves, {}, NumberInputs(frozenset(_input_positions(args))))
        # From here on, a padded tensor is an input like any other.
        padded = {name: i for name, i in exported.fed.items() if i in self.padding.shapes}
        self.names |= {i: name for name, i in padded.items()}
        likes = {name: args[i].new_empty(self.padding.shapes[i], device="meta") for name, i in padded.items()}
        return replace(
            exported,
            fed={name: i for name, i in exported.fed.items() if name not in padded},
            captured={**exported.captured, **likes},
            trained=[*exported.trained, *exported.autograd_inputs],
        )

    def _traced(self, placeholders: Sequence[Any]) -> dict[str, Any]:
        args = self._writable(placeholders)
        tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
        with without_extents():
            before = {i: (x.grad_fn, version_of(x), _outside_of(x)) for i, x in tensors.items()}
            edges = {i: edge_of(x) for i, x in tensors.items() if x.requires_grad}
        with torch.set_grad_enabled(self._grad_enabled):
            settings = Settings(self.device)
            with DistinctCopies(args, self._true) if edges and self._grad_enabled else nullcontext():
                results = self.code(args)
            if settings.mismatch() or torch.is_grad_enabled() != self._grad_enabled:
                raise UnsupportedError("it changes a global setting of torch for the code that follows")
        with without_extents() as is_padded:
            self.tracked = [i for i, x in tensors.items() if x.grad_fn not in (None, before[i][0])]
            self.counted = {i for i, x in tensors.items() if version_of(x) != before[i][1]}
            if any(_outside_of(x) != before[i][2] for i, x in tensors.items() if i not in self.tracked):
                raise UnsupportedError("it changes the shape or the requires_grad of an argument in place")
            self.wiring = Wiring.of(args, results)
            if self.wiring.has_views_of(is_padded, args, results):
                raise UnsupportedError("a result is a view of a tensor whose size changes")
        owners = self._owners(args, results)
        outputs = [self.as_output(i, x) for i, x in enumerate(owners)]
        self.differentiable = [i for i, x in enumerate(outputs) if x.requires_grad]
        others = [x for x in results if not isinstance(x, Tensor)]
        self._refuse_results(owners, others)
        with without_extents():
            exposed = self._exposed(args, results)
            self.history = EagerHistory.of(args, edges, [owners[i] for i in self.differentiable], exposed)
        # For each exposed tensor that is the owner of an output, that output's place in `differentiable`.
        places = {id(owners[i]): place for place, i in enumerate(self.differentiable)}
        self.exposed_outputs = {i: places[id(x)] for i, x in exposed.items() if id(x) in places}
        # The tracer follows custom gradients and checkpoints back from a loss. Its value is never used.
        loss = sum((outputs[i].sum() for i in self.differentiable), torch.zeros((), device=self.device))
        return {"loss": loss, "outputs": outputs, "others": others}

    def _writable(self, args: Sequence[Any]) -> list[Any]:
        """An argument may have a history, and so be written to. Its placeholder is a leaf, which may not."""
        aliases = {i: UNSAFE_VIEW(args[i], args[i].shape) for i in self.activations if args[i].requires_grad}
        return [aliases.get(i, x) for i, x in enumerate(args)]

    def _owners(self, args: Sequence[Any], results: Sequence[Any]) -> list[Tensor]:
        """The tensor that each output stands for."""
        return [*(pick.owner_among(results) for pick in self.wiring.picks), *(args[i] for i in self.tracked)]

    def as_output(self, position: int, tensor: Tensor) -> Tensor:
        """The owner of an output, or its cotangent, with the axes that the programs have."""
        picks = self.wiring.picks
        return picks[position].as_output(tensor) if position < len(picks) else tensor

    def as_owner(self, position: int, output: Tensor) -> Tensor:
        """The reverse of `as_output`."""
        picks = self.wiring.picks
        return output.permute(inverse(picks[position].order)) if position < len(picks) else output

    def with_owners_axes(self, gradients: list[Any], cut: Sequence[int]) -> list[Any]:
        """A backward program's gradients, of which those of the `cut` have the axes of outputs."""
        for i, exposed in enumerate(cut, len(gradients) - len(cut)):
            if gradients[i] is not None:
                gradients[i] = self.as_owner(self.differentiable[self.exposed_outputs[exposed]], gradients[i])
        return gradients

    def _exposed(self, args: Sequence[Any], results: Sequence[Any]) -> dict[int, Tensor]:
        """Each tensor is listed once. An argument that is returned as it came has its own history."""
        seen = {id(x) for i, x in enumerate(args) if i not in self.tracked}
        exposed = {}
        for i, x in enumerate([*results, *(args[i] for i in self.tracked)]):
            if isinstance(x, Tensor) and x.grad_fn is not None and id(x) not in seen:
                seen.add(id(x))
                exposed[i] = x
        return exposed

    def _refuse_results(self, outputs: Sequence[Tensor], others: Sequence[Any]) -> None:
        if any(x.requires_grad and x.is_leaf for x in outputs):
            raise UnsupportedError("it returns a new leaf that requires grad")
        if any(x.device != self.device for x in outputs):
            raise UnsupportedError(f"it takes tensors on {self.device}, and returns one on another device")
        for other in others:
            if not isinstance(other, int | float | None):
                raise UnsupportedError(f"it returns a {type(other).__name__}")

    def _refuse_what_programs_lack(self, placeholders: dict[int, Tensor]) -> None:
        exported = self.exported
        if exported.early_guesses or exported.guesses:
            raise UnsupportedError("a tensor's value is read in Python")
        if exported.rebound or exported.resized:
            raise UnsupportedError("it replaces the .data of an argument")
        if exported.communicates:
            raise UnsupportedError("it calls a collective")
        arguments = {self.names[i] for i in placeholders}
        for name, tensor in exported.captured.items():
            if tensor.requires_grad or name in exported.updates:
                if name not in arguments:
                    raise UnsupportedError("it trains or writes to a tensor that is not among its arguments")
                if tensor.device != self.device:
                    raise UnsupportedError(f"it trains or writes to tensors on {self.device} and elsewhere")

    @contextmanager
    def as_when_traced(self) -> Iterator[None]:
        """Inside, autocast is as it was, which a backward pass does not see to."""
        with torch.autocast(self.device.type, *self._autocast, cache_enabled=False):
            yield

    def in_eager(
        self,
        args: Sequence[Any],
        trained: Sequence[int],
        cotangents: Mapping[int, Tensor],
        cut: Sequence[int],
        create_graph: bool = False,
        between_passes: Inspection | None = None,
    ) -> tuple[list[Tensor], list[Any]]:
        """The outputs and gradients by eager PyTorch, which writes to the arguments. Enable grad first.

        Cotangents are those of owners, by place in `differentiable`. The gradients are those of the `trained`
        arguments, and then those of the exposed tensors in `cut`, past which none flows.
        """
        wrt, args = [args[i] for i in trained], self._writable(args)
        with self.as_when_traced(), torch.set_grad_enabled(self._grad_enabled):
            results = self.code(args)
        if self.padding and not self.wiring.is_like(Wiring.of(args, results)):
            raise UnsupportedError("with padding, its results would lie in memory in another way")
        owners, exposed = self._owners(args, results), self._exposed(args, results)
        outputs = [self.as_output(i, x) for i, x in enumerate(owners)]
        if not cotangents:
            return outputs, []
        if between_passes:
            between_passes(args, owners)
        with ExitStack() as hooks:
            for tensor in (exposed[i] for i in cut):
                assert tensor.grad_fn is not None
                hooks.enter_context(tensor.grad_fn.register_prehook(partial(_without, tensor.output_nr)))
            gradients = torch.autograd.grad(
                [owners[self.differentiable[place]] for place in cotangents],
                [*wrt, *(exposed[i] for i in cut)],
                list(cotangents.values()),
                create_graph=create_graph,
                allow_unused=True,
            )
        return outputs, list(gradients)


def _without(position: int, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if i == position else x for i, x in enumerate(cotangents))


def _input_positions(args: Sequence[Any]) -> list[int]:
    """The numbers to take as inputs. An int that is a size or a stride of a tensor must be baked in."""
    sizes = {n for x in args if isinstance(x, Tensor) for n in (*x.shape, *x.stride())}
    return [i for i, x in enumerate(args) if is_number(x) and not (isinstance(x, int) and x in sizes)]


def _placeholder(tensor: Tensor) -> Tensor:
    """What is traced in place of an argument, and never read.

    It shares no memory with other arguments, since at another call the real ones may not.
    """
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), requires_grad=tensor.requires_grad)


def _outside_of(tensor: Tensor) -> tuple[Layout, bool]:
    return Layout.of(tensor), tensor.requires_grad
