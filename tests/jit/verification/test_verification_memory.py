"""Verification keeps sketches and borrows large tensors, so that it fits where eager training fits."""

import copy
import subprocess
import sys
import tempfile

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp, training_state
from torch import nn

from nnf_trainer import FallbackWarning, Trainer
from nnf_trainer.graph import autodiff, ops
from nnf_trainer.jit.verification import comparison, dry_runs, sketches
from nnf_trainer.support import memory


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(700, 901),
        lambda: torch.ones(3 * 64 * sketches.WIDTH),
        lambda: torch.randn(sketches.WIDTH).repeat(200),
        lambda: torch.randn(20_001).half(),
    ],
    ids=["random", "constant", "periodic", "half"],
)
def test_a_sketch_keeps_norms_and_the_error_of_one_element(make):
    tensor = make()
    assert sketches.sketch(tensor).norm().item() == pytest.approx(tensor.double().norm().item(), rel=0.06)
    changed = tensor.clone()
    changed.view(-1)[-1] += 8
    assert (sketches.sketch(changed) - sketches.sketch(tensor)).norm().item() == pytest.approx(8, rel=1e-3)


@pytest.mark.parametrize("sparse_axes", [1, 2])
def test_a_sparse_tensor_has_the_sketch_of_its_dense_form(sparse_axes):
    indices = torch.stack([torch.randint(9000, (300,)), torch.randint(70, (300,))])[:sparse_axes]
    values = torch.randn(600, 70) if sparse_axes == 1 else torch.randn(600)
    tensor = torch.sparse_coo_tensor(indices.repeat(1, 2), values, (9000, 70), check_invariants=True)
    torch.testing.assert_close(sketches.sketch(tensor), sketches.sketch(tensor.to_dense()))


@pytest.fixture
def files(monkeypatch):
    """The temporary files that are opened, even for little."""
    opened, real = [], tempfile.TemporaryFile
    monkeypatch.setattr(memory, "_WORTH_A_FILE", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(real()) or opened[-1])
    return opened


@pytest.mark.parametrize("has_room", [True, False])
def test_what_is_set_aside_comes_back_after_an_error(files, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    tensors = [
        torch.randn(400, 400).t(),
        torch.randn(400, 800)[:, ::2],
        torch.randn(3),
        torch.ones(2**18).bfloat16(),
    ]
    before = copy.deepcopy(tensors)
    with pytest.raises(KeyboardInterrupt), memory.set_aside(tensors):
        for tensor in tensors:
            tensor.zero_()
        raise KeyboardInterrupt
    assert all(map(torch.equal, tensors, before))
    assert [file.closed for file in files] == [True] * has_room


@pytest.mark.parametrize("last", [0.0, -0.0, 1e-45])
def test_only_zeros_need_no_file(files, last):
    tensor = torch.zeros(2**20)
    tensor[-1] = last
    before = tensor.view(torch.int32).clone()
    with memory.set_aside([tensor]):
        tensor.fill_(1)
    assert torch.equal(tensor.view(torch.int32), before)
    assert len(files) == int(before.any())


def test_memory_that_is_not_the_processs_own_is_not_borrowed():
    tensor = torch.zeros(2**17)
    assert memory.can_be_borrowed(tensor)
    assert not memory.can_be_borrowed(tensor.clone().share_memory_())
    assert not memory.can_be_borrowed(torch.from_numpy(tensor.clone().numpy()))


def wide():
    return nn.Sequential(nn.Embedding(3000, 32), nn.Linear(32, 3000))


def tokens():
    return torch.randint(3000, (2, 16)).unbind()


def test_a_check_with_borrowed_state_changes_nothing(files, monkeypatch):
    pair, batch = Twins(wide(), F.cross_entropy, torch.optim.AdamW, atol=1e-4, engine="reference"), tokens()
    pair.train(*batch, steps=2)
    exact = comparison.Bound(0.0, 0.0, 0.0)  # so that weights are nudged too
    precision = comparison.Precision(exact, comparison.FULL_PRECISION.wide, 2.0**-19)
    monkeypatch.setattr(comparison, "FULL_PRECISION", precision)
    before, count = training_state(pair.model, pair.optimizer), len(files)
    assert pair.trainer.check(*batch).ok
    assert len(files) >= count + 2
    pair.trainer.explain(*batch)
    torch.testing.assert_close(training_state(pair.model, pair.optimizer), before, rtol=0, atol=0)


def test_one_wrong_element_of_a_large_gradient_is_caught(monkeypatch):
    def wrong(*arguments, correct=autodiff.gradients):
        error = torch.zeros(3000, 32)
        error[2999, 5] = 0.01
        return [x + ops.constant(error) if x.shape == error.shape else x for x in correct(*arguments)]

    monkeypatch.setattr(autodiff, "gradients", wrong)
    parity = Trainer(wide(), F.cross_entropy, engine="reference").check(*tokens())
    assert {row.name for row in parity.rows if not row.ok} == {"0.weight.grad", "1.weight.grad"}


def exhaust(*arguments):
    torch.empty(2**60, dtype=torch.uint8)


def test_with_no_memory_to_verify_it_a_step_runs_eagerly(monkeypatch):
    monkeypatch.setattr(dry_runs, "in_eager", exhaust)
    with pytest.warns(FallbackWarning, match="not enough memory"):
        Twins(mlp(), F.cross_entropy, engine="reference", strict=False).train(*labelled())


def test_with_no_memory_for_a_spot_check_the_job_goes_on(monkeypatch):
    pair = Twins(mlp(), F.cross_entropy, engine="reference").train(*labelled())
    monkeypatch.setattr(dry_runs, "in_eager", exhaust)
    step = pair.trainer._main.specializer.latest
    step.next_check = 0
    pair.train(*labelled())
    assert step.next_check > step.runs == 6


JOB = """
import resource, sys, torch, torch.nn.functional as F
from torch import nn
from nnf_trainer import Trainer

if sys.argv[1] == "table":
    model, x = nn.Embedding(1_000_000, 64, sparse=True), torch.randint(1_000_000, (256,))
    y, optimizer = torch.randn(256, 64), torch.optim.SGD(model.parameters())
else:
    model = nn.Sequential(*(x for _ in range(12) for x in (nn.Linear(2048, 2048), nn.LayerNorm(2048))))
    x = y = torch.randn(16, 2048)
    optimizer = torch.optim.AdamW(model.parameters())
F.mse_loss(model(x), y).backward(), optimizer.step(), optimizer.zero_grad()
peak = lambda: int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1000
eager = peak()
Trainer(model, F.mse_loss, optimizer=optimizer, strict=True)(x, y)
print(peak() - eager)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["table", "layers"])
def test_verifying_adds_much_less_than_the_weights_to_eagers_peak(kind):
    megabytes = float(subprocess.check_output([sys.executable, "-c", JOB, kind]))
    assert megabytes < 100  # the weights have 200 or more
