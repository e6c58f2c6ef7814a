"""Runs a device's step that also writes tensors on the host, such as an optimizer's step counts.

What follows from the host's own values is computed and checked there, by a CPU program, so the host never
waits for it. That program also packs the old values for the device, so any number of tensors take one copy.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..graph import ops
from ..graph.ir import Graph, Node, substitute, toposort
from .base import Executable, Options, Report

Build = Callable[[Graph, Options], Executable]
_HOST = torch.device("cpu")


class WithHostState(Executable):
    """`state` names the host's inputs that it updates, and `results` the outputs that belong on the host.

    `given` are the fed inputs that the host has too.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        state: Sequence[str],
        results: Collection[str],
        given: Collection[str],
        build_for_host: Build,
        build_for_device: Build,
    ) -> None:
        known = {graph.inputs[name] for name in (*state, *given)}
        updates = {name: graph.updates[name] for name in state if _follows_from(graph.updates[name], known)}
        outputs = {name: graph.outputs[name] for name in results if _follows_from(graph.outputs[name], known)}
        self._read_back = [
            name for name in state if name not in updates
        ]  # the user's code waits for these too
        self._packs = _by_dtype({name: graph.inputs[name] for name in state})
        self._outputs, self._results, self._host_outputs = list(graph.outputs), set(results), list(outputs)

        packs = {name: _packed(members.values()) for name, members in self._packs.items()}
        checks = tuple(x for x in graph.checks if _follows_from(x.holds, known))
        host_graph = Graph(graph.inputs, outputs | packs, updates, checks)
        needed = set(toposort(host_graph.roots))
        inputs = {name: x for name, x in graph.inputs.items() if x in needed or name in updates}
        self._host_fed = [i for i, name in enumerate(options.fed) if name in inputs]
        host_options = Options(_HOST, tuple(options.fed[i] for i in self._host_fed))
        self._host = build_for_host(dataclasses.replace(host_graph, inputs=inputs), host_options)

        rest = Graph(
            {name: x for name, x in graph.inputs.items() if name not in state},
            {name: x for name, x in graph.outputs.items() if name not in outputs}
            | {f"{name}.next": graph.updates[name] for name in self._read_back},
            {name: x for name, x in graph.updates.items() if name not in state},
            tuple(x for x in graph.checks if x not in checks),
        )
        self._device_outputs = list(rest.outputs)
        device_options = dataclasses.replace(options, fed=(*options.fed, *packs))
        self._device = build_for_device(_reading_packs(rest, self._packs), device_options)
        self.library_streams, self.runs_before_tuning = (
            self._device.library_streams,
            self._device.runs_before_tuning,
        )
        self.late_checks = self._device.late_checks
        self._state: dict[str, Tensor] = {}
        self._names = list(state)
        self._before: Sequence[Tensor] = ()  # the packs of the last run, until it is known to have held

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._bind_host(tensors)
        self._device.bind(self._of_device(tensors))

    def _bind_host(self, tensors: Mapping[str, Tensor]) -> None:
        self._state, self._before = {name: tensors[name] for name in self._names}, ()
        self._host.bind(self._state)

    def _of_device(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: x for name, x in tensors.items() if name not in self._state}

    @contextlib.contextmanager
    def dry_running(self, scratch: Mapping[str, Tensor], bound: Mapping[str, Tensor]) -> Iterator[None]:
        try:
            self._bind_host(scratch)
            with self._device.dry_running(self._of_device(scratch), self._of_device(bound)):
                yield
        finally:
            self._bind_host(bound)

    def __call__(self, fed: Sequence[Tensor]) -> list[Tensor]:
        found = self._run_host(fed)
        with self._undoing_on_failure():
            on_device = self._device([*fed, *self._before])
            if not (self._results or self._read_back):
                return on_device
            found |= zip(self._device_outputs, on_device)
            if self._read_back:
                self._device.wait()
        for name in self._read_back:
            self._state[name].copy_(found[f"{name}.next"])
        return [found[name].cpu() if name in self._results else found[name] for name in self._outputs]

    def _run_host(self, fed: Sequence[Tensor]) -> dict[str, Tensor]:
        outputs = self._host([fed[i].cpu() for i in self._host_fed])
        self._before = outputs[len(self._host_outputs) :]
        return dict(zip(self._host_outputs, outputs))

    @contextlib.contextmanager
    def _undoing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            for pack, members in zip(self._before, self._packs.values()):
                for name, old in zip(members, pack.split([x.size for x in members.values()])):
                    self._state[name].view(-1).copy_(old)
            self._before = ()
            raise

    def wait(self) -> None:
        with self._undoing_on_failure():
            self._device.wait()

    def report(self, fed: Sequence[Tensor]) -> Report:
        self._run_host(fed)
        return self._device.report([*fed, *self._before])

    def tune(self, is_right: Callable[[], bool]) -> None:
        try:
            self._device.tune(is_right)
        finally:
            self.runs_before_tuning = self._device.runs_before_tuning

    def release_memory(self) -> None:
        self._device.release_memory()

    def close(self) -> None:
        self._host.close()
        self._device.close()


def _follows_from(value: Node, known: Collection[Node]) -> bool:
    """Whether it needs no other input. A call stays where the trace made it, as it may draw or fail."""
    return all(x in known if x.op == "input" else x.op != "call" for x in toposort([value]))


def _by_dtype(inputs: Mapping[str, Node]) -> dict[str, dict[str, Node]]:
    """The members of each pack, by the name of its input."""
    packs: dict[str, dict[str, Node]] = {}
    for name, x in inputs.items():
        packs.setdefault(f"<host {x.dtype}>", {})[name] = x
    return packs


def _packed(members: Collection[Node]) -> Node:
    return ops.concat([ops.reshape(x, (x.size,)) for x in members], 0)


def _reading_packs(graph: Graph, packs: Mapping[str, Mapping[str, Node]]) -> Graph:
    """The graph with an input for each pack, in place of its members."""
    inputs, parts = dict(graph.inputs), {}
    for name, members in packs.items():
        like, start = _packed(members.values()), 0
        inputs[name] = ops.placeholder(name, like.shape, like.dtype)
        for x in members.values():
            parts[x] = ops.reshape(ops.narrow(inputs[name], 0, start, x.size), x.shape)
            start += x.size
    return dataclasses.replace(graph.with_roots(substitute(graph.roots, parts)), inputs=inputs)
