"""The benchmark's models on the CUDA back end: small ones run, full-size ones are counted and compiled."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("triton")

from cuda_helpers import CUDA, SHARED_MEMORY, compile_for, cuda_back_end, graph_for_cuda
from helpers import Twins

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS
from nnf_trainer import Trainer
from nnf_trainer.backends import cuda_costs
from nnf_trainer.backends.cuda.planning import PLAIN, Plan, lay_out
from nnf_trainer.backends.cuda.render import module_text
from nnf_trainer.graph.outline import Census
from nnf_trainer.jit.costs import Costs

pytestmark = pytest.mark.cuda


def small_mlp():
    layers = [nn.Linear(36, 40), nn.ReLU(), nn.Linear(40, 17), nn.ReLU(), nn.Linear(17, 10)]
    return nn.Sequential(nn.Flatten(), *layers, nn.LogSoftmax(dim=1))


def small_lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 3, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 4, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 10)),
    )


def small_resnet():
    block = pytest.importorskip("torchvision.models.resnet").BasicBlock
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(block(4, 4), block(4, 8, 2, shortcut), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
    )


def images(*shape):
    return lambda: (torch.randn(shape), torch.randint(10, shape[:1]))


SGD = functools.partial(torch.optim.SGD, lr=0.05)
MOMENTUM = functools.partial(SGD, momentum=0.9, weight_decay=5e-4)
# With the default eps, Adam turns the rounding noise in a gradient that should be zero into a whole step.
ADAM = functools.partial(torch.optim.Adam, eps=1e-4)
ADAMW = functools.partial(torch.optim.AdamW, eps=1e-4)
SMALL = {
    "mlp_b5": (small_mlp, F.nll_loss, SGD, images(5, 1, 6, 6)),
    "mlp_b256": (small_mlp, F.nll_loss, SGD, images(33, 1, 6, 6)),
    "rnn": (lambda: workloads.RowReader(workloads.TanhCell, 4, 17), F.nll_loss, SGD, images(9, 1, 6, 28)),
    "lstm_small": (
        lambda: workloads.RowReader(workloads.GatedCell, 2, 6),
        F.nll_loss,
        SGD,
        images(3, 1, 6, 28),
    ),
    "tabular_adam": (workloads.tabular, F.mse_loss, ADAM, lambda: (torch.randn(17, 17), torch.randn(17, 6))),
    "lenet": (small_lenet, F.cross_entropy, MOMENTUM, images(3, 1, 12, 12)),
    "char_gpt": (
        lambda: workloads.CharModel(11, 6, 16, 2, 1),
        workloads.next_token_loss,
        ADAMW,
        lambda: (torch.randint(11, (2, 6)), torch.randint(11, (2, 6))),
    ),
    "resnet18": (small_resnet, F.cross_entropy, MOMENTUM, images(3, 3, 16, 16)),
}
MOST_LAUNCHES = {"mlp_b5": 12, "tabular_adam": 12, "lstm_small": 30, "rnn": 100}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_smaller_version_matches_eager(name):
    model, loss, optimizer, batch = SMALL[name]
    plan = Plan(persistent=name != "rnn")  # at full size its cells are too wide for that
    with cuda_back_end(plan) as built, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        twins = Twins(model(), loss, optimizer, device=CUDA, verify=False)
        for _ in range(3):
            twins.step(*batch())
    assert len(built) == 1


@functools.cache
def full_size(name, autocast=False):
    workload = WORKLOADS[name]()
    trainer = Trainer(workload.model, workload.loss, optimizer=workload.optimizer, device=CUDA, strict=True)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        return graph_for_cuda(trainer, [workload.batch])


@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_launches_per_step(name):
    assert lay_out(*full_size(name), Plan()).launch_count <= MOST_LAUNCHES[name]


@pytest.mark.parametrize("name", ["mlp_b5", "char_gpt"])
def test_the_budget_knows_how_many_kernels_triton_will_compile(name):
    graph, options = full_size(name)
    kernels = len(set(lay_out(graph, options, PLAIN).kernels.values()))
    estimate = Costs.of_step(0, Census.of(graph), CUDA).compiling
    assert 0.5 < estimate / (kernels * cuda_costs.COMPILING_A_KERNEL) < 2


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_full_size_kernel_compiles_and_fits(name, capability):
    assert compile_for(lay_out(*full_size(name), Plan()), capability)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp_b256", "lstm_small", "char_gpt"])
def test_full_size_kernels_compile_under_autocast_with_the_largest_tiles(name):
    plan = Plan(largest_matmul=2**30, matmul_programs=24, fused_attention=False)
    assert compile_for(lay_out(*full_size(name, autocast=True), plan), 80)


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.slow)])
def test_an_adam_epilogue_on_a_wide_layer_stays_in_registers(capability):
    model = nn.Linear(1024, 1024)
    trainer = Trainer(
        model, F.mse_loss, optimizer=torch.optim.Adam(model.parameters()), device=CUDA, strict=True
    )
    graph = graph_for_cuda(trainer, [(torch.randn(64, 1024), torch.randn(64, 1024))])
    assert compile_for(lay_out(*graph, Plan()), capability)


class WideLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(512, 1024), nn.Linear(1024, 16)

    def forward(self, x):
        return self.head(self.lstm(x)[0]).square().mean()


@pytest.mark.parametrize("allowed", [True, False])
def test_a_recurrent_layer_uses_tf32_where_cudnn_would_and_its_neighbours_do_not(allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32" if allowed else "ieee")
    monkeypatch.setattr(type(torch.backends.cudnn), "enabled", True)
    trainer = Trainer(WideLstm(), device=CUDA, strict=True)
    layout = lay_out(*graph_for_cuda(trainer, [(torch.randn(20, 32, 512),)]), PLAIN)
    text = module_text(layout.kernels.values())
    assert text.count('input_precision="tf32"') == (5 if allowed else 0)
    assert text.count('input_precision="ieee"') == (3 if allowed else 5)
