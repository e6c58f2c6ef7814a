"""The steps that libraries own, under `nnf_trainer.compile`, as docs/libraries.md has them.

Each takes the function that compiles, which for the library's own speed does nothing. It returns a step that
takes no arguments, and the modules that the step trains.
"""

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import nnf_trainer

from .timing import Step, duration, print_table, race

Compile = Callable[[Any], Any]
STRICTLY: Compile = functools.partial(nnf_trainer.compile, strict=True)


def as_it_is(function: Any) -> Any:
    return function


def pyro_vae(compile: Compile) -> tuple[Step, nn.Module]:
    import pyro
    import pyro.distributions as dist

    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.Softplus(), nn.Linear(128, 16))
    decoder = nn.Sequential(nn.Linear(8, 128), nn.Softplus(), nn.Linear(128, 64))
    name = f"{id(encoder)}"  # the store of parameters is the process's

    def model(x):
        pyro.module(f"decoder {name}", decoder)
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(len(x), 8), x.new_ones(len(x), 8)).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x):
        pyro.module(f"encoder {name}", encoder)
        with pyro.plate("data", len(x)):
            mean, log_scale = encoder(x).chunk(2, -1)
            pyro.sample("z", dist.Normal(mean, log_scale.exp()).to_event(1))

    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3, "eps": 1e-5}), pyro.infer.Trace_ELBO())
    step = compile(svi.step)
    return functools.partial(step, torch.rand(64, 64).round()), nn.ModuleList([encoder, decoder])


def deepxde_heat(compile: Compile) -> tuple[Step, nn.Module]:
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    def residual(x, u):
        return dde.grad.jacobian(u, x, i=0, j=1) - 0.4 * dde.grad.hessian(u, x, i=0, j=0)

    dde.config.set_random_seed(0)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    ends = dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, on_boundary: on_boundary)
    start = dde.icbc.IC(domain, lambda x: np.sin(np.pi * x[:, :1]), lambda _, on_initial: on_initial)
    data = dde.data.TimePDE(domain, residual, [ends, start], num_domain=256, num_boundary=32, num_initial=32)
    model = dde.Model(data, dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3, verbose=0)
    model.train_step = compile(model.train_step)
    return lambda: model.train_step(*data.train_next_batch()), model.net


def gpytorch_svgp(compile: Compile) -> tuple[Step, nn.Module]:
    import gpytorch

    class Process(gpytorch.models.ApproximateGP):
        def __init__(self, points):
            distribution = gpytorch.variational.CholeskyVariationalDistribution(
                len(points), mean_init_std=0.0
            )
            super().__init__(gpytorch.variational.VariationalStrategy(self, points, distribution))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    torch.manual_seed(0)
    model, x = Process(torch.randn(32, 4)), torch.randn(128, 4)
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, num_data=10_000)
    optimizer = torch.optim.Adam(elbo.parameters(), 0.01, eps=1e-5)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        loss = -elbo(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return functools.partial(step, x, x.sum(1).sin()), elbo


def _off_policy(algorithm: str, compile: Compile, **policy: Any) -> tuple[Step, nn.Module]:
    import stable_baselines3
    from stable_baselines3.common.buffers import ReplayBuffer

    class Buffer(ReplayBuffer):
        sample = nnf_trainer.host(ReplayBuffer.sample)

    class Agent(base := getattr(stable_baselines3, algorithm)):
        train = compile(base.train)

    policy["optimizer_kwargs"] = {"eps": 1e-5}
    options = {"buffer_size": 10_000, "seed": 0, "device": "cpu", "policy_kwargs": policy}
    agent = Agent("MlpPolicy", "Pendulum-v1", replay_buffer_class=Buffer, **options)
    agent.learn(agent.learning_starts)

    def step():
        agent.policy.set_training_mode(False)  # as each rollout does
        agent.train(batch_size=agent.batch_size, gradient_steps=1)
        return dict(agent.logger.name_to_value)

    return step, agent.policy


def stable_baselines_sac(compile: Compile) -> tuple[Step, nn.Module]:
    return _off_policy("SAC", compile)


def stable_baselines_td3(compile: Compile) -> tuple[Step, nn.Module]:
    return _off_policy("TD3", compile)


def stable_baselines_sac_64(compile: Compile) -> tuple[Step, nn.Module]:
    return _off_policy("SAC", compile, net_arch=[64, 64])


def stable_baselines_td3_64(compile: Compile) -> tuple[Step, nn.Module]:
    return _off_policy("TD3", compile, net_arch=[64, 64])


def transformers_llama(compile: Compile) -> tuple[Step, nn.Module]:
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=500, use_cache=False, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (64, 32))]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, max_steps=4, use_cpu=True, adam_epsilon=1e-5, **quiet
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        trainer.training_step = compile(trainer.training_step)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    batch = next(iter(trainer.get_train_dataloader()))

    def step():
        model.zero_grad()
        return trainer.training_step(model, batch, torch.tensor(batch["labels"].numel()))

    return step, model


STEPS = (
    pyro_vae,
    deepxde_heat,
    gpytorch_svgp,
    stable_baselines_sac,
    stable_baselines_td3,
    stable_baselines_sac_64,
    stable_baselines_td3_64,
    transformers_llama,
)


def library_steps(rounds: int) -> None:
    def row(build: Callable[[Compile], tuple[Step, nn.Module]]) -> list[str]:
        contenders = {"eager": build(as_it_is)[0], "compiled": build(STRICTLY)[0]}
        for step in [*contenders.values()] * 8:
            step()
        result = race(contenders, rounds)
        seconds = [duration(result.seconds(name)) for name in contenders]
        return [build.__name__, *seconds, f"{result.speedup('compiled'):.1f}"]

    print_table("The libraries' own steps", ["step", "eager", "compiled", "speed"], map(row, STEPS))
