"""The dense and recurrent workloads, written by hand in JAX: one jitted step, with its state donated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import nn

from .timing import Step
from .workloads import GatedCell, RowReader, Workload

Weights = dict[str, jax.Array]
_POINTWISE = {nn.ReLU: jax.nn.relu, nn.Tanh: jnp.tanh, nn.LogSoftmax: jax.nn.log_softmax}
_POINTWISE[nn.Flatten] = lambda x: x.reshape(len(x), -1)
_LOSSES = {
    F.nll_loss: lambda y, labels: -jnp.take_along_axis(y, labels[:, None], axis=1).mean(),
    F.mse_loss: lambda y, target: jnp.square(y - target).mean(),
}


def _linear(p: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ p[f"{name}.weight"] + p.get(f"{name}.bias", 0)


def _sequential(model: nn.Module, p: Weights, x: jax.Array) -> jax.Array:
    for name, layer in model.named_children():
        x = _linear(p, name, x) if isinstance(layer, nn.Linear) else _POINTWISE[type(layer)](x)
    return x


def _row_reader(model: RowReader, p: Weights, images: jax.Array) -> jax.Array:
    def step(state: list[Any], x: jax.Array) -> tuple[list[Any], None]:
        following = []
        for depth, (h, c) in enumerate(state):
            name = f"cells.{depth}"
            if isinstance(model.cells[depth], GatedCell):
                gates = _linear(p, f"{name}.from_input", x) + _linear(p, f"{name}.from_state", h)
                write, keep, new, show = jnp.split(gates, 4, axis=1)
                c = jax.nn.sigmoid(keep + 1) * c + jax.nn.sigmoid(write) * jnp.tanh(new)
                x = jax.nn.sigmoid(show) * jnp.tanh(c)
            else:
                x = jnp.tanh(x @ p[f"{name}.from_input"] + h @ p[f"{name}.from_state"])
            following.append((x, c))
        return following, None

    rows = _linear(p, "embed", images[:, 0].swapaxes(0, 1))
    state, _ = jax.lax.scan(step, [(jnp.zeros_like(rows[0]),) * 2 for _ in model.cells], rows)
    return jax.nn.log_softmax(_linear(p, "head", state[-1][0]))


def _update(optimizer: torch.optim.Optimizer, state: dict[str, Any], gradients: Weights) -> dict[str, Any]:
    rate = optimizer.defaults["lr"]
    if isinstance(optimizer, torch.optim.SGD):
        return {"p": jax.tree.map(lambda p, g: p - rate * g, state["p"], gradients)}
    (first, second), eps, t = optimizer.defaults["betas"], optimizer.defaults["eps"], state["t"] + 1
    m = jax.tree.map(lambda m, g: first * m + (1 - first) * g, state["m"], gradients)
    v = jax.tree.map(lambda v, g: second * v + (1 - second) * g * g, state["v"], gradients)

    def moved(p: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
        return p - rate / (1 - first**t) * m / (jnp.sqrt(v / (1 - second**t)) + eps)

    return {"p": jax.tree.map(moved, state["p"], m, v), "m": m, "v": v, "t": t}


def jitted_step(w: Workload) -> Step | None:
    forward: Callable[..., jax.Array] = _row_reader if isinstance(w.model, RowReader) else _sequential
    if w.loss not in _LOSSES:
        return None
    transposed = {name: x.T if name.endswith(".weight") else x for name, x in w.model.state_dict().items()}
    state: dict[str, Any] = {"p": {name: jnp.array(x.contiguous().numpy()) for name, x in transposed.items()}}
    if isinstance(w.optimizer, torch.optim.Adam):
        state |= {key: jax.tree.map(jnp.zeros_like, state["p"]) for key in "mv"} | {"t": jnp.zeros(())}
    data, target = (jnp.array(x.numpy()) for x in w.batch)

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state: dict[str, Any], data: jax.Array, target: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        loss, gradients = jax.value_and_grad(lambda p: _LOSSES[w.loss](forward(w.model, p, data), target))(
            state["p"]
        )
        return _update(w.optimizer, state, gradients), loss

    def step() -> jax.Array:
        nonlocal state
        state, loss = train(state, data, target)
        return loss.block_until_ready()

    return step
