"""Real models train through a strict Trainer as they do in eager PyTorch, over several steps."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from helpers import SeededTwins, Twins
from torch import distributions, nn
from torch.ao import quantization

from benchmarks.workloads import WORKLOADS

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")


def gentle(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def adam(parameters):
    # A gradient that is only rounding noise would move its weight by a full step under the default eps.
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-4)


# Triton's interpreter would take hours over a full-sized model. test_cuda_workloads.py has smaller ones.
on_real_devices = pytest.mark.parametrize(
    "device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()], indirect=True
)


@slow
@on_real_devices
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name, device):
    workload = WORKLOADS[name]()
    batch = [x.double() if x.is_floating_point() else x for x in workload.batch]
    twins = Twins(workload.model.double(), workload.loss, gentle, device=device, rtol=1e-6, atol=1e-7)
    twins.train(*batch)


def narrow_mobilenet():
    return torchvision.models.mobilenet_v3_small(num_classes=3, width_mult=0.25)


VISION = [
    pytest.param(lambda: torchvision.models.resnet18(num_classes=3), id="resnet18", marks=slow),
    pytest.param(narrow_mobilenet, id="mobilenet_v3", marks=slow),
    pytest.param(lambda: torchvision.models.DenseNet(4, (2, 1), 8, num_classes=3), id="densenet", marks=slow),
    pytest.param(
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=3),
        id="swin",
        marks=slow,
    ),
]


@on_real_devices
@pytest.mark.parametrize("build", VISION)
def test_torchvision(build, device):
    """In double precision: in single, batch norm over so few samples makes eager differ from itself."""
    twins = SeededTwins(build().double(), F.cross_entropy, gentle, device=device)
    for _ in range(3):
        twins.step(torch.randn(4, 3, 40, 40, dtype=torch.float64), torch.randint(3, (4,)))


def test_residual_and_inverted_blocks(device):
    """The parts of ResNet and MobileNetV3, small enough for every run."""
    models = torchvision.models
    setting = models.mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 2, 1, 1.0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.MaxPool2d(3, 2, 1), models.resnet.BasicBlock(8, 8)),
        models.mobilenetv3.InvertedResidual(setting, nn.BatchNorm2d),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2, inplace=True), nn.Linear(8, 3)),
    )
    twins = SeededTwins(model, F.cross_entropy, gentle, device=device, rtol=1e-3, atol=1e-4)
    twins.train(torch.randn(4, 3, 13, 13), torch.randint(3, (4,)))


TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
ENCODER = {**TINY, "intermediate_size": 24, "max_position_embeddings": 16}
T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
LANGUAGE = [
    ("BertForSequenceClassification", ENCODER),
    ("GPT2LMHeadModel", {**TINY, "n_positions": 16}),
    pytest.param("RobertaForMaskedLM", ENCODER, marks=slow),
    pytest.param("LlamaForCausalLM", {**ENCODER, "num_key_value_heads": 1}, marks=slow),
    pytest.param("T5ForConditionalGeneration", {**T5, "decoder_start_token_id": 0}, marks=slow),
]


@pytest.mark.parametrize(("name", "config"), LANGUAGE)
def test_hugging_face_with_padding_that_comes_later(name, config, device):
    kind = getattr(transformers, name)
    twins = SeededTwins(kind(kind.config_class(**config)).train(), optimizer=adam, device=device, atol=1e-4)
    for lengths in ([7, 7], [7, 3], [2, 5]):
        mask = torch.arange(7) < torch.tensor(lengths)[:, None]
        ids = torch.randint(2, 32, (2, 7)) * mask
        labels = torch.randint(2, (2,)) if "Classification" in name else ids.masked_fill(~mask, -100)
        twins.step(input_ids=ids, attention_mask=mask.long(), labels=labels)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 1)

    def forward(self, x, padding):
        future = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
        return self.layers(x, future, padding)[:, :, 0]


def test_transformer_encoder(device):
    twins = Twins(Encoder(), F.mse_loss, gentle, device=device)
    for lengths in ([5, 5], [5, 2], [3, 4]):
        twins.step(torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor(lengths)[:, None], torch.randn(2, 5))


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(3, 4, bidirectional=True), nn.GRU(8, 5)

    def forward(self, sound, text, frames, lengths):
        scores = self.second(self.first(sound)[0])[0].log_softmax(-1)
        return F.ctc_loss(scores, text, frames, lengths)


def test_recurrent_layers_under_ctc(device):
    twins = Twins(Transcriber(), optimizer=gentle, device=device)
    for lengths in ([3, 3], [1, 2], [2, 3]):
        twins.step(
            torch.randn(8, 2, 3), torch.randint(1, 5, (2, 3)), torch.tensor([8, 7]), torch.tensor(lengths)
        )


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(1, 3, 4, 2, 1), nn.GroupNorm(1, 3), nn.SiLU(), nn.Flatten())
        self.moments = nn.Linear(48, 8)
        self.decode = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.ConvTranspose2d(1, 1, 4, 2, 1))

    def forward(self, images, beta):
        mean, log_variance = self.moments(self.encode(images)).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        logits = F.interpolate(self.decode(code), scale_factor=2, mode="bilinear")
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return F.binary_cross_entropy(logits.sigmoid(), images, reduction="sum") + beta * divergence


def test_variational_autoencoder(device):
    twins = SeededTwins(Autoencoder(), optimizer=adam, device=device)
    for beta in (0.1, 0.5, 1.0):
        twins.step(torch.rand(3, 1, 8, 8), beta)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6))
        self.log_deviation = nn.Parameter(torch.zeros(2))

    def forward(self, states, choices, forces, old_log_probs, advantages, returns):
        logits, means, values = self.body(states).split([3, 2, 1], 1)
        discrete = distributions.Categorical(logits=logits)
        continuous = distributions.Normal(means, self.log_deviation.exp())
        ratio = (discrete.log_prob(choices) + continuous.log_prob(forces).sum(1) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = discrete.entropy().mean() + continuous.entropy().mean()
        loss = F.smooth_l1_loss(values.squeeze(1), returns) - gain - 0.01 * entropy
        return {"loss": loss, "clipped": ((ratio - 1).abs() > 0.2).float().mean()}


def test_proximal_policy_update(device):
    twins = Twins(Agent(), optimizer=adam, device=device, max_grad_norm=0.5)
    batch = [
        torch.randn(9, 5),
        torch.randint(3, (9,)),
        torch.randn(9, 2),
        torch.randn(9) - 4,
        *torch.randn(2, 9),
    ]
    twins.train(*batch)
    with pytest.raises(ValueError, match="Categorical"):  # `fit` waits for an error that a GPU reports late
        twins.trainer.fit([(batch[0], batch[1] + 3, *batch[2:])])
    twins.assert_same_state()


class HeatEquation(nn.Module):
    def __init__(self):
        super().__init__()
        self.u = nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, x, t):
        def slope(y, by):
            return torch.autograd.grad(y, by, torch.ones_like(y), create_graph=True)[0]

        x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
        u, start = self.u(torch.cat([x, t], 1)), self.u(torch.cat([x, 0 * t], 1))
        return (slope(u, t) - 0.1 * slope(slope(u, x), x)).square().mean() + F.mse_loss(
            start, x.sin().detach()
        )


def test_physics_informed_network_under_adam_then_lbfgs(device):
    x, t = torch.rand(2, 11, 1, dtype=torch.float64, device=device)
    twins = Twins(HeatEquation().double(), optimizer=adam, device=device).train(x, t)
    ours, theirs = twins.both(lambda model, _: torch.optim.LBFGS(model.parameters(), max_iter=3))
    twins.trainer.optimizer = ours

    def closure():
        theirs.zero_grad()
        loss = twins.twin(x, t)
        loss.backward()
        return loss

    for _ in range(2):
        twins.trainer(x, t)
        theirs.step(closure)
    torch.testing.assert_close(twins.model.state_dict(), twins.twin.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("version", [1, pytest.param(0, marks=slow)], ids=["fused", "separate"])
def test_quantization_aware_training(version):
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU())
    model.extend([nn.Flatten(), nn.Linear(12, 3), quantization.DeQuantStub()])
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2", "3"]]))
    twins = Twins(model, F.cross_entropy, gentle, rtol=1e-3, atol=1e-4)
    for _ in range(3):
        twins.step(torch.randn(4, 1, 4, 4), torch.randint(3, (4,)))
    twins.both(lambda model, _: model.apply(quantization.disable_observer))
    twins.step(torch.randn(4, 1, 4, 4), torch.randint(3, (4,)))
