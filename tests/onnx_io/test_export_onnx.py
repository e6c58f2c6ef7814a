"""A training step, exported as ONNX and run by onnxruntime with nothing of ours."""

import copy
import functools

import onnx
import pytest
import torch
import torch.nn.functional as F
from graphs import random_graph
from helpers import Twins, labelled, mlp
from torch import nn

from benchmarks.workloads import WORKLOADS
from nnf_trainer import Trainer, UnsupportedError
from nnf_trainer.graph import ops, randomness
from nnf_trainer.graph.interpreter import evaluate
from nnf_trainer.graph.ir import Graph, apply
from nnf_trainer.onnx_io.writer import to_onnx

onnxruntime = pytest.importorskip("onnxruntime")


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class ExportedStep:
    """Training is feeding each `<name>.next` back."""

    def __init__(self, trainer, folder, *batch):
        trainer.export(folder / "step.onnx", *batch)
        self.model = onnx.load(folder / "step.onnx")
        onnx.checker.check_model(self.model, full_check=True)
        assert [entry.domain for entry in self.model.opset_import] == [""]
        self.session, self.state = session_of(self.model), {}

    def __call__(self, *batch):
        names = [output.name for output in self.session.get_outputs()]
        feeds = {f"input_{i}": x.numpy() for i, x in enumerate(batch)}
        outputs = dict(zip(names, self.session.run(names, {**feeds, **self.state})))
        self.state |= {name.removesuffix(".next"): x for name, x in outputs.items() if name.endswith(".next")}
        return torch.from_numpy(outputs["loss"])

    def assert_weights_are(self, module):
        weights = {name: torch.from_numpy(self.state[name]) for name in module.state_dict()}
        torch.testing.assert_close(weights, dict(module.state_dict()), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["mlp_b5", "lenet", "lstm_small", "tabular_adam"])
def test_workloads_follow_eager(name, tmp_path):
    workload = WORKLOADS[name]()
    images, target = workload.batch
    before = copy.deepcopy(workload.model.state_dict())
    step = ExportedStep(
        Trainer(workload.model, workload.loss, optimizer=workload.optimizer), tmp_path, images, target
    )
    torch.testing.assert_close(workload.model.state_dict(), before, rtol=0, atol=0)
    for _ in range(5):
        images = torch.randn_like(images)
        workload.optimizer.zero_grad()
        loss = workload.loss(workload.model(images), target)
        loss.backward()
        workload.optimizer.step()
        torch.testing.assert_close(step(images, target), loss.detach(), rtol=1e-4, atol=1e-5)
    step.assert_weights_are(workload.model)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, padding_idx=0)
        self.conv = nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2, bias=False)
        self.norm = nn.BatchNorm1d(6)
        self.gru = nn.GRU(6, 3, bidirectional=True, batch_first=True)

    def forward(self, ids):
        x = F.gelu(self.norm(self.conv(self.embed(ids).mT)))
        x = self.gru(F.max_pool1d(x, 3, 1, 1).mT)[0].unsqueeze(1)
        return F.softplus(F.scaled_dot_product_attention(x, x, x, is_causal=True)).mean((1, 2))


def test_an_export_in_mid_run_carries_on_with_its_state(tmp_path):
    twins = Twins(
        Mixed(),
        F.cross_entropy,
        lambda p: torch.optim.AdamW(p, 0.01, eps=1e-4),
        engine="reference",
        max_grad_norm=0.01,
    )
    batch = torch.randint(9, (5, 8)), torch.randint(6, (5,))
    twins.train(*batch, steps=2)
    step = ExportedStep(twins.trainer, tmp_path, *batch)
    for rate in (0.01, 0.03):
        twins.twin_optimizer.param_groups[0]["lr"] = rate
        step.state["optimizer.param_groups.0.lr"] = torch.tensor(rate, dtype=torch.float64).numpy()
        torch.testing.assert_close(step(*batch), twins.eager_step(*batch).detach())
    step.assert_weights_are(twins.twin)


def test_dropout_draws_anew_each_step(tmp_path):
    model, batch = nn.Sequential(mlp(), nn.Dropout()), labelled(32)
    step = ExportedStep(
        Trainer(model, F.cross_entropy, optimizer=torch.optim.SGD(model.parameters(), 0)), tmp_path, *batch
    )
    assert len({step(*batch).item() for _ in range(4)}) == 4


def test_a_bad_label_is_an_error_that_names_it(tmp_path):
    step = ExportedStep(Trainer(mlp(), F.cross_entropy), tmp_path, *labelled())
    with pytest.raises(Exception, match=r"target|label"):
        step(torch.randn(4, 5), torch.tensor([0, 1, 3, 2]))


def test_ops_that_need_torch_are_listed(tmp_path):
    trainer = Trainer(mlp(), lambda y, _: (y.lgamma() + y.erfinv()).sum())
    with pytest.raises(UnsupportedError, match=r"erfinv.*lgamma"):
        trainer.export(tmp_path / "step.onnx", *labelled())
    assert not list(tmp_path.iterdir())


def test_primitives_that_onnx_spells_differently_keep_their_values():
    values = {
        "x": torch.tensor([-200, -30, -0.999, -1e-9, 0, 1e-9, 0.3, 50, 200, torch.inf, torch.nan]),
        "n": torch.tensor([-7, -1, 0, 1, 2, 3, 7, 11, 99, 2**62 + 1, -5]),
        "key": torch.tensor([-1, 2**31 - 1], dtype=torch.int32),
    }
    inputs = {name: ops.placeholder(name, x.shape, x.dtype) for name, x in values.items()}
    x, n, key = inputs.values()
    roots = [apply(op, x) for op in ("log1p", "expm1", "sigmoid", "round")]
    roots += [apply(op, n, ops.flip(n, 0)) for op in ("div", "rem", "and", "ne")]
    roots += [
        randomness.uniform(key, 3, (65,)),
        ops.take(x, n, 0),
        ops.window(x, 0, 3, 2, 2),
        ops.where(n > 0, x > 0, n < -1),
    ]
    roots += ops.scan(lambda carries, _: [carries[0] + n], [n], [], 3, reverse=True)
    session = session_of(to_onnx(Graph(inputs, {f"y{i}": y for i, y in enumerate(roots)}), {}))
    results = [
        torch.from_numpy(y) for y in session.run(None, {name: x.numpy() for name, x in values.items()})
    ]
    for result, expected in zip(
        results, evaluate(roots, dict(zip(inputs.values(), values.values()))), strict=True
    ):
        tolerance = 1e-6 if expected.is_floating_point() else 0
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 300, 20))])
def test_random_graphs_agree_with_the_interpreter(first):
    graph, tensors = random_graph(range(first, first + 20))
    model = to_onnx(graph, tensors)
    onnx.checker.check_model(model, full_check=True)
    expected = evaluate(graph.roots, {graph.inputs[name]: x for name, x in tensors.items()})
    for result, want in zip(session_of(model).run(None, {}), expected, strict=True):
        torch.testing.assert_close(
            torch.from_numpy(result), want, rtol=1e-4, atol=1e-4 * max(1, want.abs().max())
        )


class Awkward(nn.Module):
    """Tied, channels-last and unused weights, and a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
        self.second, self.unused, self.table = nn.Conv2d(3, 3, 2), nn.Linear(1, 1), torch.randn(3)
        self.second.bias = self.first.bias

    def forward(self, x, labels):
        scores = self.second(self.first(x).tanh()).mean((2, 3)) * self.table
        return scores, F.cross_entropy(scores, labels)


def test_weights_keep_their_state_dict_names_and_layout(tmp_path):
    twins = Twins(Awkward(), optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.9, dampening=0.5))
    batch = torch.randn(2, 3, 4, 4), torch.tensor([0, 2])
    step = ExportedStep(twins.trainer, tmp_path, *batch)
    for _ in range(3):
        torch.testing.assert_close(step(*batch), twins.eager_step(*batch)[1].detach())
    defaults = {x.name: onnx.numpy_helper.to_array(x) for x in step.model.graph.initializer}
    for name, weight in twins.twin.named_parameters():
        torch.testing.assert_close(torch.tensor((defaults | step.state)[name]), weight.detach())


class Switched(nn.Linear):
    def __init__(self, read):
        super().__init__(5, 3)
        self.read, self.calls = read, 0
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("modes", torch.tensor([1, 2]))

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * self.read(self)


def counting_in_python(module):
    module.calls += 1
    return 2 if module.calls > 3 else 1


@pytest.mark.parametrize(
    ("read", "format"),
    [
        (lambda module: 2 if module.steps > 3 else 1, "onnx"),
        (lambda module: 2 if (module.steps > module.modes).all().item() else 1, "onnx"),
        (lambda module: int(module.steps), "onnx"),
        (counting_in_python, "onnx"),
        (lambda module: 1 if module.training or module.steps > 3 else 2, "c"),
        (lambda module: 1 if module.training or module.bias.sum() > 0 else 2, "c"),
    ],
)
def test_a_branch_on_what_the_step_changes_is_refused(read, format, tmp_path):
    with pytest.raises(UnsupportedError, match=r"steps|calls|bias"):
        Trainer(Switched(read), F.cross_entropy).export(tmp_path / "step", *labelled(), format=format)
    assert not list(tmp_path.iterdir())


def test_a_branch_on_a_buffer_that_stays_is_checked(tmp_path):
    twins, batch = Twins(Switched(lambda module: sum(module.modes.tolist())), F.cross_entropy), labelled()
    step = ExportedStep(twins.trainer, tmp_path, *batch)
    torch.testing.assert_close(step(*batch), twins.eager_step(*batch).detach())
    step.state["modes"] = torch.tensor([1, 3]).numpy()
    with pytest.raises(Exception, match="exported for another value of modes"):
        step(*batch)


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)

    def run(self, x):
        return self.net[2](self.net[0](x))


def callables(net, head, gain):
    """Each with the names that its weights should have."""
    own = list(net.state_dict())
    both = [*(f"net.{name}" for name in own), "head.weight", "head.bias"]
    return [
        (lambda x: net(x) * gain, [*own, "gain"]),
        (lambda x: head(net(x)), both),
        (Holder(net=net, unused=head).run, own),
        (functools.partial(nn.Sequential.forward, net), own),
    ]


@pytest.mark.parametrize("case", range(4))
def test_the_weights_of_a_callable_have_their_names(case, tmp_path):
    net, head, gain = mlp(), nn.Linear(3, 3), nn.Parameter(torch.ones(3))
    function, names = callables(net, head, gain)[case]
    optimizer = torch.optim.SGD([*net.parameters(), *head.parameters(), gain], 0.1, momentum=0.9)
    step = ExportedStep(Trainer(function, F.cross_entropy, optimizer=optimizer), tmp_path, *labelled())
    step(*labelled())
    assert {name for name in step.state if not name.startswith("optimizer.")} == set(names)
    assert f"optimizer.state.{names[0]}.momentum_buffer" in step.state
