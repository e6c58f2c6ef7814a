"""The fused attention kernel against eager PyTorch, with memory that shows any read before a write."""

import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from poisoning import harsh  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu import attention, compiler
from nnf_trainer.frontend.eager_draws import same_draws
from nnf_trainer.graph import ops, randomness
from nnf_trainer.graph.attention import Attention
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.ir import Graph

SEED = torch.tensor([11, -5], dtype=torch.int32)
MASKS = ("none", "padding", "holes", "window", "-inf", "finfo.min", "trained")


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    """The kernel takes all attention, and in stripes."""
    monkeypatch.setattr(attention, "_pays", lambda a: True)
    monkeypatch.setattr(attention, "_SHORTEST_STRIPE", 32)


@dataclass(frozen=True)
class Case:
    """`tensors` has q, k, v and the cotangent g, and perhaps a mask and the queries that are live."""

    tensors: dict
    causal: bool = False
    dropout: float = 0.0
    trains_mask: bool = False
    transposed: bool = False  # whether the operands lie in memory with their last two axes swapped

    @property
    def trained(self):
        return ["q", "k", "v", *["mask"] * self.trains_mask]

    def expected(self):
        """In float64, by torch's plain route."""
        x = {name: t.double() if t.is_floating_point() else t for name, t in self.tensors.items()}
        leaves = [x[name].requires_grad_() for name in self.trained]
        mask = x.get("mask", torch.zeros((), dtype=torch.float64))
        mask = torch.where(mask, 0.0, -math.inf).double() if mask.dtype == torch.bool else mask
        square = torch.ones(x["q"].shape[-2], x["k"].shape[-2], dtype=torch.bool)
        mask = mask.where((square.tril() if self.causal else square) & x.get("live", True), -math.inf)
        with sdpa_kernel(SDPBackend.MATH), same_draws(SEED):
            y = F.scaled_dot_product_attention(*leaves[:3], mask, self.dropout, scale=0.3)
        return [y.detach(), *torch.autograd.grad(y, leaves, x["g"])]

    def nodes(self, prefix, inputs):
        """Its results. What they are computed from goes into `inputs`."""
        x = {}
        for name, tensor in {**self.tensors, "seed": SEED}.items():
            swaps = self.transposed and tensor.dim() > 1
            stored = (tensor.mT if swaps else tensor).contiguous()
            node = ops.placeholder(prefix + name, stored.shape, stored.dtype)
            inputs[node] = stored
            x[name] = ops.transpose(node) if swaps else node
        bias = x.get("mask")
        if bias and bias.dtype == torch.bool:
            bias = ops.where(bias, ops.full((), 0, x["q"].dtype), -math.inf)
        a = Attention(x["q"], x["k"], x["v"], 0.3, self.causal, bias, live=x.get("live"))
        if self.dropout:
            kept = randomness.uniform(x["seed"], 0, a.scores_shape) < 1 - self.dropout
            a = replace(a, kept=kept, gain=1 / (1 - self.dropout))
        return [a.node(), *gradients([a.node()], [x["g"]], [x[name] for name in self.trained])]


def computed(cases):
    """The results of each, from one program."""
    inputs = {}
    nodes = [case.nodes(f"{i}.", inputs) for i, case in enumerate(cases)]
    outputs = {str(i): x for i, x in enumerate(x for own in nodes for x in own)}
    program = cpu.build(Graph({x.attrs["name"]: x for x in inputs}, outputs), Options(torch.device("cpu")))
    kinds = [step.kind for step in program.program.steps]
    assert (kinds.count("attention"), kinds.count("matmul")) == (2 * len(cases), 0)
    program.bind({x.attrs["name"]: tensor for x, tensor in inputs.items()})
    results = iter(program(()))
    return [[next(results) for _ in own] for own in nodes]


def random_mask(kind, choose, batch, queries, keys, dtype):
    shape = [choose([1, size]) for size in batch]
    columns, rows = torch.arange(keys), torch.arange(queries)[:, None]
    start, stop = torch.randint(keys + 1, (2, *shape, 1, 1)).sort(0).values
    real = (columns >= start) & (columns < stop)  # which may be none
    if kind == "padding":
        return real
    if kind == "holes":
        return (torch.rand(*shape, queries, keys) < choose([0.02, 0.7])) & (rows % 5 > 0)
    if kind == "window":
        return ((rows - columns).abs() < 9) | (columns == keys - 1)
    bias = torch.randn(*shape, choose([1, queries]), keys, dtype=dtype)
    return bias.masked_fill(~real, torch.finfo(dtype).min if kind == "finfo.min" else -math.inf)


def random_case(seed, dtype):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    batch = choose([(), (3,), (2, 3), (17, 2), (2, 1, 2)])
    queries, keys = choose([1, 7, 17, 32, 65, 100]), choose([1, 7, 17, 32, 65, 150])
    depth, width = choose([1, 7, 16, 40]), choose([3, 16, 33])
    sides = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width), "g": (queries, width)}
    tensors = {name: torch.randn(*batch, *shape).to(dtype) for name, shape in sides.items()}
    if (kind := MASKS[seed % len(MASKS)]) != "none":
        tensors["mask"] = random_mask(kind, choose, batch, queries, keys, dtype)
    if choose([False, False, True]):
        tensors["live"] = torch.rand(*batch, queries, 1) < choose([0.05, 0.6])
    flags = [choose([False, True]) for _ in range(2)]
    return Case(tensors, flags[0], choose([0.0, 0.3]), kind == "trained", flags[1])


def assert_follow_eager(cases, tolerance):
    for number, (case, results) in enumerate(zip(cases, computed(cases))):
        for name, result, expected in zip(["y", *case.trained], results, case.expected()):
            scale = max(1.0, expected.abs().max().item())
            error = (result.double() - expected).abs().max().item()
            assert error <= tolerance * scale, f"{name} of case {number}"


@pytest.mark.parametrize(
    ("dtype", "tolerance", "seeds"),
    [
        (torch.float32, 5e-6, range(28)),
        (torch.float64, 1e-13, range(28, 35)),
        (torch.bfloat16, 2**-8, range(35, 42)),
        *(
            pytest.param(torch.float32, 5e-6, range(i, i + 50), marks=pytest.mark.slow)
            for i in (100, 150, 200)
        ),
    ],
)
def test_random_attention_follows_eager(dtype, tolerance, seeds):
    assert_follow_eager([random_case(seed, dtype) for seed in seeds], tolerance)


@pytest.mark.parametrize("target", ["haswell", "nehalem"])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_narrower_vectors(monkeypatch, target, dtype):
    if "__AVX2__" not in compiler.find_compiler().macros:
        pytest.skip("needs AVX2")
    monkeypatch.setenv("CXX", f"c++ -march={target}")
    assert_follow_eager([random_case(seed, dtype) for seed in range(7)], 5e-6)


def test_results_do_not_depend_on_the_threads(monkeypatch):
    cases = [random_case(seed, torch.float32) for seed in range(7)]
    on_three = computed(cases)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.testing.assert_close(computed(cases), on_three, rtol=0, atol=0)


def test_dead_queries_and_unseen_keys_may_hold_anything():
    tensors = {name: torch.randn(3, 70, 8) for name in "qkvg"}
    live, mask = torch.rand(3, 70, 1) < 0.5, torch.rand(3, 1, 70) < 0.5
    clean = Case(tensors | {"live": live, "mask": mask}, causal=True, dropout=0.2)
    garbage = {name: tensors[name].where(live if name in "qg" else mask.mT, math.nan) for name in "qkvg"}
    expected, found = computed([clean, replace(clean, tensors=clean.tensors | garbage)])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_query_that_sees_one_key_has_a_gradient_of_exactly_zero():
    tensors = {name: torch.randn(2, 40, 24) for name in "qkvg"}
    ((_, of_q, of_k, _),) = computed([Case(tensors | {"mask": torch.eye(40).bool()}, dropout=0.1)])
    assert not of_q.any()
    assert not of_k.any()


def test_a_row_of_the_least_number_attends_to_all_keys_at_any_length():
    zeros, ones = torch.zeros(1, 1, 256, 8), torch.ones(1, 1, 256, 8)
    mask = torch.full((256, 256), torch.finfo(torch.float32).min)
    ((y, _, _, of_v),) = computed([Case({"q": zeros, "k": zeros, "v": ones, "g": ones, "mask": mask})])
    torch.testing.assert_close([y, of_v], [ones, ones])
