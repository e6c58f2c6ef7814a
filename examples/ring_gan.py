"""A GAN that learns eight clusters on a ring. One decorator compiles its whole step.

The step has two optimizers, a gradient penalty, a scheduler and a moving average of the generator.
"""

import argparse
import copy
import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nnf_trainer

CLUSTERS, SPREAD, NOISE, BATCH = 8, 0.1, 8, 128
ANGLES = torch.arange(CLUSTERS) * 2 * math.pi / CLUSTERS
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], 1)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--eager", action="store_true", help="leave the step uncompiled, to compare")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    generator, critic = network(NOISE, 2).to(args.device), network(2, 1).to(args.device)
    average, centres = copy.deepcopy(generator), CENTRES.to(args.device)
    optimizers = [torch.optim.Adam(net.parameters(), 2e-3, betas=(0.5, 0.99)) for net in (generator, critic)]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers[0], args.steps)

    def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    @nnf_trainer.compile
    def step(real: Tensor) -> tuple[float, float]:
        fake = generator(torch.randn(BATCH, NOISE, device=real.device))
        points = real.detach().requires_grad_()
        scores = critic(points)
        (slopes,) = torch.autograd.grad(scores.sum(), points, create_graph=True)
        errors = F.softplus(-scores).mean() + F.softplus(critic(fake.detach())).mean()
        critic_loss = descend(optimizers[1], errors + 0.02 * slopes.square().sum(1).mean())
        generator_loss = descend(optimizers[0], F.softplus(-critic(fake)).mean())
        scheduler.step()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), generator.parameters()):
                mean.lerp_(weight, 0.01)
        return critic_loss, generator_loss

    start = time.perf_counter()
    for count in range(args.steps):
        chosen = centres[torch.randint(CLUSTERS, (BATCH,))]
        real = chosen + SPREAD * torch.randn_like(chosen)
        losses = (step.__wrapped__ if args.eager else step)(real)
        if count % 2000 == 0:
            print("step {:5}  critic {:.3f}  generator {:.3f}".format(count, *losses))
    print(f"{args.steps} steps took {time.perf_counter() - start:.1f} s")

    with torch.no_grad():
        distances, nearest = torch.cdist(average(torch.randn(4096, NOISE, device=args.device)), centres).min(
            1
        )
    is_near = distances < 3 * SPREAD
    print(f"clusters found: {len(nearest[is_near].unique())} of {CLUSTERS}")
    print(f"samples in a cluster: {is_near.float().mean():.2%}")


if __name__ == "__main__":
    main()
