"""The functions that the sweep compiles. Their parameters are named after `sweeping.OPERANDS`."""

import math
import random

import torch
import torch.nn.functional as F
from sweeping import Operand

attention = F.scaled_dot_product_attention


def _of_x(function):
    return lambda x: function(x)


def _of_x_and_y(function):
    return lambda x, y: function(x, y)


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _named(module, names, wrap):
    return {name: wrap(getattr(module, name)) for name in names.split()}


UNARY = {
    **_named(torch, "exp expm1 exp2 tanh sigmoid erf erfc sin cos tan sinh cosh atan asinh atanh", _of_x),
    **_named(torch, "abs neg reciprocal square sign floor ceil round trunc frac nan_to_num", _of_x),
    **_named(torch, "log log1p log2 log10 sqrt rsqrt", lambda f: lambda x: f(x.abs())),
    **_named(F, "relu relu6 elu selu celu gelu silu mish softplus softsign logsigmoid tanhshrink", _of_x),
    **_named(F, "leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink", _of_x),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.1, 0.3),
    "narrow hardtanh": lambda x: F.hardtanh(x, -0.1, 0.3),
    "clamp": lambda x: x.clamp(-0.1, 0.3),
    "cube": lambda x: x**3,
    "power": lambda x: x.abs() ** 1.7,
    "root": lambda x: x.abs() ** 0.5,
    "inverse square": lambda x: x**-2,
    "power of a number": lambda x: 1.3**x,
    "times a large number": lambda x: x * 70000,
    "by a large number": lambda x: x / 70000,
    "plus a number": lambda x: x + 0.1,
    "from a number": lambda x: 0.3 - x,
    "above a number": lambda x: (x > 0.1) * x,
    "softmax": lambda x: x.softmax(1),
    "softmax down": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1),
    "cumsum": lambda x: x.cumsum(0),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "normalize": lambda x: F.normalize(x),
    "bare layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "centred": lambda x: x - x.mean(0),
}

BINARY = {
    **_named(torch, "add sub mul div maximum minimum fmax hypot atan2 logaddexp", _of_x_and_y),
    **_named(torch, "remainder fmod", _of_x_and_y),
    "floor division": lambda x, y: x.div(y, rounding_mode="floor"),
    "copysign": lambda x, y: x.copysign(y.nan_to_num()),
    "pow": lambda positive, y: positive**y,
    "xlogy": lambda x, positive: torch.xlogy(x, positive),
    "add with alpha": lambda x, y: x.add(y, alpha=0.3),
    "lerp": lambda x, y, p: x.lerp(y, p),
    "addcmul": lambda x, y, z: x.addcmul(y, z, value=0.3),
    "addcdiv": lambda x, y, z: x.addcdiv(y, z, value=0.3),
    "clamp to tensors": lambda x, y, z: x.clamp(y, z),
    "where": lambda mask, x, y: x.where(mask, y),
    "masked_fill": lambda mask, x: x.masked_fill(mask, -math.inf),
    "broadcast": lambda x, gain, shift: x * gain + shift,
    "prelu": lambda x, gain: F.prelu(x, gain.to(x.dtype)),
    "glu": lambda x: F.glu(x[:, 1:]),
}

REDUCTIONS = {
    **_named(torch, "sum mean amax amin var std logsumexp prod nansum", lambda f: lambda x: f(x, 0)),
    **{f"whole {name}": f for name, f in _named(torch, "sum mean max min var std norm", _of_x).items()},
    "row std": lambda x: x.std(1),
    "std_mean": lambda x: torch.stack(torch.std_mean(x, 0)),
    "std of a layer": lambda x, w: F.linear(x, w).std(0),
    "first max": lambda x: x.max(0).values,
    "first min": lambda x: x.min(1).values,
    "argmax": lambda x: x.argmax(0),
    "sort": lambda x: x.sort(dim=0, stable=True).values,
    "row norm": lambda x: x.norm(dim=1),
    "absolute norm": lambda x: x.norm(1, dim=0),
    "largest norm": lambda x: x.norm(math.inf, dim=1),
    "sum by the count": lambda x: x.sum(0) / (x.shape[0] * 20000),
    "masked mean": lambda x, mask: x.where(mask, 0).sum(0) / mask.sum(0),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    "distance": lambda x, y: (x - y + 1e-6).norm(dim=1),
    "gather": lambda x, labels: x.gather(1, labels.clamp(min=0)[:, None].expand(-1, 3)),
    "embedding": lambda w, labels: F.embedding(labels.clamp(min=0), w),
    "index_add": lambda x, labels: x.new_zeros(19, 19).index_add(0, labels.clamp(min=0), x),
}

LOSSES = {
    **_named(F, "mse_loss l1_loss smooth_l1_loss huber_loss", _of_x_and_y),
    "cross_entropy": lambda x, labels: F.cross_entropy(x, labels),
    "weighted cross_entropy": lambda x, labels, gain: F.cross_entropy(x, labels, gain.detach().abs()),
    "weighted nll_loss": lambda x, labels, gain: F.nll_loss(x, labels, gain.detach(), reduction="none"),
    "smoothed cross_entropy": lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
    "soft cross_entropy": lambda x, p: F.cross_entropy(x, p),
    "binary_cross_entropy": lambda p, target: F.binary_cross_entropy(p, target.detach()),
    "with logits": lambda x, target: F.binary_cross_entropy_with_logits(x, target),
    "with weighted logits": lambda x, target, gain: F.binary_cross_entropy_with_logits(
        x, target, pos_weight=gain.detach().abs(), reduction="none"
    ),
    "kl_div": lambda x, p: F.kl_div(x.log_softmax(1), p, reduction="sum"),
    "soft_margin_loss": lambda x, y: F.soft_margin_loss(x, y.detach().sign()),
    # A steep loss after an activation that saturates.
    "sigmoid and its loss": lambda x, p: F.binary_cross_entropy(x.nan_to_num().sigmoid(), p.detach().round()),
    "softmax and its loss": lambda x, p: F.binary_cross_entropy(
        x.nan_to_num(0, 0, 0).softmax(1), p.detach().round()
    ),
    "squashed Gaussian": lambda x: (1 - _widened(x.tanh()) ** 2 + 1e-6).log(),
    "log of softmax": lambda x: (_widened(x.softmax(1)) + 1e-9).log(),
    "log of expm1": lambda x: (_widened((-x.abs()).expm1()) + 1 + 1e-6).log(),
}


def _recurrent(function, gate_count, states):
    def layer(q, gates, recurrent):
        x, weights = q[0].transpose(0, 1), [gates[: 8 * gate_count], recurrent[: 8 * gate_count]]
        initial = [x.new_zeros(1, 2, 8)] * states
        return function(x, initial if states > 1 else initial[0], weights, False, 1, 0.0, True, False, False)[
            0
        ]

    return layer


def _unrolled(x, w, shift):
    h, states = x, []
    for _ in range(5):
        h = F.linear(h, w, shift).tanh()
        states.append(h)
    return torch.stack(states)


LAYERS = {
    "matmul": lambda x, w: x @ w,
    "linear": lambda x, w, shift: F.linear(x, w, shift),
    "linear that cancels": lambda x, w, shift: F.linear(x, w, shift - 200 * w.detach().sum(1)),
    "scaled addmm": lambda x, y, w: torch.addmm(y, x, w * 8, beta=0.3, alpha=0.1),
    "scaled baddbmm": lambda q, k, bias: torch.baddbmm(bias, q[0], k[0].mT, alpha=0.01),
    "a weight with many readers": lambda x, w: sum(_widened(F.linear(x * (1 + i), w * 2)) for i in range(3)),
    "layer_norm": lambda x, gain, shift: F.layer_norm(x, x.shape[1:], gain, shift),
    "rms_norm": lambda x, gain: F.rms_norm(x, x.shape[1:], gain.to(x.dtype), 1e-6),
    "batch_norm": lambda x, gain, shift: F.batch_norm(x, None, None, gain, shift, True),
    "batch_norm of images": lambda image, channel: F.batch_norm(image, None, None, channel, None, True),
    "frozen batch_norm": lambda x, gain, shift: F.batch_norm(
        x, shift.detach(), gain.detach().abs(), gain, shift
    ),
    "group_norm": lambda image, channel: F.group_norm(image, 2, channel, channel),
    "instance_norm": lambda image: F.instance_norm(image),
    "weight_norm": lambda w, gain: torch._weight_norm(w, gain[:, None], 0),
    "conv": lambda image, filters, channel: F.conv2d(image, filters, channel),
    "strided conv": lambda image, filters: F.conv2d(image, filters, stride=2),
    "depthwise conv": lambda image, filters, channel: F.conv2d(image, filters[:, :1], channel, groups=4),
    "transposed conv": lambda image, filters, channel: F.conv_transpose2d(image, filters, channel, 2),
    "max_pool": lambda image: F.max_pool2d(image, 3, 2, 1),
    "avg_pool": lambda image: F.avg_pool2d(image, 3, 2, 1),
    "avg_pool along rows": lambda x: F.avg_pool1d(x.T, 3, 1, 1, count_include_pad=False)[:, : x.shape[0]],
    "avg_pool with a divisor": lambda image: F.avg_pool2d(image, 3, divisor_override=16),
    "adaptive_avg_pool": lambda image: F.adaptive_avg_pool2d(image, (2, 3)),
    "adaptive_avg_pool along rows": lambda x: F.adaptive_avg_pool1d(x.T, 2),
    "adaptive_max_pool": lambda image: F.adaptive_max_pool2d(image, (2, 1)),
    "nearest": lambda image: F.interpolate(image, scale_factor=2),
    "bilinear": lambda image: F.interpolate(image, scale_factor=2, mode="bilinear"),
    "reflected": lambda image: F.pad(image, (2, 2, 1, 1), "reflect"),
    "attention": lambda q, k, v: attention(q, k, v),
    "causal attention": lambda q, k, v: attention(q, k, v, is_causal=True),
    "masked attention": lambda q, k, v, visible: attention(q, k, v, visible),
    "biased attention": lambda q, k, v, bias: attention(q, k, v, bias),
    "lstm": _recurrent(torch.lstm, 4, 2),
    "gru": _recurrent(torch.gru, 3, 1),
    "loop": _unrolled,
}

SINGLES = {"unary": UNARY, "binary": BINARY, "reductions": REDUCTIONS, "losses": LOSSES, "layers": LAYERS}


def pairs(count, seed):
    """One function of `x` after another, so that the rounding between them shows."""
    chance = random.Random(seed)
    chosen = [chance.sample(sorted(UNARY), 2) for _ in range(count)]
    return {f"{a}, then {b}": _of_x(lambda x, a=a, b=b: UNARY[b](UNARY[a](x))) for a, b in chosen}


def at_a_threshold(past):
    """Functions and their operands, just short of each size at which the CPU changes kernels, or past it."""
    length, depth, terms, tall, deep = (size + past for size in (47, 12, 4096, 511, 2047))
    side, channels, pixels = 48 + 16 * past, 15 + past, 31 + past
    operands = {
        **dict.fromkeys(("q", "k", "v"), Operand((1, 1, length, 8))),
        "bias": Operand((length, length), "bias"),
        "visible": Operand((length, length), "mask"),
        "shallow": Operand((9, depth)),
        "shallow_weight": Operand((32, depth), "weight"),
        "long": Operand((2, terms)),
        "tall": Operand((tall, 17)),
        "deep": Operand((3, deep)),
        "deep_weight": Operand((5, deep), "weight"),
        "many": Operand((pixels * 4, 256)),
        "large_weight": Operand((256, 256), "weight"),
        "large_shift": Operand((256,), "weight"),
        "kept": Operand((pixels * 4, 1), "mask"),
        "image": Operand((2, side, pixels, 32)),
        "filters": Operand((side, side, 3, 3), "weight"),
        "channel": Operand((side,), "weight"),
        "small_image": Operand((2, 3, 5, 5)),
        "upward": Operand((3, channels, 4, 4), "weight"),
    }
    functions = {
        "causal attention": lambda q, k, v: attention(q, k, v, is_causal=True),
        "masked attention": lambda q, k, v, visible: attention(q, k, v, visible),
        "biased attention": lambda q, k, v, bias: attention(q, k, v, bias.clamp(min=-1e4)),
        "shallow product": lambda shallow, shallow_weight: F.linear(shallow, shallow_weight),
        "deep product": lambda deep, deep_weight: F.linear(deep, deep_weight),
        "large product": lambda many, large_weight, large_shift: F.linear(many, large_weight, large_shift),
        "large product that cancels": lambda many, large_weight: F.linear(
            many, large_weight, -200 * large_weight.detach().sum(1)
        ),
        "skipped rows": lambda many, large_weight, kept: F.linear(many, large_weight).where(kept, 0),
        "long mean": lambda long: long.mean(1),
        "long maximum": lambda long: long.amax(1),
        "long softmax": lambda long: long.softmax(1),
        "long layer_norm": lambda long: F.layer_norm(long, long.shape[1:]),
        "tall sum": lambda tall: tall.sum(0),
        "tall std": lambda tall: tall.std(0),
        "tall batch_norm": lambda tall: F.batch_norm(tall, None, None, training=True),
        "large conv": lambda image, filters, channel: F.conv2d(image, filters, channel, padding=1),
        "transposed conv": lambda small_image, upward: F.conv_transpose2d(small_image, upward, stride=2),
        "topk": lambda tall: tall.detach().topk(8 + past).values,
    }
    return functions, operands
