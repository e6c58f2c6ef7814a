"""Gives the outputs of a compiled call a history that behaves as eager PyTorch's does.

One output needs one node. Several still share one backward program, which runs between two rows of nodes:

    argument <- _Delivery <- _Gate <- output

A gate notes its output's cotangent. Autograd runs newer nodes first, so the first delivery finds them all,
and runs the program. Each delivery serves the arguments that one set of outputs reaches, and so a backward
pass visits only what it would in eager PyTorch.

A gate also has an edge to each exposed tensor from which its output was computed. If someone is watching the
gradient of one, the gate runs a program that stops there, and sends that gradient along the edge.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ..support.private.autograd import gradient_hooks, keeps_graph
from ..support.private.engine import backward_pass_id, runs_whole_graph, will_reach
from .history import EagerHistory

Gradient = Tensor | None
_SECOND_TIME = "Trying to backward through the graph a second time. Pass retain_graph=True"


class SavedTensors(Protocol):
    """Those of one call, as a list has them."""

    def __getitem__(self, position: int, /) -> Tensor: ...

    def clear(self) -> None:
        """Says that no more will be read, so that a program can free each after its last use."""


class Differentiable(Protocol):
    """A call whose forward pass has run."""

    def gradients(
        self, saved: SavedTensors, cotangents: Mapping[int, Tensor], cut: tuple[int, ...]
    ) -> list[Any]:
        """Those of the trained arguments, and then those of the exposed tensors in `cut`, where they stop."""


class Whole(torch.autograd.Function):
    """The node of a call with one output. `computed` has the output, and then the tensors to save.

    A backward pass `frees` those, unless eager PyTorch would have saved none, and so allows another pass.
    """

    @staticmethod
    def forward(ctx: Any, call: Differentiable, computed: list[Tensor], frees: bool, *trained: Tensor) -> Any:
        ctx.call, ctx.lasting = call, None if frees else computed[1:]
        if frees:
            ctx.save_for_backward(*computed[1:])
        ctx.set_materialize_grads(False)
        return computed[0]

    @staticmethod
    @torch.compiler.disable  # the backward pass may be called from compiled code
    def backward(ctx: Any, cotangent: Gradient) -> Any:
        saved, call = list(ctx.saved_tensors if ctx.lasting is None else ctx.lasting), ctx.call
        if call is None:
            raise RuntimeError(_SECOND_TIME)
        if ctx.lasting is None and not keeps_graph():
            ctx.call = None
            ctx.maybe_clear_saved_tensors()
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, *call.gradients(saved, {0: cotangent}, ())


class Topology:
    """How the nodes of any call of one specialization are connected."""

    def __init__(
        self, history: EagerHistory, trained: Sequence[int], readers: Sequence[frozenset[int]]
    ) -> None:
        """`readers` has, for each saved tensor, the outputs whose backward passes read it."""
        outputs = range(len(history.reached))
        self.spent = history.spent
        # By the set of outputs that they serve: positions among the trained arguments, and the saved tensors.
        self.deliveries = _grouped(
            [frozenset(j for j in outputs if i in history.reached[j]) for i in trained]
        )
        self.stores = _grouped(readers)
        self.places = {i: (key, n) for key, members in self.stores.items() for n, i in enumerate(members)}


def _grouped(keys: Sequence[frozenset[int]]) -> dict[frozenset[int], list[int]]:
    groups = collections.defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return dict(groups)


@dataclass(eq=False)
class _Claim:
    """What one output keeps alive for its backward pass. Several may share a store."""

    call: Differentiable | None
    stores: dict[frozenset[int], Tensor]


@dataclass
class _Pass:
    """How far one backward pass has got with a call."""

    deliveries: set[frozenset[int]]  # those that it runs
    delivered: int = 0
    call: Any = None
    used: set[int] = field(default_factory=set)
    pending: dict[int, Tensor] = field(default_factory=dict)  # cotangents, by output
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by position among the trained arguments
    stores: dict[frozenset[int], Tensor] = field(default_factory=dict)
    unpacked: dict[frozenset[int], Sequence[Tensor]] = field(default_factory=dict)  # a checkpoint allows one


class Junction:
    """What the gates and deliveries of one call share. It refers to neither strongly, as they do to it."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._claims: list[weakref.ref[_Claim]] = []
        self._deliveries: dict[frozenset[int], weakref.ref[Any]] = {}
        self._passes: dict[int, _Pass] = {}
        self._turn = threading.Lock()

    def connect(
        self, call: Differentiable, saved: Sequence[Tensor], trained: Sequence[Tensor]
    ) -> Callable[[int, Tensor, Mapping[int, Tensor]], Tensor]:
        """Gives a function that makes an output's gate, from the exposed tensors that are upstream of it."""
        topology = self._topology
        tokens = {
            key: _Delivery.apply(self, key, *[trained[i] for i in members])
            for key, members in topology.deliveries.items()
        }
        self._deliveries = {key: weakref.ref(token.grad_fn) for key, token in tokens.items()}
        stores = {key: saved_in_a_node([saved[i] for i in x]) for key, x in topology.stores.items()}
        outputs = range(len(topology.spent))
        claims = [_Claim(call, {key: x for key, x in stores.items() if j in key}) for j in outputs]
        self._claims = list(map(weakref.ref, claims))

        def gate(j: int, output: Tensor, upstream: Mapping[int, Tensor]) -> Tensor:
            watches = [_Watch(i, x) for i, x in upstream.items()]
            own = [token for key, token in tokens.items() if j in key]
            return _Gate.apply((self, j, claims[j], watches, output), *upstream.values(), *own)

        return gate

    def receive(self, j: int, claim: _Claim, cotangent: Tensor, cut: tuple[int, ...]) -> Sequence[Gradient]:
        """Takes the cotangent of an output, and gives the gradients of the exposed tensors in `cut`."""
        if claim.call is None:
            raise RuntimeError(_SECOND_TIME)
        with self._turn:
            state = self._pass()
            state.call = claim.call
            state.used.add(j)
            state.stores |= claim.stores
            if cut:
                return self._run(state, {j: cotangent}, cut)
            state.pending[j] = cotangent
            return ()

    def deliver(self, key: frozenset[int]) -> Sequence[Gradient]:
        members = self._topology.deliveries[key]
        with self._turn:
            state = self._pass()
            state.delivered += 1
            if state.delivered == len(state.deliveries):
                del self._passes[backward_pass_id()]
            if state.pending:
                pending, state.pending = dict(sorted(state.pending.items())), {}
                self._run(state, pending, (), is_last=not keeps_graph())
            if not keeps_graph():
                self._spend(state)
            return [state.gradients.pop(i, None) for i in members]

    def _pass(self) -> _Pass:
        """The state of the running pass, which is kept until its last delivery."""
        if (state := self._passes.get(backward_pass_id())) is None:
            nodes = {key: node() for key, node in self._deliveries.items()}
            state = _Pass({key for key, node in nodes.items() if node is not None and will_reach(node)})
            if state.deliveries:
                self._passes[backward_pass_id()] = state
        return state

    def _run(
        self, state: _Pass, cotangents: Mapping[int, Tensor], cut: tuple[int, ...], is_last: bool = False
    ) -> Sequence[Gradient]:
        saved = _Stores(self._topology, state, functools.partial(self._spend, state) if is_last else None)
        gradients = state.call.gradients(saved, cotangents, cut)
        count = len(gradients) - len(cut)
        for i, gradient in enumerate(gradients[:count]):
            if gradient is not None:
                state.gradients[i] = _sum(state.gradients[i], gradient) if i in state.gradients else gradient
        return gradients[count:]

    def _spend(self, state: _Pass) -> None:
        """Frees what eager PyTorch would. After a part of the graph, an output may still have the rest."""
        spent = set().union(*(self._topology.spent[j] for j in state.used))
        if not runs_whole_graph():
            spent = spent.difference(*(self._deliveries.keys() - state.deliveries))
        for claim in filter(None, (self._claims[j]() for j in spent)):
            claim.call, claim.stores = None, {}
        claimed = {key for claim in filter(None, (x() for x in self._claims)) for key in claim.stores}
        state.stores = {key: x for key, x in state.stores.items() if key in claimed}
        state.unpacked = {key: x for key, x in state.unpacked.items() if key in claimed}


@dataclass
class _Stores:
    """The saved tensors that one backward pass can reach."""

    topology: Topology
    state: _Pass
    spend: Callable[[], None] | None  # None if they are needed again

    def __getitem__(self, position: int) -> Tensor:
        state, (key, index) = self.state, self.topology.places[position]
        if key not in state.unpacked:
            state.unpacked[key] = state.stores[key].grad_fn.saved_tensors  # type: ignore[union-attr]
        return state.unpacked[key][index]

    def clear(self) -> None:
        if self.spend:
            self.spend()


def _sum(a: Tensor, b: Tensor) -> Tensor:
    return b + a if a.is_sparse else a + b


class _Watch:
    """Tells whether anyone would see the gradient of an exposed tensor, which may be gone by then."""

    def __init__(self, position: int, tensor: Tensor) -> None:
        self.position, self._tensor = position, weakref.ref(tensor)
        tensor.register_hook(_no_hook).remove()  # which leaves the table that later hooks will go into
        self._hooks: Collection[Any] = gradient_hooks(tensor)[0]

    def is_watched(self, node: Any) -> bool:
        """Torch does not say which tensors `autograd.grad` was asked for, so any that it reaches may be."""
        tensor = self._tensor()
        if tensor is not None and (tensor.retains_grad or (not runs_whole_graph() and will_reach(node))):
            return True
        return bool(self._hooks) or _has_others(node.register_prehook) or _has_others(node.register_hook)


def _no_hook(*gradients: Any) -> None:
    return None


def _has_others(register: Callable[..., Any]) -> bool:
    with register(_no_hook) as handle:
        return len(handle.hooks_dict_ref()) > 1


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parts: tuple[Junction, int, _Claim, list[_Watch], Tensor], *edges: Tensor
    ) -> Tensor:
        ctx.junction, ctx.output, ctx.claim, ctx.watches, output = parts
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, cotangent: Gradient) -> Any:
        gradients: list[Gradient] = [None] * len(ctx.needs_input_grad)
        if cotangent is not None:
            pairs = enumerate(zip(ctx.watches, ctx.next_functions), 1)
            cut = {i: watch.position for i, (watch, (node, _)) in pairs if watch.is_watched(node)}
            for i, x in zip(cut, ctx.junction.receive(ctx.output, ctx.claim, cotangent, tuple(cut.values()))):
                gradients[i] = x
        return tuple(gradients)


class _Delivery(torch.autograd.Function):
    """Its result is an empty token, which serves only as the end of an edge."""

    @staticmethod
    def forward(ctx: Any, junction: Junction, key: frozenset[int], *trained: Tensor) -> Tensor:
        ctx.junction, ctx.key = junction, key
        ctx.set_materialize_grads(False)
        return trained[0].new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, token: None) -> Any:
        return None, None, *ctx.junction.deliver(ctx.key)


class _Store(torch.autograd.Function):
    """Saves tensors in autograd's way, with its hooks and its check of versions. No backward pass runs it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.new_empty(0)


def saved_in_a_node(tensors: Sequence[Tensor]) -> Any:
    """A token, whose `grad_fn` has them as its `saved_tensors`."""
    return _Store.apply(_ANCHOR, tensors)


with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)  # a node saves only if an input requires grad
