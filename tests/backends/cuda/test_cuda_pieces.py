"""The torch.compile back end on a GPU: its memory, its draws, and the user's own CUDA graphs."""

import copy

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from cuda_helpers import CUDA, counts_calls, to_cuda
from helpers import labelled, mlp
from torch import nn

from nnf_trainer import FallbackWarning
from nnf_trainer.backends.cuda import attention, executable
from nnf_trainer.dynamo import backend

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def empty_dynamo():
    torch.compiler.reset()


def compiled(function, strict=True):
    return torch.compile(function, backend=backend, options={"strict": strict})


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@counts_calls
@pytest.mark.parametrize("is_large", [False, True])
def test_a_small_piece_replays_graphs_and_a_large_one_copies_nothing(monkeypatch, is_large):
    monkeypatch.setattr(executable, "_MOST_HELD", 0 if is_large else executable._MOST_HELD)
    monkeypatch.setattr(executable, "_FEWEST_LAUNCHES", 0)
    model, (x, y) = mlp(5, 7, 7, 7, 3).to(CUDA), to_cuda(labelled())
    twin, loss = copy.deepcopy(model), compiled(lambda x, y: F.cross_entropy(model(x), y))
    for _ in range(4):
        with pretend_gpu.counting() as counts:
            loss(x, y).backward()
        F.cross_entropy(twin(x), y).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    assert (counts["waits"], counts["replays"]) == (0, 0 if is_large else 2)
    assert counts["copies"] <= 12
    assert (counts["copied bytes"] < model[0].weight.nbytes) == is_large


@counts_calls
def test_a_piece_goes_into_the_users_graph_and_draws_anew_at_each_replay():
    model, (x, y) = mlp().to(CUDA), to_cuda(labelled())
    twin, graph, side = copy.deepcopy(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    function = compiled(lambda x, y: (F.cross_entropy(model(x), y), F.dropout(x.repeat(8, 1))))
    with torch.cuda.stream(side):
        for _ in range(3):
            function(x, y)[0].backward()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        loss, dropped = function(x, y)
        loss.backward()
    masks = []
    for _ in range(2):
        x.normal_()
        with pretend_gpu.counting() as counts:
            graph.replay()
        twin.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        torch.testing.assert_close(gradients(model), gradients(twin))
        masks.append(dropped == 0)
    assert counts["Triton kernels"] and not masks[0].equal(masks[1])


def test_a_piece_with_no_program_yet_runs_in_eager_pytorch_during_a_capture():
    x, graph = torch.ones(4, device=CUDA), torch.cuda.CUDAGraph()
    traced = torch.fx.symbolic_trace(lambda x: (x.sin().cos() * 2,))
    piece = backend(traced, [x], options={"strict": True})
    with torch.cuda.graph(graph):
        (y,) = piece(x)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(y, x.sin().cos() * 2)


@counts_calls
def test_a_bad_label_in_a_first_call_never_reaches_eager_pytorch():
    model, (x, y) = mlp().to(CUDA), to_cuda(labelled())
    loss = compiled(lambda x, y: F.cross_entropy(model(x), y))
    with pretend_gpu.counting() as counts, pytest.raises(IndexError):
        loss(x, y + 3)
    assert not counts["assertions"]


@pytest.mark.parametrize(("first_write", "complaint"), [(0, "backward pass"), (3, "from the old values")])
def test_labels_that_are_overwritten_before_the_backward_pass_are_noticed(first_write, complaint):
    model, (x, y) = mlp().to(CUDA), to_cuda(labelled())
    loss = compiled(lambda x, y: F.cross_entropy(model(x), y), strict=False)
    with pytest.warns(FallbackWarning, match=complaint):
        for step in range(6):
            value = loss(x, y)
            if step >= first_write:
                y.data.copy_((y + 1) % 3)
            value.backward()
            torch.cuda.synchronize()


def test_both_passes_give_torchs_attention_the_same_generator(monkeypatch):
    states = []

    class Functional:
        @staticmethod
        def scaled_dot_product_attention(q, k, v, bias, dropout, *rest, **options):
            states.extend([torch.cuda.initial_seed()] if dropout else [])
            return F.scaled_dot_product_attention(q, k, v, bias, dropout, *rest, **options)

    def attend(x):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x * weight, x, x, dropout_p=0.25)
        return x.square().mean()

    monkeypatch.setattr(attention, "F", Functional)
    monkeypatch.setattr(attention, "FEWEST_DRAWN_BY_LIBRARY", 50)
    weight, x = nn.Parameter(torch.randn(8, device=CUDA)), torch.randn(1, 2, 7, 8, device=CUDA)
    function, before = compiled(attend), torch.cuda.get_rng_state()
    for _ in range(2):
        function(x).backward()
    first, second = states[:4], states[4:]
    assert sorted(first[:2]) == sorted(first[2:]) and sorted(second[:2]) == sorted(second[2:])
    assert len(set(states)) == 4 and torch.cuda.get_rng_state().equal(before)


@pytest.mark.slow
def test_one_piece_serves_a_range_of_lengths(caplog):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True).to(CUDA)
    twin, piece = copy.deepcopy(layer), compiled(layer)
    with caplog.at_level("INFO", "nnf_trainer"):
        for length in (3, 7, 5, 4, 6, 5, 7, 4):
            x = torch.randn(2, length, 16, device=CUDA)
            results = [model(x) for model in (piece, twin)]
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
            sum(y.sin().sum() for y in results).backward()
    torch.testing.assert_close(gradients(layer), gradients(twin), rtol=1e-3, atol=1e-3)
    assert 1 <= caplog.text.count("compiled the piece") <= 3
