"""Layers of torch that decide outside the dispatcher: fast paths, lazy modules and `CausalBias`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, sgd
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from nnf_trainer import Trainer, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*enable_nested_tensor")


class Frozen(nn.Module):
    """A trained head on a body that is frozen and in eval mode."""

    def __init__(self, body, call, dropout=0.0):
        super().__init__()
        self.body, self.call = body.requires_grad_(False).eval(), call
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 2))

    def forward(self, *batch):
        features = self.call(self.body, *batch)
        return {"loss": self.head(features.nan_to_num()).square().mean(), "features": features}


def layer(kind=nn.TransformerEncoderLayer, **options):
    return kind(8, 2, 12, batch_first=True, **options)


def padding(*lengths):
    return torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]


def with_padding(body, x, mask):
    return body(x, src_key_padding_mask=mask)


HOLES = torch.tensor([[0, 1, 0, 0, 1], [1, 0, 0, 0, 0]]).bool()


@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(8)}, {"mask_check": False}], ids=str)
def test_a_frozen_encoder_gives_zeros_for_padding(options):
    twins = Twins(Frozen(nn.TransformerEncoder(layer(), 2, **options), with_padding), engine="reference")
    for mask in (padding(5, 5), padding(5, 2), HOLES, padding(0, 5)):
        features = twins.step(torch.randn(2, 5, 8), mask)["features"]
    assert not features[0].any() and compilations(twins.trainer) == 1


def test_a_frozen_encoder_with_changing_lengths():
    twins = Twins(
        Frozen(nn.TransformerEncoder(layer(activation="gelu"), 1), with_padding), engine="reference"
    )
    for length in (5, 7, 10, 9):
        twins.step(torch.randn(2, length, 8), padding(3, length))
    assert compilations(twins.trainer) == 3


def test_verification_takes_the_fast_path_when_the_step_draws():
    model = Frozen(nn.TransformerEncoder(layer(), 1), with_padding, dropout=0.5)
    trainer = Trainer(model, optimizer=sgd(model.head.parameters()), strict=True, engine="reference")
    assert not trainer(torch.randn(2, 5, 8), padding(5, 2))["features"][1, 2:].any()


class OwnFeedForward(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return x * 0


@pytest.mark.parametrize(
    ("body", "call"),
    [
        (layer(norm_first=True), lambda m, x, mask: m(x, x[0, :, :5].triu(1))),  # read as a boolean mask
        (layer(), with_padding),  # a query that sees nothing gives NaN
        (layer(OwnFeedForward), lambda m, x, mask: m(x)),
        (nn.MultiheadAttention(8, 2, batch_first=True), lambda m, x, mask: m(x, x, x, mask, False)[0]),
        (nn.MultiheadAttention(8, 2, batch_first=True), lambda m, x, mask: m(x, x, x, mask)[1] @ x),
    ],
)
def test_the_other_fast_paths(body, call):
    twins = Twins(Frozen(body, call), engine="reference")
    for mask in (padding(5, 3), padding(5, 0)):
        twins.step(torch.randn(2, 5, 8), mask)


def test_the_fast_path_under_autocast():
    twins = Twins(Frozen(layer(), with_padding), engine="reference", rtol=0.05, atol=0.05)
    with torch.autocast("cpu"):
        twins.step(torch.randn(2, 5, 8), padding(5, 3))


def test_the_fast_path_can_be_turned_off():
    twins = Twins(Frozen(nn.TransformerEncoder(layer(), 1), with_padding), engine="reference")
    original = torch.overrides.has_torch_function
    twins.step(torch.randn(2, 5, 8), padding(5, 3))
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert twins.step(torch.randn(2, 5, 8), padding(5, 3))["features"].all()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert torch.overrides.has_torch_function is original


def test_a_hook_that_would_see_a_nested_tensor_is_refused():
    body = nn.TransformerEncoder(layer(), 1)
    body.layers[0].linear1.register_forward_hook(lambda module, args, y: y * 2)
    with pytest.raises(UnsupportedError, match="nested tensor"):
        Twins(Frozen(body, with_padding)).step(torch.randn(2, 5, 8), padding(5, 3))


class LazyCentre(nn.modules.lazy.LazyModuleMixin, nn.Module):
    """Its first value comes from the data."""

    def __init__(self):
        super().__init__()
        self.centre = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        if self.has_uninitialized_params():
            self.centre.materialize(x.shape[1:])
            self.centre.data.copy_(x.detach().mean(0))

    def forward(self, x):
        return x - self.centre


def lazy_network():
    return nn.Sequential(
        *(nn.LazyConv2d(3, 3, bias=False), nn.LazyBatchNorm2d(), nn.Flatten(), LazyCentre(), nn.LazyLinear(2))
    )


@pytest.mark.parametrize("is_loaded", [False, True])
def test_lazy_modules_compile_at_their_first_call(is_loaded):
    model, twin, x, y = lazy_network(), lazy_network(), torch.randn(4, 2, 5, 5), torch.randn(4, 2)
    if is_loaded:
        twin(x)
        model.load_state_dict(copy.deepcopy(twin.state_dict()))
    trainer = Trainer(model, F.mse_loss, optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9), strict=True)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    for seed in range(2):
        torch.manual_seed(seed)
        loss = trainer(x, y)
        torch.manual_seed(seed)
        optimizer.zero_grad()
        (expected := F.mse_loss(twin(x), y)).backward()
        optimizer.step()
        torch.testing.assert_close((loss, model.state_dict()), (expected, twin.state_dict()))
    assert type(model[0]) is nn.Conv2d and compilations(trainer) == 1


def test_a_lazy_module_that_is_never_called_stays_lazy():
    model = nn.LazyLinear(2)
    model.spare = nn.LazyLinear(3)
    trainer = Trainer(model, F.mse_loss, strict=True, engine="reference")
    trainer(torch.randn(4, 3), torch.randn(4, 2))
    assert model.spare.has_uninitialized_params() and model.weight.shape == (2, 3)


class Attention(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.bias, self.into = bias, nn.Linear(4, 4)

    def forward(self, x, bias=None):
        bias = self.bias(x.shape[2] - 2, x.shape[2]) if bias is None else bias
        return F.scaled_dot_product_attention(self.into(x)[:, :, 2:], x, x, attn_mask=bias).sin().mean()


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_bias(bias, is_argument):
    twins = Twins(Attention(bias), engine="reference")
    for length in (5, 7, 10, 9):
        twins.step(torch.randn(2, 1, length, 4), *[bias(length - 2, length)] * is_argument)
    assert compilations(twins.trainer) == 3
    assert bias(2, 3).shape[1:] == (2, 3)
