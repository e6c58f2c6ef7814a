"""AdaBelief, as people write an optimizer by hand: a loop over the weights, with its counts in Python."""

import math

import torch


class AdaBelief(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, self.state[weight], group)

    def _update(self, weight, state, group):
        if not state:
            state.update(step=0, mean=torch.zeros_like(weight), spread=torch.zeros_like(weight))
        state["step"] += 1
        (beta1, beta2), eps = group["betas"], group["eps"]
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        state["mean"].mul_(beta1).add_(weight.grad, alpha=1 - beta1)
        surprise = weight.grad - state["mean"]
        state["spread"].mul_(beta2).addcmul_(surprise, surprise, value=1 - beta2).add_(eps)
        scale = (state["spread"].sqrt() / math.sqrt(1 - beta2 ** state["step"])).add_(eps)
        weight.addcdiv_(state["mean"], scale, value=-group["lr"] / (1 - beta1 ** state["step"]))
