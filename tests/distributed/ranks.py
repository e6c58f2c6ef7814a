"""One rank of the data-parallel tests: `python ranks.py RANK SIZE STORE SCENARIO...`."""

import contextlib
import copy
import datetime
import functools
import itertools
import os
import sys
import warnings
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp, training_state
from step_twins import StepTwins
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError
from nnf_trainer.dynamo import backend, dispatching

adam = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3)


def normed():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def replicated(model, loss=F.cross_entropy, wrapping=None, **options):
    """Twins in which both sides are data-parallel, in several buckets."""
    pair = Twins(model, loss, adam, **options)
    wrap = functools.partial(DistributedDataParallel, bucket_cap_mb=1e-4, **(wrapping or {}))
    pair.model, pair.twin = wrap(pair.model), wrap(pair.twin)
    pair.trainer = Trainer(pair.model, loss, optimizer=pair.optimizer, **{"strict": True, **options})
    return pair


def assert_identical_across_ranks(pair):
    mine = torch.cat([weight.detach().flatten() for weight in pair.model.parameters()])
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    assert all(torch.equal(mine, theirs) for theirs in everyones)


def parity():
    pair = replicated(normed(), max_grad_norm=0.5)
    for _ in range(3):
        pair.step(*labelled())
    assert all(step.plan for step in pair.trainer._main.programs())
    steps = [(step.kind, step.summary) for step in pair.trainer.explain(*labelled()).steps]
    assert "matmul" in [kind for kind, _ in steps[steps.index(("call", "start")) :]], "nothing overlaps"
    pair.step(*labelled(4 + dist.get_rank()))  # all ranks but one recompile
    assert_identical_across_ranks(pair)


def several_optimizers():
    for strict in (True, False):  # the second time, every rank but one computes its gradients eagerly
        model = DistributedDataParallel(mlp())
        twin, falls_back = copy.deepcopy(model), not strict and dist.get_rank() > 0
        ours, theirs = (
            [adam(x.module[0].parameters()), torch.optim.SGD(x.module[2].parameters(), 0.1)]
            for x in (model, twin)
        )

        def loss(out, y, falls_back=falls_back):
            return F.cross_entropy(out, y) * (out.sum().item() < 1e9 if falls_back else 1)

        trainer = Trainer(model, loss, optimizer=ours, max_grad_norm=0.1, engine="reference", strict=strict)
        for x, y in (labelled(), labelled()):
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                trainer(x, y)
            twin.zero_grad()
            F.cross_entropy(twin(x), y).backward()
            torch.testing.assert_close(trainer.grad_norm, nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
            for optimizer in theirs:
                optimizer.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


def accumulation():
    pair = replicated(normed(), max_grad_norm=0.5, engine="reference")
    for _ in range(2):
        (x, y), (last_x, last_y) = labelled(), labelled()
        with pair.model.no_sync(), pair.twin.no_sync():
            pair.trainer.backward(x, y)
            F.cross_entropy(pair.twin(x), y).backward()
        pair.trainer.backward(last_x, last_y)
        F.cross_entropy(pair.twin(last_x), last_y).backward()
        pair.trainer.step()
        nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.5)
        pair.twin_optimizer.step()
        pair.twin_optimizer.zero_grad()
        pair.assert_same_state()
    assert_identical_across_ranks(pair)
    with pair.model.no_sync(), pair.twin.no_sync():
        pair.step(*labelled())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x, branch):
        return self.branches[branch](x)


def unused_parameters():
    pair = replicated(Branches(), wrapping={"find_unused_parameters": True}, engine="reference")
    for _ in range(2):
        x, y = labelled()
        pair.step(x, dist.get_rank() % 2, y)
    assert len(pair.optimizer.state) == 8
    assert_identical_across_ranks(pair)


class Alike(nn.Module):
    """Each parameter fills a bucket. Two have the same gradient, and one a constant gradient."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(40) for _ in range(4))

    def forward(self, x):
        first, a, b, constant = self.weights
        return ((a + b) * x * first).mean() + (constant * torch.arange(40.0)).sum()


def gradients_that_are_equal_or_constant():
    for engine in ("native", "reference"):
        replicated(Alike(), None, engine=engine).train(torch.randn(40))


def one_rank_falls_back():
    def loss(out, y):
        value = F.cross_entropy(out, y)
        return value if rank == 0 or value.detach().numpy() > 0 else -value

    rank = dist.get_rank()
    pair = replicated(normed(), loss, strict=False, max_grad_norm=0.5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(4):
            pair.step(*labelled())
    assert [warning.category for warning in caught] == [FallbackWarning] * (rank > 0)
    assert_identical_across_ranks(pair)


def with_metrics(out, y):
    loss = F.cross_entropy(out, y)
    metrics = torch.stack([loss.detach(), (out.argmax(1) == y).float().mean()])
    dist.all_reduce(metrics)
    labels = [torch.empty_like(y) for _ in range(dist.get_world_size())]
    dist.all_gather(labels, y, async_op=True).wait()
    return loss, metrics / dist.get_world_size(), torch.cat(labels)


def one_rank_meets_bad_input():
    for loss in (F.cross_entropy, with_metrics):
        pair = replicated(mlp(), loss)
        for _ in range(2):  # while the step is being verified, and after
            x, y = labelled()
            for error, batch in [(IndexError, (x, y + 3)), (RuntimeError, (x[:, :4], y))]:
                before = training_state(pair.model, pair.optimizer)
                with pytest.raises(error):
                    pair.trainer(*(batch if dist.get_rank() == 1 else (x, y)))
                torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)
            pair.step(x, y)
        assert_identical_across_ranks(pair)
        assert compilations(pair.trainer) == 1


def assert_all_raise(error, call):
    """Rank 1 meets `error`, and the others hear of it."""
    with pytest.raises(error if dist.get_rank() == 1 else (IndexError, RuntimeError)):
        call()


def gradients_of(model):
    return [None if weight.grad is None else weight.grad.clone() for weight in model.parameters()]


def a_backward_fails():
    pair, is_bad = replicated(mlp(), engine="reference"), dist.get_rank() == 1
    trainer, (x, y) = pair.trainer, labelled()
    failures = [
        (IndexError, lambda: trainer.backward(x, y + 3 * is_bad)),
        (ValueError, lambda: trainer.backward(x, y, loss_scale="half" if is_bad else 1.0)),
        (TypeError, lambda: trainer.backward(numpy.array([None]) if is_bad else x, y)),
    ]
    for (error, call), before in itertools.product(failures, ("nothing", "averaged", "local", "own step")):
        if before != "nothing":
            with contextlib.nullcontext() if before == "averaged" else pair.model.no_sync():
                trainer.backward(x, y)
            F.cross_entropy(pair.twin(x), y).backward()
        gradients = gradients_of(pair.model)
        assert_all_raise(error, call)
        torch.testing.assert_close(gradients_of(pair.model), gradients, rtol=0, atol=0)
        if before == "own step":
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        else:
            trainer.step()
        pair.twin_optimizer.step()
        pair.twin_optimizer.zero_grad()
        pair.assert_same_state()
        assert_identical_across_ranks(pair)
    pair.step(x, y)
    assert all(step.plan for step in trainer._main.programs())


class Failing(torch.optim.Adam):
    """If it is told to, it fails halfway through the weights."""

    fails = False

    def step(self):
        if self.fails:
            self.param_groups[0]["params"][0].data.add_(1)
            raise MemoryError
        super().step()


def assert_same_moments_across_ranks(optimizer):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, optimizer.state_dict()["state"])
    assert everyones[0]
    torch.testing.assert_close(everyones, [everyones[0]] * len(everyones), rtol=0, atol=0)


def an_update_fails():
    is_bad, (x, y) = dist.get_rank() == 1, labelled()
    for in_two_calls in (False, True):
        model = DistributedDataParallel(mlp())
        optimizer = Failing(model.parameters())
        trainer = Trainer(model, F.cross_entropy, optimizer=optimizer, engine="reference", strict=True)

        def step(trainer=trainer, in_two_calls=in_two_calls):
            return (trainer.backward(x, y), trainer.step()) if in_two_calls else trainer(x, y)

        for _ in range(2):  # before there is any state, and after
            optimizer.fails = is_bad
            assert_all_raise(MemoryError, step)
            assert gradients_of(model) == [None] * 4
            optimizer.fails = False
            step()
            assert_identical_across_ranks(trainer)
            assert_same_moments_across_ranks(optimizer)

    pair = replicated(mlp(), engine="reference")  # here the other ranks update inside their compiled step
    with pair.optimizer.register_step_pre_hook(lambda *_: 1 / 0) if is_bad else contextlib.nullcontext():
        assert_all_raise(ZeroDivisionError, lambda: pair.trainer(x, y))
    pair.eager_step(x, y)
    pair.step(x, y)
    assert_identical_across_ranks(pair)


def a_closure_fails():
    model, (x, y), calls = DistributedDataParallel(mlp()), labelled(), itertools.count()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, tolerance_change=0)
    trainer = Trainer(model, F.cross_entropy, optimizer=optimizer, engine="reference", strict=True)
    find = trainer._main.specializer.find

    def failing_once(batch):
        if next(calls) == 1 and dist.get_rank() == 1:
            raise KeyboardInterrupt
        return find(batch)

    with mock.patch.object(trainer._main.specializer, "find", failing_once):
        assert_all_raise(KeyboardInterrupt, lambda: trainer(x, y))
        optimizer.state.clear()  # L-BFGS itself cannot go on from half a step
        trainer(x, y)
    assert_identical_across_ranks(trainer)


def a_metric_fails():
    def loss(out, y):
        value = F.cross_entropy(out, y)
        return value, torch.linalg.cholesky(torch.eye(2) * (y[0] - 0.5) * value.detach())

    pair, (x, y) = replicated(mlp(), loss), labelled()
    pair.step(x, y.fill_(1))
    assert_all_raise(torch.linalg.LinAlgError, lambda: pair.trainer(x, y - (dist.get_rank() == 1) * 1))
    pair.step(x, y)
    assert_identical_across_ranks(pair)


def a_loader_fails():
    pair, is_bad = replicated(normed(), engine="reference"), dist.get_rank() == 1

    def loader():
        yield labelled()
        if is_bad:
            raise OSError
        yield labelled()

    x, y = labelled()
    assert_all_raise(OSError, lambda: pair.trainer.fit(loader(), progress=False))
    held_out = [(x, y + 3 * is_bad)]
    assert_all_raise(IndexError, lambda: pair.trainer.fit([(x, y)], 2, validation=held_out, progress=False))
    pair.trainer(x, y)
    assert_identical_across_ranks(pair)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.rare = nn.EmbeddingBag(5000, 3, sparse=True), nn.Embedding(5000, 3, sparse=True)
        self.tied, self.head = nn.Embedding(3, 3, sparse=True), nn.Linear(3, 3)
        self.plain = nn.Parameter(torch.randn(9, 3))

    def forward(self, ids, uses_rare):
        x = self.bag(ids) + F.embedding(ids[:, 0] % 9, self.plain, sparse=True) + self.tied(ids[:, 0] % 3)
        return self.head(x + self.rare(ids[:, 1]) if uses_rare else x) @ self.tied.weight


def sparse_gradients():
    model, size = DistributedDataParallel(Tables()), dist.get_world_size()
    twin = copy.deepcopy(model.module)
    trainer = Trainer(model, F.cross_entropy, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # for the tied table
        trainer.backward(*(batch := (torch.randint(5000, (4, 2)), dist.get_rank() == 1, labelled()[1])))
    batches = [None] * size
    dist.all_gather_object(batches, batch)
    (sum(F.cross_entropy(twin(*x), y) for *x, y in batches) / size).backward()
    for ours, expected in zip(gradients_of(model), gradients_of(twin)):
        assert ours.layout == expected.layout
        torch.testing.assert_close(ours.to_dense(), expected.to_dense())

    model = DistributedDataParallel(nn.EmbeddingBag(5000, 3, sparse=True))
    twin, y = copy.deepcopy(model), labelled()[1]
    ours, theirs = (torch.optim.SparseAdam(x.parameters()) for x in (model, twin))
    trainer = Trainer(model, F.cross_entropy, optimizer=ours, strict=True)
    for _ in range(2):
        ids = torch.randint(20, (4, 2))
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sent:
            trainer(ids, y)
        assert sum(call.args[0].numel() for call in sent.call_args_list) < 20
        assert_all_raise(IndexError, functools.partial(trainer, ids, y + 3 * (dist.get_rank() == 1)))
        theirs.zero_grad()
        F.cross_entropy(twin(ids), y).backward()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert_identical_across_ranks(trainer)

    model = DistributedDataParallel(nn.Embedding(9, 3, padding_idx=0, sparse=True))
    Trainer(model, F.cross_entropy, engine="reference", strict=True).backward(y * 0, y)
    assert model.module.weight.grad.is_sparse and not model.module.weight.grad.to_dense().any()


def one_rank_alone():
    pair = replicated(normed(), engine="reference")
    if dist.get_rank() == 0:
        x, y = labelled()
        assert pair.trainer.check(x, y).ok
        assert "is compiled" in str(pair.trainer.explain(x, y))
        pair.model.eval()
        torch.testing.assert_close(pair.trainer.evaluate(x, y), pair.trainer.run_by_pytorch(x, y))
        pair.model.train()
    pair.step(*labelled())


def refusals():
    wrapped = DistributedDataParallel(mlp())
    trainer = Trainer(wrapped, F.cross_entropy)
    wrapped.register_comm_hook(None, lambda state, bucket: None)
    with pytest.raises(UnsupportedError, match="communication hook"):
        trainer(*labelled())

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_module

    with pytest.raises(UnsupportedError, match="DTensor"):
        Trainer(distribute_module(mlp(), init_device_mesh("cpu", (dist.get_world_size(),))))


def wrapper_inside_a_callable():
    wrapped = DistributedDataParallel(mlp())
    twin = copy.deepcopy(wrapped)
    trainer = Trainer(lambda x: wrapped(x), F.cross_entropy, optimizer=adam(wrapped.parameters()))
    x, y = labelled()
    with pytest.warns(FallbackWarning, match="DistributedDataParallel"):
        trainer.backward(x, y)
    F.cross_entropy(twin(x), y).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (wrapped, twin)))


def _replicated_steps(build, wrapping=None, **options):
    def wrapped(w):
        w.model = DistributedDataParallel(normed(), bucket_cap_mb=1e-4, **(wrapping or {}))
        w.optimizer = adam(w.model.parameters())
        return build(w)

    twins = StepTwins(wrapped, **options)
    torch.manual_seed(dist.get_rank())
    return twins


def _in_two_parts(w):
    def step(x, y):
        w.optimizer.zero_grad()
        with w.model.no_sync():
            F.cross_entropy(w.model(x), y).backward()
        F.cross_entropy(w.model(-x), y).backward()
        w.model(2 * x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(w.model.parameters(), 0.5)
        w.optimizer.step()
        with torch.no_grad():
            return norm.item(), w.model(x)

    return step


def step_functions():
    options = [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}]
    for wrapping, engine in zip(options, ("native", "reference", "reference")):
        twins = _replicated_steps(_in_two_parts, wrapping, engine=engine).train(labelled, calls=4)
        assert (twins.runs, len(twins.compilations)) == (3, 1)
        assert_identical_across_ranks(twins.ours)

    twins = _replicated_steps(lambda w: lambda x, y: F.cross_entropy(w.model(x), y).backward())
    for _ in range(3):
        with twins.ours.model.no_sync(), twins.theirs.model.no_sync():
            twins.train(labelled, calls=2)
        twins.call(*labelled())
    assert twins.runs == 8

    twins = _replicated_steps(_in_two_parts)
    if dist.get_rank() == 0:  # it compiles nothing, and checks cost the others no message
        twins.compiled = twins.compiled.__wrapped__
    else:
        assert twins.compiled.check(*labelled()).ok
    twins.train(labelled, calls=4)


class Decomposing(nn.Linear):
    """Its gradient holds a call that waits for the device, which falls between two buckets."""

    def forward(self, x):
        return torch.linalg.solve(torch.eye(8, device=x.device) + self.weight / 8, x.T).T + self.bias


def as_on_cuda():
    """No collective is captured: in a graph it would hang a shutdown, and hide a dead rank."""
    from cuda_helpers import CUDA, cuda_back_end, to_cuda

    with cuda_back_end() as built, mock.patch.object(dist, "get_backend", lambda _: "nccl"):
        for model in (mlp(), nn.Sequential(nn.Linear(5, 8), Decomposing(8, 8), nn.Linear(8, 3))):
            pair, (x, y) = replicated(model.to(CUDA), verify=False), to_cuda(labelled())
            pair.train(x, y, steps=2)
            assert "start" in [step.summary for step in pair.trainer.explain(x, y).steps]
            with pytest.raises(IndexError):
                pair.trainer(x, y + 3 * dist.get_rank())
            pair.step(x, y)
            assert_identical_across_ranks(pair)
    assert len(built) == 2


def changing_sizes_and_branches():
    def loss(logits, y):
        return F.cross_entropy(logits, y) * (2 if y[0] > 0 else 1)

    for objective in (F.cross_entropy, loss):
        pair = replicated(normed(), objective, engine="reference")
        for rows in (5, 8, 7, 3, 6):
            pair.step(*labelled(rows + dist.get_rank()))
        assert any(step.ranges for step in pair.trainer._main.programs())
        assert_identical_across_ranks(pair)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.net = nn.LayerNorm(6), mlp(6, 10, 6)

    def forward(self, x):
        return x + self.net(self.norm(x))


def _blocks_train_alike(wrap):
    """Under torch's own engine, with each block behind torch.compile."""

    def trained(is_compiled):
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block())
        for block in model if is_compiled else ():
            block.compile(backend=backend, options={"strict": True})
        model = wrap(model)
        optimizer = adam(model.parameters())
        torch.manual_seed(dist.get_rank())
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
        return [getattr(weight, "full_tensor", weight.clone)() for weight in model.parameters()]

    torch.compiler.reset()
    with mock.patch.object(dispatching, "CompiledPiece", wraps=dispatching.CompiledPiece) as compiling:
        torch.testing.assert_close(trained(True), trained(False))
    assert compiling.called


def backend_under_ddp():
    _blocks_train_alike(DistributedDataParallel)


def backend_under_fsdp2():
    def sharded(model):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        return model

    _blocks_train_alike(sharded)


def dead_rank():
    pair = replicated(mlp())
    pair.step(*labelled())
    dist.barrier()
    if dist.get_rank() != 1:
        with pytest.raises(RuntimeError):
            pair.trainer(*labelled())
        pair.assert_same_state()
    print("passed dead_rank", flush=True)
    os._exit(0)


if __name__ == "__main__":
    rank, size, store, *scenarios = sys.argv[1:]
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{store}", timeout, int(size), int(rank))
    torch.manual_seed(int(rank))
    for scenario in scenarios:
        globals()[scenario]()
        print("passed", scenario, flush=True)
    dist.destroy_process_group()
