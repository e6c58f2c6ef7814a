"""Models of the kinds that people train, beside the eight in workloads.py.

Library models are built from their configuration with random weights, so nothing is downloaded.
Where `loss` is None the model returns the loss.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .workloads import WORKLOADS, entry, images, sgd


def _adamw(params):
    return torch.optim.AdamW([p for p in params if p.requires_grad], lr=1e-4)


def mobilenet_v3():
    import torchvision

    return torchvision.models.mobilenet_v3_small(num_classes=10, dropout=0.0)


def resnet50():
    import torchvision

    return torchvision.models.resnet50(num_classes=10)


def vit_tiny():
    from torchvision.models.vision_transformer import VisionTransformer

    model = VisionTransformer(32, 4, 6, 3, 192, 768, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


class Classifier(nn.Module):
    """A Hugging Face encoder of MiniLM-L6's size."""

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.BertConfig(
            hidden_size=384,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=1536,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.net = transformers.BertForSequenceClassification(config)

    def forward(self, ids, labels):
        return self.net(input_ids=ids, attention_mask=ids != 0, labels=labels).loss


class LowRank(nn.Module):
    def __init__(self, frozen, rank=8):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


class Lora(nn.Module):
    """Adapters on a frozen Llama of SmolLM2-135M's width and vocabulary, with 4 of its 30 layers."""

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=4,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.net = transformers.LlamaForCausalLM(config).requires_grad_(False)
        for layer in self.net.model.layers:
            attention = layer.self_attn
            attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)

    def forward(self, ids):
        return self.net(input_ids=ids, labels=ids).loss


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()

        def block(a, b):
            return nn.Sequential(
                nn.Conv2d(a, b, 3, padding=1),
                nn.GroupNorm(4, b),
                nn.SiLU(),
                nn.Conv2d(b, b, 3, padding=1),
                nn.GroupNorm(4, b),
                nn.SiLU(),
            )

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = skips.pop()
        for grow, block in zip(self.grow, self.up):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Recommender(nn.Module):
    def __init__(self, users=200_000, items=50_000, width=32):
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.top = nn.Sequential(nn.Linear(3 * width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, user, item):
        u, v = self.users(user), self.items(item)
        return self.top(torch.cat([u, v, u * v], 1)).squeeze(1)


class GraphAttention(nn.Module):
    """Two layers of attention over edges, on a graph of Cora's size."""

    def __init__(self):
        super().__init__()
        self.project = nn.ModuleList([nn.Linear(256, 64), nn.Linear(64, 7)])
        self.score = nn.ModuleList([nn.Linear(128, 1), nn.Linear(14, 1)])

    def forward(self, x, edges):
        source, target = edges
        for project, score in zip(self.project, self.score):
            h = project(F.elu(x))
            weight = F.leaky_relu(score(torch.cat([h[source], h[target]], 1)), 0.2).exp().to(h.dtype)
            total = weight.new_zeros(len(h), 1).index_add(0, target, weight)
            x = torch.zeros_like(h).index_add(0, target, h[source] * weight / total[target])
        return x


class Burgers(nn.Module):
    """A physics-informed network: the loss holds first and second derivatives of the model."""

    def __init__(self):
        super().__init__()
        hidden = [m for _ in range(5) for m in (nn.Linear(32, 32), nn.Tanh())]
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))

    def forward(self, points):
        points = points.detach().requires_grad_()
        u = self.net(points)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - 0.01 / math.pi * u_xx).square().mean() + (
            u - points[:, 0].sin()
        ).square().mean()


class NeuralOde(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))

    def forward(self, y, h=0.05):
        path = []
        for _ in range(40):
            a = self.field(y)
            b = self.field(y + h / 2 * a)
            c = self.field(y + h / 2 * b)
            y = y + h / 6 * (a + 2 * b + 2 * c + self.field(y + h * c))
            path.append(y)
        return torch.stack(path, 1)


class SelectiveScan(nn.Module):
    """A state-space layer with its recurrence as a Python loop, which uses no weight."""

    def __init__(self, width=64, states=16):
        super().__init__()
        self.into, self.out = nn.Linear(8, width), nn.Linear(width, 1)
        self.conv = nn.Conv1d(width, width, 4, padding=3, groups=width)
        self.select = nn.Linear(width, width + 2 * states)
        self.decay = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(width, 1))

    def forward(self, x):
        x = F.silu(self.conv(self.into(x).mT)[..., : x.shape[1]].mT)
        width, states = self.decay.shape
        delta, b, c = self.select(x).split([width, states, states], -1)
        delta = F.softplus(delta)[..., None]
        keep, write = (-delta * self.decay.exp()).exp(), delta * b[:, :, None] * x[..., None]
        h, ys = 0, []
        for k, w, read in zip(keep.unbind(1), write.unbind(1), c.unbind(1)):
            h = k * h + w
            ys.append((h * read[:, None]).sum(-1))
        return self.out(torch.stack(ys, 1))[..., 0]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 128, 2, batch_first=True), nn.Linear(128, 24)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


def _normal(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def _adam(params):
    return torch.optim.Adam(params, lr=1e-3)


FIELD = {
    "mobilenet_v3": entry(mobilenet_v3, F.cross_entropy, sgd(0.001, momentum=0.9), images(16, 3, 128)),
    "resnet50": entry(resnet50, F.cross_entropy, sgd(1e-5, momentum=0.9), images(8, 3, 128)),
    "vit_tiny": entry(vit_tiny, F.cross_entropy, _adamw, images(32, 3, 32)),
    "minilm": entry(
        Classifier, None, _adamw, lambda: (torch.randint(30522, (8, 128)), torch.randint(2, (8,)))
    ),
    "llama_lora": entry(Lora, None, _adamw, lambda: (torch.randint(49152, (2, 256)),)),
    "unet": entry(
        UNet, F.cross_entropy, _adam, lambda: (torch.randn(8, 3, 64, 64), torch.randint(4, (8, 64, 64)))
    ),
    "recommender": entry(
        Recommender,
        F.binary_cross_entropy_with_logits,
        sgd(0.05),
        lambda: (torch.randint(200_000, (512,)), torch.randint(50_000, (512,)), torch.rand(512).round()),
    ),
    "graph_attention": entry(
        GraphAttention,
        F.cross_entropy,
        _adam,
        lambda: (torch.randn(2708, 256), torch.randint(2708, (2, 10556)), torch.randint(7, (2708,))),
    ),
    "pinn": entry(Burgers, None, _adam, _normal((2048, 2))),
    "neural_ode": entry(NeuralOde, F.l1_loss, _adam, _normal((32, 4), (32, 40, 4))),
    "selective_scan": entry(SelectiveScan, F.mse_loss, _adam, _normal((16, 128, 8), (16, 128))),
    "gru_forecast": entry(Forecaster, F.mse_loss, _adam, _normal((32, 96, 8), (32, 24))),
}
MODELS = WORKLOADS | FIELD
