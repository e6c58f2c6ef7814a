"""An operator gets the strides and the dtypes that it has in eager PyTorch, with or without ranges."""

import pytest
import torch
import torch.nn.functional as F
from exporting import Probe, assert_exports_faithfully, batch, cases, operators_in
from helpers import Twins, compilations
from poisoning import poison  # noqa: F401
from torch import nn

from nnf_trainer.frontend import aten_rules


@torch.library.custom_op("test_operands::by_strides", mutates_args=())
def by_strides(x: torch.Tensor) -> torch.Tensor:
    return (x * (1 + x.stride(0) + x.stride(1) / 8)).contiguous()


by_strides.register_fake(lambda x: x.new_empty(x.shape))
by_strides.register_autograd(
    lambda ctx, g: g * by_strides(ctx.saved_tensors[0]) / ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@cases(
    {
        "transposed": lambda m, x: by_strides(m.a(x).T),
        "with gaps": lambda m, x: by_strides(m.a(x)[:, ::2]),
        "expanded": lambda m, x: by_strides(m.a.bias.expand(3, 4)),
        "overlapping": lambda m, x: by_strides(m.a.bias.unfold(0, 2, 1)),
        "padded rows": lambda m, x: F.grouped_mm(
            m.a(x)[:, :3], m.b.weight.view(1, 4, 4)[:, :3], offs=torch.tensor([3]).int()
        ),
    }
)
def test_strides(function):
    assert_exports_faithfully(Probe(function), batch())


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(("size", "scale"), [(5, 2.1), (7, 1.1), (11, 3.7), (10, 0.35)])
def test_channels_last_upsampling_picks_eagers_pixels(mode, size, scale):
    def function(m, x):
        image = m.a(torch.arange(size * size * 4.0).sin().view(1, size, size, 4)).permute(0, 3, 1, 2)
        return F.interpolate(image, scale_factor=scale, mode=mode).permute(0, 2, 3, 1)

    assert_exports_faithfully(Probe(function), batch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int8])
def test_a_large_identity(dtype):
    exported = assert_exports_faithfully(
        Probe(lambda m, x: torch.eye(300, 4, dtype=dtype) * m.a.bias), batch()
    )
    assert "Call" not in operators_in(exported)


def test_a_decomposition_in_a_dtype_that_we_lack_gives_way_to_a_call(monkeypatch):
    find = aten_rules.find
    monkeypatch.setattr(aten_rules, "find", lambda op: None if "eye" in str(op) else find(op))
    assert_exports_faithfully(Probe(lambda m, x: torch.eye(300, 4) * m.a.bias), batch())


def test_a_number_that_torch_has_wrapped():
    slopes = torch.func.vmap(torch.func.grad(lambda v: v * v * 2.0))
    assert_exports_faithfully(Probe(lambda m, x: slopes(m.a(x).flatten())), batch())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_round_trip_through_float8(dtype):
    class Quantizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(50))

        def forward(self, x):
            loss = (self.weight.to(dtype).float() * torch.linspace(-3, 3, 50)).sum()
            return {
                "loss": loss,
                "rounded": x.to(dtype).float(),
                "fixed": self.weight.to(dtype).detach().double(),
            }

    every_bfloat16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()  # with all the ties
    twins = Twins(Quantizer(), verify=False)
    assert torch.equal(
        *(x.nan_to_num(7) for x in (twins.step(every_bfloat16)["rounded"], every_bfloat16.to(dtype).float()))
    )


class Scalar(nn.Module):
    """Functions of a tensor whose length changes, and of a trained scalar."""

    def __init__(self, functions, value, dtype=torch.float32):
        super().__init__()
        self.functions, self.scalar = functions, nn.Parameter(torch.tensor(value, dtype=dtype))

    def forward(self, x):
        results = [function(x, self.scalar) for function in self.functions]
        return {"loss": sum(y.float().mean() for y in results) + self.scalar.float(), "results": results}


def assert_ranges_agree(model, make, lengths=(5, 7, 10, 9), **tolerance):
    twins = Twins(model, optimizer=lambda x: torch.optim.SGD(x, 0.0), engine="reference", **tolerance)
    for length in lengths:
        twins.step(make(length))
    assert compilations(twins.trainer) == 3


PROMOTING = [
    *(torch.gt, torch.le, torch.eq, torch.maximum, torch.mul, torch.div),
    lambda x, s: s < x,
    lambda x, s: torch.where(x > 0.1, x, s),
    lambda x, s: torch.where(x > 0.1, s, s.detach().double()),
    lambda x, s: x.clamp(min=s),
    lambda x, s: x.clone().ge_(s),
    lambda x, s: torch.cat([s.new_empty(0), x[None, None]], -2),
]


@pytest.mark.parametrize(
    ("dtype", "scalars_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float32), (torch.float32, torch.float64)],
)
def test_a_trained_scalar_does_not_widen_a_tensor(dtype, scalars_dtype):
    assert_ranges_agree(Scalar(PROMOTING, 0.2, scalars_dtype), lambda n: torch.full((n,), 0.2, dtype=dtype))


def test_a_size_is_a_python_number():
    functions = [
        lambda x, s: x.sum() / x.numel(),
        lambda x, s: x.sum().div_(x.numel()),
        lambda x, s: x.sum() * (1 / x.numel()),
        lambda x, s: x / x.numel(),
        lambda x, s: x.mean(),
        lambda x, s: F.adaptive_avg_pool1d(x.view(1, -1) * 8, 1),
        lambda x, s: x[0].int() + len(x),
        lambda x, s: x[:3].to(torch.int32) * len(x),
    ]
    lengths = (66_000, 70_000, 80_000, 75_000)
    assert_ranges_agree(
        Scalar(functions, 0.2), lambda n: torch.full((n,), 0.5).half(), lengths, rtol=2e-3, atol=1e-7
    )


def test_equal_rows_have_no_spread_under_ranges():
    functions = [
        lambda x, s: (x * s).std(0),
        lambda x, s: (x * s).var(0),
        lambda x, s: F.batch_norm(x, None, None, training=True),
    ]
    twins = Twins(
        Scalar(functions, 0.3), optimizer=lambda x: torch.optim.SGD(x, 1.0), engine="reference", atol=1e-3
    )
    for length in (5, 7, 10):
        twins.step(torch.randn(length, 50))
    before = twins.model.scalar.item()
    results = twins.trainer(torch.randn(50).expand(9, 50).contiguous())["results"]
    assert not any(y.any() for y in results) and twins.model.scalar == torch.tensor(before) - 1
    assert compilations(twins.trainer) == 3


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.into = nn.Linear(4, 4)

    def forward(self, x, mask):
        h = self.into(x)
        rows = h[mask]
        results = [
            *(rows.amax(-1), rows.amin(1, keepdim=True), rows.max(1).values, *rows.detach().aminmax(dim=1)),
            *(rows.argmax(1), rows.logsumexp(1), rows.softmax(1), rows.view(-1, 2, 2).amax((1, 2))),
            *(rows.norm(dim=1), rows.norm(torch.inf, 1), rows.sum(0), rows.prod(1), rows.cumsum(0)),
            F.cross_entropy(rows, mask[mask].long(), reduction="sum"),
        ]
        return {"loss": sum(y.sum() for y in results) / 100 + h.mean(), "results": results}


@pytest.mark.parametrize("counts", [(0, 3), (3, 0, 1)])
def test_a_selection_of_no_rows(counts):
    twins = Twins(Selecting())
    for count in counts:
        twins.step(torch.randn(6, 4), torch.arange(6) < count)
