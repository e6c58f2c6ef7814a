"""An attempt: one export of an objective, under a watch of the Python values that it reads and writes."""

import contextlib
import contextvars
import copy
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import torch

from ..errors import UnsupportedError
from ..frontend.autograd.gradient_hooks import run_hooks
from ..frontend.dynamism import RetraceError
from ..frontend.exporter import Exported, export
from ..frontend.objective import Objective
from ..frontend.results import HostNumber, outputs_in
from ..frontend.scalars import traced_arrays
from ..frontend.scalars.formulas import Assumption, needed_exactly, with_formulas
from ..frontend.scalars.symbolic_numbers import NumberInputs, is_symbolic
from ..frontend.tracing.tracer import current_trace
from ..support import trees
from ..support.private.autograd import unwinding_checkpoints
from ..support.private.dispatch import FakeTensor, without_function_modes
from .arguments import ArgumentGuard
from .host_tracing import EndOfPrefix, HostCallTracer
from .python.introspection import ABSENT, are_identical, equivalent, has_attributes, is_atom
from .python.places import Place
from .reads.reachability import OnModule
from .watch import StopObjective, Watch
from .writes.effects import Effect, Message, appended
from .writes.journal import Change
from .writes.replay import BatchWrites, Replay
from .writes.templates import UnrepeatableError
from .writes.traced_values import traced_values_in

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # `(args, kwargs)`

_SYMBOLIC_CLASSES = re.compile(r"SymbolicNumber|SymbolicInteger|SymbolicSize|TracedArray")
_NO_ERROR = "that nothing raises after a message"
_HELD = "numbers held in places"  # the last keyword argument, which is not passed on to the objective


@dataclass(frozen=True)
class SymbolicInputs:
    """The numbers that an attempt takes as inputs of the program: leaves of the batch, and then places."""

    leaf_count: int
    leaves: frozenset[int]
    places: tuple[Place, ...]

    def positions(self) -> frozenset[int]:
        return self.leaves | {self.leaf_count + i for i in range(len(self.places))}

    def without(self, positions: Collection[int]) -> "SymbolicInputs":
        places = tuple(x for i, x in enumerate(self.places, self.leaf_count) if i not in positions)
        return SymbolicInputs(self.leaf_count, self.leaves.difference(positions), places)


class Attempt:
    """Runs the export when it is made. What it wrote to Python values stays until `undo`."""

    def __init__(
        self, objective: Objective, arguments: Arguments, inputs: SymbolicInputs, on_module: OnModule
    ) -> None:
        self.watch = Watch(objective.roots, on_module, symbolic=inputs.places, dynamism=objective.dynamism)
        self.inputs, self.host_calls = inputs, HostCallTracer(self.watch)
        self.watch.on_host_call = self.host_calls.take
        self.symbolic_locations = {place.location() for place in inputs.places}
        self._objective = objective
        self._numbers = NumberInputs(inputs.positions())
        self._leaves: list[Any] = []  # those of the batch, and then the places' numbers
        self.traced_values: list[Any] = []  # the fakes and symbolic numbers that it left in Python's state
        self._batch = BatchWrites((), {})
        self._places: dict[Any, list[Place]] = {}
        self._results: dict[int, Any] = {}  # the program's result for each of those, by `id`
        self._returned: Any = ABSENT  # a step function's result, if it is more than a tree of new values
        self.result: Any = ABSENT  # and its template
        self.outcome: Exported | Exception = UnsupportedError()  # stays if the watch stops the trace
        try:
            with self.watch:
                self.outcome = self._export(*arguments)
        except BaseException as error:
            if isinstance(error, RetraceError) or not isinstance(error, Exception):
                self.watch.journal.undo()
                raise
            self.outcome = error
        self.changes, self.messages = self.watch.changes(), self.watch.capture.messages
        if objective.standalone or not isinstance(self.outcome, Exported):
            self.messages = []
        elif self.host_calls.request:
            self.messages = [self.host_calls.request]
            self._results |= self.host_calls.leaf_templates()
        self.replay = Replay(self.watch.walker, self.changes, self._results | self._batch.templates())
        self.repeatable = set(filter(self._can_repeat, self.changes))  # the changes that a program can make
        self.effects = self._effects()
        self.facts = self.watch.facts()
        self.host_calls.finish(self.facts)

    def undo(self) -> None:
        self.watch.journal.undo()
        if self.changes and not self._places:
            self._places = self._places_by_location()

    def _can_repeat(self, change: Change) -> bool:
        try:
            self.replay.write(change)
        except UnrepeatableError:
            return False
        return not (self._objective.standalone and appended(change) is not None)

    def _effects(self) -> list[Effect]:
        """Its side effects, but for writes that cannot be repeated. Any other such effect is a refusal."""
        if self.messages and (request := self.host_calls.request):
            return self._effects_of_request(request)
        cause = ""
        try:
            for message in self.messages:
                cause = f"it passes on an object that a step cannot make ({message.line})"
                self.replay.logging(message)
            cause = f"it returns an object that a step cannot make, in its {type(self._returned).__name__}"
            if self._returned is not ABSENT and self._is_exported():
                self.result = self.replay.template(self._returned)
            cause = "it puts an object that a step cannot make in a list, dict or dataclass of the batch"
            batch_writes = list(self.replay.batch_writes(self._batch)) if self._is_exported() else []
            cause = "it changes a Python value before a host call, in a way that cannot be repeated"
            changes = [change for change in self.changes if change in self.repeatable]
            return [*batch_writes, *self.replay.in_order(changes, self.messages)]
        except UnrepeatableError:
            self.watch.refuse(cause)
            return []

    def _effects_of_request(self, request: Message) -> list[Effect]:
        """The assignments that the host call is to see, and then the call."""
        changes = [x for x in request.earlier_writes or () if not self.replay.replaced_home(x.holder)]
        try:
            return [*map(self.replay.write, filter(self._can_repeat, changes)), self.replay.logging(request)]
        except UnrepeatableError:
            self.watch.refuse(f"it passes on an object that a step cannot make ({request.line})")
            return []

    def _is_exported(self) -> bool:
        return isinstance(self.outcome, Exported)

    def is_program(self) -> bool:
        return self._is_exported() and not self.watch.refusals

    def argument_guard(self) -> ArgumentGuard | None:
        if not isinstance(self.outcome, Exported):
            return None
        return self.watch.arguments.guard(self.watch.walker.holders(), self.outcome.zero_offsets)

    def _export(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Exported:
        kwargs = {**kwargs, _HELD: [place.read() for place in self.inputs.places]}
        self._leaves = trees.flatten((args, kwargs))[0]
        for position, leaf in enumerate(self._leaves):
            if is_atom(leaf) and has_attributes(leaf):
                self.watch.walker.find(f"argument {position}", leaf)
        objective = replace(self._objective, function=self._run)
        exported = export(objective, args, kwargs, self._numbers, self.watch.try_blocks.catching)
        exported = replace(exported, script=[*self._baked_floats(), *exported.script])
        self._refuse_what_fakes_hide(exported)
        if self.watch.capture.messages and objective.dynamism and not exported.communicates:
            # A program that fails emits no message. With this guess, eager PyTorch then repeats the call.
            is_safe = objective.device.type == "cpu"  # on a GPU, a bad index would end the process
            exported = replace(exported, guesses=[*exported.guesses, *([_NO_ERROR] if is_safe else [])])
        if not self.traced_values:
            return exported
        assert exported.structure is not None
        _, *leaves = exported.leaves
        count = len(leaves) - len(self.traced_values)
        self._results = {
            id(value): result
            for value, result in zip(self.traced_values, leaves[count:])
            # In eager PyTorch, a view of a weight or buffer goes on following it.
            if not any(exported.output_aliases.get(x.name) in exported.captured for x in outputs_in(result))
        }
        return replace(exported, structure=exported.structure.children[1], leaves=leaves[:count])

    def _refuse_what_fakes_hide(self, exported: Exported) -> None:
        watch = self.watch
        for address in exported.written_arrays:
            for path in watch.walker.arrays.at(address):
                watch.refuse(f"it writes to the array {path} through a tensor")
        for kind in {type(leaf) for leaf in self._leaves if isinstance(leaf, torch.Tensor)}:
            if kind not in (torch.Tensor, torch.nn.Parameter) and watch.walker.has_visited(kind):
                watch.refuse(f"it names the class {kind.__name__}, and a tensor of the batch has it")

    def _baked_floats(self) -> Iterator[Assumption]:
        """Assumptions on the float arguments that are not inputs, of which the exporter knows nothing."""
        leaves = self._leaves
        for position in sorted(NumberInputs.floats_in(leaves).positions - self.inputs.positions()):
            yield Assumption(
                position, leaves[position], frozenset([position]), "it is kept, or used as it is"
            )

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function that is exported. It also returns what the objective stored, to make that a result."""
        watch = self.watch
        for place, number in zip(self.inputs.places, kwargs.pop(_HELD)):
            watch.substitutions.put(place, number)
        if self._numbers.positions or self._objective.dynamism:
            watch.swap_math()
        context, loss = contextvars.copy_context(), None
        if not self._objective.standalone:  # the exporter refuses a write to its own containers
            with watch.paused():
                leaves, structure = trees.flatten((args, kwargs))
                args, kwargs = trees.unflatten(structure, leaves)
                self._batch = BatchWrites(args, kwargs)
                self.host_calls.start(leaves)
                current_trace().text_for_message = watch.texts.placeholder
        with watch.paused():
            watch.arguments.note_batch([*args, *kwargs.values()])
        try:
            with (
                traced_arrays.FROM_NUMPY.on(torch) if self._objective.is_step else contextlib.nullcontext(),
                unwinding_checkpoints(),
            ):
                result = self._objective.function(*args, **kwargs)
            if self._objective.needs_loss and not self._objective.standalone:
                with watch.paused(), without_function_modes(), contextlib.suppress(ValueError):
                    loss = trees.find_loss(result)
                if loss is not None:  # else the exporter says what is wrong
                    run_hooks(loss)
            with watch.paused():
                self.host_calls.end()
        except EndOfPrefix:
            result = None
        except StopObjective:
            raise UnsupportedError from None  # to which the exporter adds the causes that it has met
        with watch.paused():
            self._look_at_caught_errors()
            for variable, path in watch.walker.variables.items():
                if not equivalent(context.get(variable, ABSENT), variable.get(ABSENT)):
                    watch.refuse(f"it leaves the context variable {path} set")
            watch.arguments.compares_identities |= bool(self._batch.written())  # it has copies of them
            if self._objective.is_step and not self._is_new_tree(result):
                self._returned, result = result, _without_objects(result)
            messages = [] if self._objective.standalone else watch.capture.messages
            messages[:] = [x._replace(arguments=watch.texts.opened(x.arguments)) for x in messages]
            messages = [self.host_calls.request] if self.host_calls.request else messages
            if watch.arguments.compares_arrays:
                watch.refuse("it asks which object an array of the batch is")
            passed_on = [self._returned, self._batch.new_items(), *(x.arguments for x in messages)]
            changes = [*watch.changes(), *(x for message in messages for x in message.earlier_writes or ())]
            replay = Replay(watch.walker, changes, {})
            scratch = [x for x in changes if replay.replaced_home(x.holder)]
            kept = self.left_behind([x for x in changes if x not in scratch])
            kept += traced_values_in(passed_on, watch.walker.is_known)
            # What is only in a container that the objective has thrown away will never be differentiated.
            results = {id(x): x.detach() if type(x) is FakeTensor else x for x in self.left_behind(scratch)}
            results |= {id(x): x for x in kept}
            kept = [*self.left_behind(scratch), *kept]
            self.traced_values = list({id(x): x for x in kept}.values())
        if not self.traced_values:
            return result
        loss = trees.find_loss(result) if self._objective.needs_loss else None
        return {"loss": loss, "result": result, "kept": list(results.values())}

    def _is_new_tree(self, result: Any) -> bool:
        """Whether the caller could not tell the result from new containers of tensors and plain values."""
        is_known, given = self.watch.walker.is_known, self._batch.templates()
        mutable = [x for x in trees.containers_in(result) if not isinstance(x, tuple)]
        leaves = [x for x in trees.flatten(result)[0] if not is_atom(x)]
        are_new = not any(is_known(x) or id(x) in given for x in (*mutable, *leaves))
        return are_new and all(map(_can_be_output, leaves)) and defaultdict not in map(type, mutable)

    def _look_at_caught_errors(self) -> None:
        """Raises any caught error that tracing itself caused, since eager would not have run its handler."""
        for error in self.watch.errors:
            is_of_types = isinstance(error, TypeError | AttributeError)
            may_be_from_a_symbol = isinstance(error, TypeError) and bool(self._numbers.positions)
            names_a_symbolic_class = is_of_types and bool(_SYMBOLIC_CLASSES.search(str(error)))
            if isinstance(error, UnsupportedError) or may_be_from_a_symbol or names_a_symbolic_class:
                raise error
            if isinstance(error, AttributeError) and type(error.obj) is FakeTensor:
                self.watch.arguments.note_attribute(error.name)

    def computes_the_same_as(self, other: "Attempt") -> bool:
        """Whether both are one program, with the same tensors and numbers for inputs."""
        ours, theirs = self.outcome, other.outcome
        if not isinstance(ours, Exported) or not isinstance(theirs, Exported):
            return False
        return (
            (_but_for_unused_draws(ours), ours.structure) == (_but_for_unused_draws(theirs), theirs.structure)
            and repr(ours.leaves) == repr(theirs.leaves)
            and are_identical(ours.captured.values(), theirs.captured.values())
            and equivalent(self._host_numbers(ours), other._host_numbers(theirs))
        )

    def _host_numbers(self, exported: Exported) -> list[Any]:
        """The numbers that the program is fed or returns, with the position of each."""
        values = with_formulas(self._leaves, exported.script)
        returned = [leaf.position for leaf in exported.leaves if isinstance(leaf, HostNumber)]
        return [(i, values[i]) for i in (*exported.fed.values(), *returned) if is_atom(values[i])]

    def _places_by_location(self) -> dict[Any, list[Place]]:
        """The places that code used, by their locations and by the `id` of any list or deque in them."""
        found = defaultdict(list)
        for place in self.watch.walker.value_facts.uses:
            found[place.location()].append(place)
            if type(held := place.held()) in (list, deque):
                found[id(held), ABSENT].append(place)
        return found

    def places_at(self, change: Change) -> list[Place]:
        """The places through which code reached what changed. Ask after `undo`."""
        return self._places.get(change.location(), [])

    def left_behind(self, changes: Sequence[Change]) -> list[Any]:
        """The fake tensors and symbolic numbers that these writes put in the user's objects."""
        return list(
            traced_values_in([(change.key, change.new) for change in changes], self.watch.walker.is_known)
        )

    def numbers_to_specialize(self) -> set[int]:
        """The positions of the symbolic numbers that the next attempt should take as constants."""
        inputs, script = self.inputs, self.outcome.script if isinstance(self.outcome, Exported) else ()
        exact = set(needed_exactly(script, len(self._leaves)))
        written = {change.location(): change in self.repeatable for change in self.changes}

        def is_useless(position: int, place: Place) -> bool:
            """A counter whose every value needs a trace of its own is no use as an input."""
            writes = [written[x.location()] for x in place.prefixes() if x.location() in written]
            return bool(writes) and (position in exact or not all(writes))

        if useless := {i for i, x in enumerate(inputs.places, inputs.leaf_count) if is_useless(i, x)}:
            return useless
        if isinstance(self.outcome, Exception):  # a symbolic number may have been the cause
            return set(self._numbers.baked or self._numbers.positions)
        kept = self.left_behind([change for change in self.changes if change not in self.repeatable])
        return {position for x in filter(is_symbolic, kept) for position in x.sources} & inputs.positions()


def _can_be_output(leaf: Any) -> bool:
    return is_atom(leaf) or is_symbolic(leaf) or issubclass(type(leaf), torch.Tensor)


def _without_objects(result: Any) -> Any:
    leaves, structure = trees.flatten(result)
    return trees.unflatten(structure, [x if _can_be_output(x) else None for x in leaves])


def _but_for_unused_draws(exported: Exported) -> tuple[list[onnx.NodeProto], list[Any]]:
    """The model, with its random streams renumbered. Initializing a new layer uses up some numbers."""
    graph, streams = copy.deepcopy(exported.model.graph), dict[int, int]()
    for attribute in (x for node in graph.node if node.op_type == "Uniform" for x in node.attribute):
        attribute.i = streams.setdefault(attribute.i, len(streams))
    inputs = [x for x in graph.input if x.name != exported.seed]
    return list(graph.node), [*inputs, *graph.initializer, *graph.output]
