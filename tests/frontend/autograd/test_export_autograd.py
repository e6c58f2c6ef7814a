"""The exported model has autograd's edges and eager's writes, and tracing leaves no mark."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from exporting import (
    Probe,
    Reversal,
    assert_exports_faithfully,
    batch,
    cases,
)
from torch.utils.checkpoint import checkpoint


class Pair(torch.autograd.Function):
    """Two results, a saved input and result, and a backward that is not linear."""

    @staticmethod
    def forward(ctx, scale, x, y):
        product = x * y * scale
        ctx.save_for_backward(x, product)
        return product, x.argmax(), x.round()

    @staticmethod
    def backward(ctx, g, unused, h):
        x, product = ctx.saved_tensors
        return None, (g + h).clamp(-0.5, 0.5) * product, g * x


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, g):
        return g * 7


class Blocking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, g):
        return g, None


def target_under_no_grad(m, x):
    with torch.no_grad():
        target = m.a(x)
    return m.a(x * 2) * target


def write_under_no_grad(m, x):
    y = m.a(x) * 1
    with torch.no_grad():
        y[0] = m.b(x)[1]
    return y * y


def write_through_data(m, x):
    y = m.a(x) * 1
    y.data.clamp_(min=0)
    return y * y


def write_through_detach(m, x):
    y = m.a(x) * 1
    other = y.detach()
    other.add_(m.b(x))
    return y.sin() + other.cos()


def write_to_a_column(m, x):
    y = m.a(x)
    row = y[1]
    y[:, 0] = m.b(x)[:, 2]
    y[1:, ::2] *= 2
    return y * row


def write_into_zeros(m, x):
    y = torch.zeros(3, 4)
    view = y.t()
    for i in range(3):
        y[i] = m.a(y[i - 1].clone() + x[i]).tanh()
    return view * 2


def write_to_a_diagonal(m, x):
    y = m.a.weight * 1
    y.diagonal().add_(m.b.bias)
    y.as_strided((2, 2), (5, 1), 1).mul_(3)
    return x @ y


def write_by_mask_and_index(m, x):
    y = m.a(x) * 1
    y[x > 0] = 0.5
    y[torch.tensor([2, 0]), torch.tensor([1, -1])] = m.b.bias[:2]
    y.index_put_((torch.tensor([1, 1]),), m.b(x)[:2], accumulate=True)
    return y


def layouts_in_place(m, x):
    y = m.a(x) * 1
    y.t_().unsqueeze_(0)
    z = m.b(x)[:1]
    return y.relu_() * z.squeeze_(0)[:3]


def write_to_a_buffer(m, x):
    y = m.a(x) + m.state
    m.state[1:].mul_(0.5).add_(y.detach()[1:])
    return y + m.state


def write_with_history_to_a_buffer(m, x):
    m.state.add_(m.a(x))
    return m.state * 2


def clip_a_weight(m, x):
    m.a.weight.data.clamp_(-0.1, 0.1)
    m.b.weight.data = m.b.weight.data * 2
    return m.b(m.a(x))


def norm_used_again_without_grad(m, x):
    buffers = m.state[0], m.state[1]
    y = F.batch_norm(m.a(x), *buffers, training=True)
    with torch.no_grad():
        target = F.batch_norm(m.b(x), *buffers, training=True)
    return y * target


def empty_writes(m, x):
    y, none = m.a(x), m.b(x)[:0]
    y[:0] = none
    y[3:].zero_()
    y[:, 4:].fill_(1)
    y[torch.arange(0)] = none
    return y


def out_arguments(m, x):
    total = torch.empty(0)
    torch.add(x, 1, out=total)
    torch.mul(x, total, out=m.state)
    return m.a(total)


def second_derivative(m, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m.b(F.softplus(m.a(x)).tanh()).sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return slope + curve


def first_order_only(m, x):
    y = m.a(x).square()
    (slope,) = torch.autograd.grad(y.sum(), m.a.weight, retain_graph=True)
    return y @ slope


def inner_step(m, x):
    (slope,) = torch.autograd.grad(m.a(x).sigmoid().sum(), m.a.weight, create_graph=True)
    return F.linear(x, m.a.weight - 0.1 * slope).square()


def slope_of_attention(m, x):
    x = x.clone().requires_grad_()
    y = m.a(x)[None]
    seen = F.scaled_dot_product_attention(y, y, y, is_causal=True)
    return torch.autograd.grad(seen.square().sum(), x, retain_graph=True)[0] * seen


def in_inference_mode(m, x):
    with torch.inference_mode():
        target = F.cosine_similarity(m.b(x), x).reshape(3, 1)
    return m.a(x) * target.clone()


def two_results(m, x):
    product, position, rounded = Pair.apply(2, m.a(x), m.b.bias)
    return product + rounded * position


def frozen_for_a_while(m, x):
    m.b.requires_grad_(False)
    y = m.b(m.a(x))
    m.b.requires_grad_(True)
    return y + m.b(x).square() + (m.a(x) * 1).detach_()


def constant_subscripts(m, x):
    y = m.a(x)
    for i in torch.arange(2):
        y[:, i] += 1
    return y


def scalar_subscripts(m, x):
    i, y = x.argmax() % 3, torch.zeros(3, 4)
    y[i] = m.b.bias
    return m.a(x)[i, 1:].sum() * m.a(x)[None, ..., i - 2].sum() + y


GRADIENTS = {
    "detach": lambda m, x: m.a(x) * m.b(m.a(x)).detach(),
    "new_leaf": lambda m, x: m.b(m.a(x).detach().requires_grad_()),
    "reversal": lambda m, x: m.b(Reversal.apply(m.a(x), 0.3)),
    "chained_functions": lambda m, x: Reversal.apply(Reversal.apply(m.a.weight, 2), 3) @ x.T,
    "reversal_after_relu_": lambda m, x: Reversal.apply(m.a(x).relu_(), 2),
    "dirty": lambda m, x: Dirty.apply(m.a(x) * 1).sin(),
    "gradient_is_none": lambda m, x: Blocking.apply(m.a(x), m.b(x)),
    "empty_slice": lambda m, x: m.a(x) + m.b(x)[3:].exp().sum(),
    "empty_writes": empty_writes,
    "empty_product": lambda m, x: torch.cat([m.a(x), m.b(x)[:0]]) + x[:, :0] @ m.b.weight[:0],
    "gradient_is_zero": lambda m, x: m.a(x).round() + m.b(x).sign(),
    "overwritten": lambda m, x: m.a(x).copy_(m.b(x)),
    "one_result_unused": lambda m, x: Pair.apply(2, m.a(x), m.b(x))[2],
    "checkpoint": lambda m, x: checkpoint(lambda y: F.dropout(m.b(y)).sin(), m.a(x), use_reentrant=False),
    "opaque": lambda m, x: torch.linalg.inv(m.a.weight) @ m.b(x).sort(1)[0].T.lgamma(),
    "complex": lambda m, x: torch.fft.irfft(torch.fft.rfft(m.a(x)).conj() * torch.fft.rfft(m.b(x))),
    "tensor_of_tensors": lambda m, x: m.a(x) * torch.tensor([m.b.bias[0], x[0, 0], 0.1, 2]),
    "vmap_of_jacrev": lambda m, x: torch.func.vmap(torch.func.jacrev(lambda y: m.a(y).tanh()))(x),
    "forward_mode": lambda m, x: torch.func.jvp(lambda y: m.a(y).tanh(), (x,), (torch.ones_like(x),))[1],
    "constant_read": lambda m, x: m.a(x)[:, : int(torch.arange(4).max())] * torch.tensor(2.0).sqrt().item(),
    "deepcopy": lambda m, x: copy.deepcopy(m.a)(copy.deepcopy(x)) + m.b(x),
    "constant_mask": lambda m, x: m.a(x)[torch.ones(3, 4).tril().bool()],
    **{
        function.__name__: function
        for function in (
            *(target_under_no_grad, write_under_no_grad, write_through_data, write_through_detach),
            *(write_to_a_column, write_into_zeros, write_to_a_diagonal, write_by_mask_and_index),
            *(layouts_in_place, write_to_a_buffer, write_with_history_to_a_buffer, clip_a_weight),
            norm_used_again_without_grad,
            *(out_arguments, second_derivative, first_order_only, inner_step, slope_of_attention),
            *(in_inference_mode, two_results, frozen_for_a_while, constant_subscripts, scalar_subscripts),
        )
    },
}


@cases(GRADIENTS)
def test_gradients_and_writes_follow_eager(function):
    module = Probe(function)
    assert_exports_faithfully(module, batch())
    assert module.state.grad_fn is None
    assert all(parameter.grad is None for parameter in module.parameters())


def random_program(seed):
    """Views, writes through them and changes of grad mode, in a random order."""

    def program(m, x):
        rng = random.Random(seed)
        pool = [m.a(x) * 1, m.b(x) * 1, torch.zeros(3, 4), m.state]
        for _ in range(12):
            y = rng.choice(pool)
            views = [y.detach, y.unsqueeze(0).mT.contiguous, y.flatten, y.clone]
            views += [lambda y=y: y.transpose(0, -1), lambda y=y: y[..., ::2], lambda y=y: y.flatten()[-2:]]
            if rng.random() < 0.5:
                pool.append(rng.choice(views)())
                continue
            source = (rng.choice(pool) + m.a.bias[0]).sin().mean()
            with torch.set_grad_enabled(rng.random() < 0.7):
                rng.choice([y.add_, y.copy_, y.sub_])(source)
        return torch.cat([y.flatten() * 1 for y in pool])

    return program


@pytest.mark.parametrize("seed", range(30))
def test_random_views_and_writes(seed):
    assert_exports_faithfully(Probe(random_program(seed)), batch())
