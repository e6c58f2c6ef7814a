"""How the CUDA back end runs a step: capture, late errors, the choice of a plan, and its race checks."""

import contextlib
import copy
import dataclasses
import gc
import math
import weakref

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from cuda_helpers import CUDA, build, counts_calls, cuda_back_end, pretending
from helpers import Twins, labelled, mlp, training_state
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cuda import gpu, hazards, persistent, planning, runner, sharing, tuning
from nnf_trainer.backends.cuda.launches import Launch, Persistent, launches_of
from nnf_trainer.backends.cuda.planning import Plan, lay_out
from nnf_trainer.dynamo import backend
from nnf_trainer.graph import ops
from nnf_trainer.graph.ir import Graph, Slot, apply

pytestmark = pytest.mark.cuda
OPTIONS = Options(CUDA)


@pytest.fixture
def built():
    with cuda_back_end() as executables:
        yield executables


def twins(model=None, optimizer=torch.optim.Adam, **options):
    return Twins(model or mlp(), F.cross_entropy, optimizer, device=CUDA, **options)


@pytest.mark.parametrize("bad", [([0, 6, 2], [0, 1, 2]), ([0, 1, 2], [0, 3, 2]), ([0, 1, -7], [0, -2, 2])])
def test_a_bad_index_changes_nothing_and_is_raised_by_the_next_call(built, bad):
    pair = twins(
        nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)), verify=False
    )
    good = (torch.tensor([0, 5, 2]), torch.tensor([2, 1, 0]))
    pair.train(*good, steps=2)
    before = training_state(pair.model, pair.optimizer)
    for _ in range(2):
        assert pair.trainer(*map(torch.tensor, bad)).isnan().item()
        with pytest.raises(IndexError, match="changed nothing"):
            pair.trainer(*good)
        torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)
    pair.step(*good)


def test_a_bad_index_adds_nothing_to_accumulated_gradients(built):
    pair, (x, y) = twins(), labelled()
    pair.trainer.backward(x, y)
    before = [weight.grad.clone() for weight in pair.model.parameters()]
    assert pair.trainer.backward(x, y + 3).isnan()
    with pytest.raises(IndexError):
        built[0].wait()
    torch.testing.assert_close([weight.grad for weight in pair.model.parameters()], before, rtol=0, atol=0)


def test_results_are_fresh_and_new_addresses_are_followed(built):
    pair = twins()
    losses = [pair.step(*labelled()) for _ in range(3)]
    pair.both(lambda model, _: setattr(model[0].weight, "data", model[0].weight.data * 0.5))
    losses += [pair.step(*labelled()) for _ in range(3)]
    assert len({loss.item() for loss in losses}) == 6
    assert len(built) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_gradient_scaler(built, dtype):
    pair, batch = twins(optimizer=lambda p: torch.optim.SGD(p, 0.1), rtol=2e-2, atol=2e-3), labelled()
    scaler = torch.amp.GradScaler("cuda", init_scale=256)
    for _ in range(3):
        with torch.autocast("cuda", dtype):
            pair.trainer.backward(*batch, loss_scale=scaler.scale(torch.ones((), device=CUDA)))
        scaler.step(pair.optimizer)
        scaler.update()
        pair.optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            pair.eager_step(*batch)
        pair.assert_same_state()
    assert any(buffer.dtype == dtype for buffer in built[0].runner.layout.offsets)


def test_explain_times_each_launch_and_changes_nothing(built):
    pair, batch = twins(), labelled()
    pair.train(*batch)
    assert "update" in str(pair.trainer.explain(*batch))
    pair.train(*batch)


def test_source_is_kept_in_as_many_files_as_asked(built, tmp_path):
    twins(workdir=tmp_path, codegen_flags={"kernels_files_number": 2}).step(*labelled())
    assert len(list(tmp_path.rglob("kernels_*.py"))) == 2


def test_a_deleted_trainer_frees_its_memory(built):
    pair = twins().train(*labelled())
    arena = weakref.ref(built.pop()._held[0])
    del pair
    gc.collect()
    assert arena() is None


def test_a_call_that_may_fail_stays_outside_the_graph_and_before_every_update():
    def checked(x):
        if x.sum() > 100:
            raise ValueError("too large")
        return x * 2

    x, w = ops.placeholder("x", (4,), torch.float32), ops.placeholder("w", (4,), torch.float32)
    (doubled,) = ops.call(checked, [x + 1], [((4,), torch.float32)], (Slot(0),))
    graph = Graph({"x": x, "w": w}, {"y": doubled + w}, {"w": w + 1})
    step = build(graph, Options(CUDA, fed=("x",)))
    weight = torch.zeros(4, device=CUDA)
    step.bind({"w": weight})
    assert [step([torch.ones(4) * i])[0][0].item() for i in range(3)] == [2, 5, 8]
    with pytest.raises(ValueError, match="too large"):
        step([torch.full((4,), 50.0)])
    assert weight.tolist() == [3] * 4


def test_a_real_launch_finds_the_kernel_that_was_compiled_ahead(tmp_path):
    x, rate = ops.placeholder("x", (64,), torch.float32), ops.placeholder("rate", (), torch.float32)
    layout = lay_out(Graph({"x": x, "rate": rate}, {}, {"x": x * rate}), OPTIONS, Plan())
    with pretending(90):
        ((kernel, _, warps),) = kernels = runner.signatures(layout, runner.load_kernels(layout, 1, tmp_path))
        (ahead,) = gpu.compile_kernels(kernels)
        arguments = (1, torch.zeros(64), torch.zeros(2)[1:])  # a hyperparameter need not be aligned
        assert kernel.run(*arguments, grid=(1,), warmup=True, num_warps=warps, **gpu._EXACT) is ahead


# Choosing a plan


def recurrence():
    x, w = ops.placeholder("x", (4, 2, 3), torch.float32), ops.placeholder("w", (3, 3), torch.float32)

    def step(carries, items):
        return [apply("tanh", ops.matmul(carries[0], w) + items[0])]

    (states,) = ops.scan(step, [ops.select(x, 0, 0)], [x], 4)
    return Graph({"x": x, "w": w}, {"y": states}, {"w": w + 1})


@pytest.fixture
def timed(monkeypatch):
    """The time of each trial, which is its number of launches."""
    found = []

    def seconds(gpu, work, count):
        with pretend_gpu.counting() as counts:
            work()
        found.append(counts["Triton kernels"])
        return found[-1]

    monkeypatch.setattr(gpu.Gpu, "seconds", seconds)
    return found


def is_persistent(step):
    return any(
        isinstance(task, Persistent) for x in launches_of(step.runner.layout.stages) for task in x.tasks
    )


@pytest.fixture
def new_step(tmp_path, monkeypatch, timed):
    if not pretend_gpu.IS_ACTIVE:
        pytest.skip("only the pretend GPU counts launches")
    monkeypatch.setenv("NNF_TRAINER_CACHE", str(tmp_path))
    return lambda graph=None: build(graph or recurrence(), OPTIONS, None)


def tuned(step):
    """Whether the step then has a persistent kernel."""
    weight = torch.zeros(3, 3, device=CUDA)
    tensors = {"x": torch.ones(4, 2, 3, device=CUDA), "w": weight}

    def is_right():
        with step.dry_running(tensors, tensors):
            result = step([])[0][-1].cpu()
        assert weight.eq(1).all(), "timing left its mark on the state"
        return torch.allclose(result, torch.ones(2, 3).tanh())

    step.tune(is_right)
    return is_persistent(step)


def test_a_step_starts_plain_unless_a_faster_plan_has_been_found(new_step, timed):
    first = new_step()
    assert not (is_persistent(first) or timed) and 1000 < first.runs_before_tuning < math.inf
    assert tuned(first) and first.runs_before_tuning == math.inf
    timed.clear()
    second = new_step()
    assert is_persistent(second) and second.runs_before_tuning == math.inf and not timed


def test_with_deterministic_algorithms_the_plan_stays_plain(new_step):
    assert tuned(new_step())
    torch.use_deterministic_algorithms(True)
    try:
        step = new_step()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not is_persistent(step) and step.runs_before_tuning == math.inf


def test_a_plan_is_chosen_even_if_it_cannot_be_remembered(new_step, tmp_path):
    (tmp_path / "compiled").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="NNF_TRAINER_CACHE") as caught:
        assert tuned(new_step()) and tuned(new_step())
    assert len(caught) == 1


def test_a_slower_plan_is_not_chosen(new_step, monkeypatch):
    launches = gpu.Gpu.seconds
    monkeypatch.setattr(gpu.Gpu, "seconds", lambda *arguments: 1 / launches(*arguments))
    assert not tuned(new_step())


def test_a_plan_that_does_not_compile_gives_way(new_step, monkeypatch):
    def compile_without_loops(gpu, kernels):
        functions = [x for kernel, *_ in kernels for x in kernel.fn.__globals__.values()]
        if any("tl.range" in str(getattr(x, "src", "")) for x in functions):
            raise MemoryError

    monkeypatch.setattr(gpu.Gpu, "compile", compile_without_loops)
    assert not tuned(new_step())


def test_plans_are_timed_without_making_calls_that_are_not_ours(new_step, timed):
    graph, made = recurrence(), []
    y = graph.outputs["y"]
    (same,) = ops.call(lambda x: made.append(x) or x.clone(), [y], [(y.shape, y.dtype)], (Slot(0),))
    assert tuned(new_step(dataclasses.replace(graph, outputs={"y": same})))
    assert timed and len(made) == 1


class Recurrent(nn.RNN):
    def forward(self, x):
        return super().forward(x)[0].square().mean()


def through_a_trainer(model, x):
    pair = Twins(model, device=CUDA).train(x, steps=4)
    return [program.executable for program in pair.trainer._main.programs()]


def through_the_back_end(model, x):
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, options={"strict": True})
    with torch._dynamo.config.patch(allow_rnn=True), cuda_back_end(None) as built:
        for _ in range(4):
            compiled(x).backward()
            twin(x).backward()
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, twin)))
    return built


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(
    "train", [through_a_trainer, pytest.param(through_the_back_end, marks=pytest.mark.slow)]
)
def test_a_long_job_changes_its_plan_if_eager_pytorch_agrees(new_step, monkeypatch, train, is_wrong):
    def with_one_row(loop, right=planning.persistent):
        task = right(loop)
        return task and dataclasses.replace(task, row=dataclasses.replace(task.row, extent=1))

    if is_wrong:
        monkeypatch.setattr(planning, "persistent", with_one_row)
        monkeypatch.setattr(hazards, "verify", lambda *_: None)
    monkeypatch.setattr(tuning.Tuner, "_break_even", lambda *_: 2)
    monkeypatch.setattr(tuning, "_choices", lambda *_: [{"persistent": True}])
    torch.compiler.reset()
    steps = train(Recurrent(2, 3).to(CUDA), torch.randn(5, 2, 2, device=CUDA))
    assert all(step.runs_before_tuning == math.inf for step in steps)
    assert any(map(is_persistent, steps)) != is_wrong


def test_only_choices_that_matter_are_timed():
    x = ops.placeholder("x", (4,), torch.float32)
    assert not list(tuning._choices(Graph({"x": x}, {"y": x + 1}), OPTIONS))


# Races


@pytest.fixture
def chain():
    x = ops.placeholder("x", (3, 3), torch.float32)
    return Graph({"x": x}, {"y": ops.matmul(ops.matmul(x, x), x)})


def test_the_verifier_rejects_a_launch_that_reads_what_it_writes(chain):
    layout = lay_out(chain, OPTIONS, Plan())
    both = Launch([task for launch in layout.stages for task in launch.tasks])
    with pytest.raises(AssertionError, match="race"):
        hazards.verify([both], layout.offsets)


def test_the_verifier_rejects_stages_whose_buffers_overlap():
    x = ops.placeholder("x", (3, 3), torch.float32)
    graph = Graph({"x": x}, {"y": ops.matmul(ops.matmul(ops.matmul(x, x), x), x)})
    layout = lay_out(graph, OPTIONS, Plan())
    with pytest.raises(AssertionError, match="overlaps"):
        hazards.verify(layout.stages, dict.fromkeys(layout.offsets, 0))


def test_the_verifier_rejects_a_persistent_loop_whose_rows_meet(monkeypatch):
    x, w = ops.placeholder("x", (4, 6), torch.float32), ops.placeholder("w", (4, 4), torch.float32)
    (states,) = ops.scan(lambda h, _: [ops.matmul(w, h[0])], [x], [], 5)
    graph = Graph({"x": x, "w": w}, {"y": states})
    lay_out(graph, OPTIONS, Plan())
    monkeypatch.setattr(persistent, "is_row_local", lambda *_: True)
    with pytest.raises(AssertionError, match="race"):
        lay_out(graph, OPTIONS, Plan())


@counts_calls
def test_the_interpreter_sees_the_same_race(chain, monkeypatch):
    monkeypatch.setattr(sharing, "_must_follow", lambda *_: False)
    monkeypatch.setattr(hazards, "verify", lambda *_: None)
    step = build(chain, OPTIONS)
    step.bind({"x": torch.ones(3, 3, device=CUDA)})
    with pytest.raises(AssertionError, match="race"):
        step([])


# Streams and memory


def test_a_step_does_not_wait_for_the_gpu():
    pair, batch = twins().train(*labelled()), labelled()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rate in (0.1, 0.2):
            pair.optimizer.param_groups[0]["lr"] = rate
            pair.trainer(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_follows_the_current_stream():
    pair, stream = twins().train(*labelled()), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        pair.train(*labelled())
    torch.cuda.current_stream().wait_stream(stream)
    pair.train(*labelled())


def test_a_pinned_batch_may_be_refilled_at_once():
    pair, batches = twins().train(*labelled()), [labelled() for _ in range(20)]
    pinned = [x.pin_memory() for x in labelled()]
    torch.cuda._sleep(50_000_000)
    for batch in batches:
        pair.trainer(*(target.copy_(x) for target, x in zip(pinned, batch)))
    for batch in batches:
        pair.eager_step(*batch)
    pair.assert_same_state()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    Twins(mlp(), F.cross_entropy, device="cuda:1").train(*labelled())
    assert torch.cuda.current_device() == 0


def test_gpu_memory_is_flat_and_returned():
    def train(steps):
        trainer = Trainer(mlp(5, 2048, 3), F.cross_entropy, device="cuda", strict=True)
        for _ in range(steps):
            trainer(*labelled(512))
        del trainer
        gc.collect()
        return torch.cuda.memory_allocated()

    with pretend_gpu.skipping_values() if pretend_gpu.IS_ACTIVE else contextlib.nullcontext():
        assert train(3) >= train(300)
