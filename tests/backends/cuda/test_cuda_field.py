"""The field models and the jobs whose batches differ, on the CUDA back end."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("triton")

from cuda_helpers import CUDA, SHARED_MEMORY, compile_for, cuda_back_end, graph_for_cuda
from helpers import Twins

from benchmarks import field, varying
from nnf_trainer import Trainer
from nnf_trainer.backends.cuda.planning import Plan, lay_out

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def shrunk(model, config, **sizes):
    """A Hugging Face model of the benchmark's, built with other sizes."""
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, config)
    with mock.patch.object(transformers, config, lambda **given: kind(**given | sizes)):
        return model()


def mobilenet():
    blocks = pytest.importorskip("torchvision.models.mobilenetv3")
    settings = [(8, 3, 8, 8, True, "RE", 2, 1, 1.0), (8, 5, 16, 8, True, "HS", 1, 1, 1.0)]
    return blocks.MobileNetV3([blocks.InvertedResidualConfig(*x) for x in settings], 8, 10, dropout=0)


def bottlenecks():
    block = pytest.importorskip("torchvision.models.resnet").Bottleneck
    return nn.Sequential(nn.Conv2d(3, 8, 3), block(8, 2), block(8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def vit():
    model = pytest.importorskip("torchvision.models").VisionTransformer(8, 4, 1, 2, 16, 24, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


def forecaster():
    model = field.Forecaster()
    model.gru, model.head = nn.GRU(8, 6, 2, batch_first=True), nn.Linear(6, 24)
    return model


def images(size, classes=10):
    return lambda: (torch.randn(3, 3, size, size), torch.randint(classes, (3,)))


def normal(*shapes):
    return lambda: tuple(map(torch.randn, shapes))


TINY = {"vocab_size": 1000, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SMALL = {
    "mobilenet_v3": (mobilenet, F.cross_entropy, images(16)),
    "resnet50": (bottlenecks, F.cross_entropy, images(6, 8)),
    "vit_tiny": (vit, F.cross_entropy, images(8)),
    "minilm": (
        lambda: shrunk(
            field.Classifier, "BertConfig", **TINY, num_attention_heads=2, max_position_embeddings=8
        ),
        None,
        lambda: (torch.randint(9, (2, 5)), torch.randint(2, (2,))),
    ),
    "llama_lora": (
        lambda: shrunk(field.Lora, "LlamaConfig", **TINY, num_attention_heads=2, num_key_value_heads=1),
        None,
        lambda: (torch.randint(1000, (2, 5)),),
    ),
    "unet": (
        lambda: field.UNet((4, 8)),
        F.cross_entropy,
        lambda: (torch.randn(2, 3, 4, 4), torch.randint(4, (2, 4, 4))),
    ),
    "recommender": (
        lambda: field.Recommender(20, 10, 4),
        F.binary_cross_entropy_with_logits,
        lambda: (torch.randint(20, (9,)), torch.randint(10, (9,)), torch.rand(9).round()),
    ),
    "graph_attention": (
        field.GraphAttention,
        F.cross_entropy,
        lambda: (torch.randn(7, 256), torch.randint(7, (2, 19)), torch.randint(7, (7,))),
    ),
    "pinn": (field.Burgers, None, normal((5, 2))),
    "neural_ode": (field.NeuralOde, F.l1_loss, normal((2, 4), (2, 40, 4))),
    "selective_scan": (lambda: field.SelectiveScan(4, 2), F.mse_loss, normal((2, 9, 8), (2, 9))),
    "gru_forecast": (forecaster, F.mse_loss, normal((3, 6, 8), (3, 24))),
}
SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def train(model, loss, batches):
    with cuda_back_end() as built, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pair = Twins(model, loss, SGD, device=CUDA, verify=False, rtol=1e-3, atol=1e-4)
        for batch in batches:
            pair.step(*batch)
    return built


@pytest.mark.parametrize("name", field.FIELD)
def test_a_smaller_field_model_matches_eager(name):
    model, loss, draw = SMALL[name]
    assert len(train(model(), loss, [draw(), draw()])) == 1


def sentences(length):
    lengths = torch.tensor([length, 2])
    keep = torch.arange(length) < lengths[:, None]
    return torch.randint(1, 1000, keep.shape) * keep, lengths


def graphs(size):
    nodes = 5 * size  # batch norm over fewer would magnify rounding
    owner = (torch.arange(nodes) >= 9).long()
    return torch.randn(nodes, 9), torch.randint(nodes, (2, 2 * nodes - 1)), owner, torch.randn(2)


def three_experts():
    model = varying.Experts()
    model.gate, model.experts = nn.Linear(64, 3), model.experts[:3]
    return model


def encoder():
    return shrunk(varying.Encoder, "BertConfig", **TINY, max_position_embeddings=8)


SMALL_JOBS = {
    "encoder": (encoder, sentences),
    "tagger": (varying.Tagger, sentences),
    "decoder": (varying.Decoder, lambda length: sentences(5 + length % 2)),
    "molecules": (varying.Molecules, graphs),
    "experts": (three_experts, lambda _: (torch.randn(12, 64),)),
    "chatty": (varying.Chatty, lambda _: (torch.randn(4, 17), torch.randn(4, 6))),
}


@pytest.mark.parametrize("name", varying.JOBS)
def test_a_smaller_job_matches_eager(name, monkeypatch):
    monkeypatch.setattr(varying, "pack_padded_sequence", with_lengths_on_the_host)  # for the eager twin
    model, draw = SMALL_JOBS[name]
    batches = [draw(size) for size in (3, 6, 5, 4)]
    with torch.device(CUDA) if name == "decoder" else contextlib.nullcontext():
        assert len(train(model(), None, batches)) <= 3


def with_lengths_on_the_host(x, lengths, **options):
    return nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), **options)


@functools.cache
def full_size(name):
    if name in field.FIELD:
        workload = field.FIELD[name]()
        trainer = Trainer(
            workload.model, workload.loss, optimizer=workload.optimizer, device=CUDA, strict=True
        )
        return graph_for_cuda(trainer, [workload.batch])
    model, optimizer, draw = varying.JOBS[name]()
    return graph_for_cuda(
        Trainer(model, optimizer=optimizer, device=CUDA, strict=True), [draw() for _ in range(3)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*field.FIELD, *varying.JOBS])
def test_every_full_size_kernel_compiles_and_fits(name):
    layout = lay_out(*full_size(name), Plan())
    for capability in SHARED_MEMORY:
        assert compile_for(layout, capability)
