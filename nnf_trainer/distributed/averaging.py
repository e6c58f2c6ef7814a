"""Averages gradients over the ranks of a `DistributedDataParallel` module.

Every step makes the same all-reduces, whether it is compiled, runs eagerly or fails: one for each bucket,
in an order that depends on the parameters alone. Each bucket ends with a spare element. The last then has a
status: how many ranks met a bad index, how many failed otherwise, how many will update outside a
program, and how many have each gradient, first in any form and then as a dense tensor. Sparse tables are in
no bucket. They follow once the status has shown that no rank failed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from ..frontend.tracing.captures import in_memory_order
from ..graph import ops
from ..graph.ir import Check, Graph, Node, Slot, apply, originating, toposort
from ..onnx_io import collectives
from ..support.private.distributed import reduced_parameters
from .sparse import dense_mean, sparse_mean, sparse_tables

FIRST_BUCKET_BYTES = 1 << 20  # small, so that communication starts early
FAILURES: tuple[tuple[type[Exception], str], ...] = (
    (IndexError, "another rank met an index out of range, so every rank skipped this step"),
    (RuntimeError, "another rank failed, so every rank skipped this step"),
)
_OUTSIDE = len(FAILURES)  # a position in the status
_HEADER = _OUTSIDE + 1


@dataclass(frozen=True)
class Buckets:
    dense: list[list[torch.Tensor]]  # the last may be empty, and then carries only the status
    tables: list[torch.Tensor]

    def __bool__(self) -> bool:
        return bool(self.dense)

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*(weight for bucket in self.dense for weight in bucket), *self.tables]

    @property
    def status_size(self) -> int:
        return _HEADER + 2 * len(self.weights)


def _failure_kind(error: type[BaseException]) -> int:
    return 0 if issubclass(error, IndexError) else 1


class _AsyncCopy:
    """A copy to the host that does not wait for the device, so that a step need not stop for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.float().to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def numbers(self) -> list[float]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return list(self._copy.numpy())


class Averaging:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._size = module.process_group.size()
        self._pending: list[tuple[torch.Tensor, Any]] = []
        self._tables = sparse_tables(module.module)
        self._header: _AsyncCopy | None = None  # of the last status, until it is asked for
        self.owed = False  # whether other ranks still expect buckets of this step

    def take_need_to_reconcile(self) -> bool:
        """Whether the step went ahead, and some rank updates outside it. All ranks get the same answer."""
        header, self._header = self._header, None
        if header is None:
            return False
        *failures, outside = header.numbers()
        return bool(outside) and not any(failures)

    def buckets(self, trained: Sequence[torch.Tensor]) -> Buckets:
        """Last layers first, which is roughly the order in which gradients appear."""
        wanted, cap = set(map(id, trained)), self._module.bucket_bytes_cap
        weights = [x for x in reversed(reduced_parameters(self._module)) if id(x) in wanted]
        buckets: list[list[torch.Tensor]] = []
        room = 0
        for weight in (x for x in weights if id(x) not in self._tables):
            if room <= 0 or weight.dtype != buckets[-1][0].dtype:
                room = cap if buckets else min(cap, FIRST_BUCKET_BYTES)
                buckets.append([])
            buckets[-1].append(weight)
            room -= weight.nbytes
        tables = [x for x in weights if id(x) in self._tables]
        return Buckets([[]] if tables and not buckets else buckets, tables)

    def start(self, *tensors: torch.Tensor) -> torch.Tensor:
        """Begins to sum the last argument over the ranks, in place: nothing but `finish` reads it again.

        In a graph, the arguments before it order this call, ahead of the work that only later buckets need.
        """
        bucket, work = tensors[-1].contiguous(), None
        if collectives.is_alone():  # as if every rank had these gradients
            bucket = bucket * self._size
        else:
            owed, self.owed = self.owed, False  # nothing more can be sent if this raises
            work = dist.all_reduce(bucket, group=self._module.process_group, async_op=True)
            self.owed = owed
        self._pending.append((bucket, work))
        return bucket.new_ones((), dtype=torch.bool)

    def finish(self, status_size: int, *after: torch.Tensor) -> list[torch.Tensor]:
        """The sums. In a graph, the further arguments keep the buckets' memory from being reused."""
        pending, self._pending = self._pending, []
        for _, work in pending:
            if work is not None:
                self.owed = False
                work.wait()
        sums = [bucket for bucket, _ in pending]
        if not collectives.is_alone():
            self._header = _AsyncCopy(sums[-1][-status_size:][:_HEADER])
        return sums

    def average(self, buckets: Buckets, then_updates: bool) -> None:
        """Replaces each `.grad` by its mean, unless a rank has failed.

        It is None if no rank has one, and sparse if no rank has a dense one.
        """
        weights, group = buckets.weights, self._module.process_group
        with torch.no_grad():
            own = {id(x): g.coalesce() if g.is_sparse else g for x in weights if (g := x.grad) is not None}
            status = [0] * _OUTSIDE + [then_updates] + [id(x) in own for x in weights]
            status += [id(x) in own and not own[id(x)].is_sparse for x in weights]
            self._pending = []
            sums = self._send(buckets, status, lambda weight: self._share(weight, own.get(id(weight))))
            counts = sums[-1][-len(status) :].tolist()
            for (error, message), count in zip(FAILURES, counts):
                if count:
                    raise error(message)
            pieces = [x for flat, bucket in zip(sums, buckets.dense) for x in _split(flat, bucket)]
            for i, weight in enumerate(weights):
                if not counts[_HEADER + i]:
                    weight.grad = None
                elif not counts[_HEADER + len(weights) + i]:
                    weight.grad = sparse_mean(weight, own.get(id(weight)), group)
                elif i < len(pieces):
                    weight.grad = pieces[i].as_strided(weight.shape, weight.stride())
                else:
                    weight.grad = dense_mean(weight, own.get(id(weight)), group)

    def abandon(self, buckets: Buckets, error: BaseException) -> None:
        """Sends whatever a failed step still owes, with a status that makes the other ranks skip it too."""
        status = [0] * buckets.status_size
        status[_failure_kind(type(error))] = 1
        with torch.no_grad():
            self._send(buckets, status, lambda weight: weight.new_zeros(weight.numel()))

    def _share(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
        share = torch.zeros_like(weight)
        if gradient is not None:
            torch.mul(gradient.to_dense(), 1 / self._size, out=share)
        return in_memory_order(share).view(-1)

    def _send(
        self, buckets: Buckets, status: list[int], piece: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Starts those that have not been started, and waits for all."""
        for bucket in buckets.dense[len(self._pending) :]:
            tail = (bucket or buckets.tables)[0].new_tensor(
                [0, *status] if bucket is buckets.dense[-1] else [0]
            )
            self.start(torch.cat([*map(piece, bucket), tail]))
        return self.finish(len(status))

    def in_graph(
        self, buckets: Buckets, names: Mapping[int, str], graph: Graph, gradients: Mapping[str, Node]
    ) -> tuple[Graph, dict[str, Node]] | None:
        """The graph with checks on the other ranks, and the mean gradients. `names` is keyed by `id`.

        None if a parameter is a sparse table or has no gradient here: its update then depends on the others.
        """
        members = [[names.get(id(weight), "") for weight in bucket] for bucket in buckets.dense]
        if buckets.tables or not all(name in gradients for bucket in members for name in bucket):
            return None
        with originating("all_reduce"):
            # The first bucket follows the objective's own collectives, which these checks depend on.
            after, flats = [check.holds for check in graph.checks], []
            for bucket in members:
                pieces = [ops.reshape(gradients[x] * (1 / self._size), (gradients[x].size,)) for x in bucket]
                # A weight as the spare element makes the bucket neither a constant nor equal to another
                # value, so it has memory of its own to be summed in.
                weight = max((graph.inputs[name] for name in bucket), key=lambda x: x.size)
                pieces.append(ops.narrow(ops.reshape(weight, (weight.size,)), 0, 0, 1))
                if bucket is members[-1]:
                    pieces.append(_status(graph.checks, buckets.status_size, pieces[0].dtype))
                    after += _failing_calls(graph, gradients)
                flats.append(ops.concat(pieces, 0))
                after = _call(self.start, [*after, flats[-1]], [((), torch.bool)])
            types = [(flat.shape, flat.dtype) for flat in flats]
            sums = _call(self.finish, [*after, *flats], types, buckets.status_size)
            means, offset = dict(gradients), 0
            for flat, bucket in zip(sums, members):
                offset = 0
                for name in bucket:
                    local = gradients[name]
                    means[name] = ops.reshape(ops.narrow(flat, 0, offset, local.size), local.shape)
                    offset += local.size
            checks = [
                Check(apply("eq", ops.select(sums[-1], 0, offset + 1 + i), 0), error, message)
                for i, (error, message) in enumerate(FAILURES)
            ]
        return replace(graph, checks=(*graph.checks, *checks)), means


def _call(
    target: Callable[..., Any], inputs: Sequence[Node], types: Sequence[ops.Type], *first: Any
) -> list[Node]:
    return ops.call(target, inputs, types, (*first, *map(Slot, range(len(inputs)))))


def _failing_calls(graph: Graph, gradients: Mapping[str, Node]) -> list[Node]:
    """The results of calls into torch that no gradient waits for. One that raises must precede the status."""
    awaited = set(toposort(gradients.values()))
    return [x for x in toposort(graph.roots, stop=awaited) if x.op == "get" and x.inputs[0].op == "call"]


def _status(checks: Sequence[Check], size: int, dtype: torch.dtype) -> Node:
    status = ops.constant(torch.tensor([0] * _HEADER + [1] * (size - _HEADER), dtype=dtype, device="cpu"))
    for check in checks:
        is_flag = apply("eq", ops.iota(status.size), _failure_kind(check.error))
        status = ops.where(is_flag & ~ops.reshape(check.holds, (1,)), 1, status)
    return status


def _split(flat: torch.Tensor, weights: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    sizes = [weight.numel() for weight in weights]
    return flat[: sum(sizes)].split(sizes)
