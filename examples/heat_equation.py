"""A physics-informed network: solves u_t = u_xx / 10 on the unit square, with Adam and then L-BFGS.

The loss differentiates the network twice with `autograd.grad`, and all of that is compiled too.
"""

import argparse
import math

import torch
from torch import Tensor, nn

from nnf_trainer import Trainer

DIFFUSIVITY = 0.1


def exact(points: Tensor) -> Tensor:
    """The solution at each (x, t), for u(x, 0) = sin(pi x) and ends held at zero."""
    x, t = points.split(1, dim=1)
    return torch.sin(math.pi * x) * torch.exp(-DIFFUSIVITY * math.pi**2 * t)


def sample(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Points inside the square, points on the three edges where u is given, and u there."""
    start, left, right = torch.rand(3, count // 4, 2)
    start[:, 1], left[:, 0], right[:, 0] = 0, 0, 1
    edges = torch.cat([start, left, right])
    return torch.rand(count, 2), edges, exact(edges)


def gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adam-steps", type=int, default=2000)
    parser.add_argument("--lbfgs-steps", type=int, default=300)
    parser.add_argument("--points", type=int, default=256)
    parser.add_argument("--engine", choices=["native", "reference"], default="native")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(
        args.device
    )

    def residual(inside: Tensor, edges: Tensor, given: Tensor) -> Tensor:
        inside = inside.detach().requires_grad_()
        u_x, u_t = gradient(net(inside), inside).unbind(1)
        u_xx = gradient(u_x, inside)[:, 0]
        return (u_t - DIFFUSIVITY * u_xx).square().mean() + (net(edges) - given).square().mean()

    adam = torch.optim.Adam(net.parameters(), lr=3e-3)
    trainer = Trainer(residual, device=args.device, optimizer=adam, engine=args.engine)
    for step in range(args.adam_steps):
        loss = trainer(*sample(args.points))
        if step % 500 == 0:
            print(f"Adam step {step:5}  loss {loss:.2e}")

    # L-BFGS asks for the loss several times a step. `backward` gives it compiled gradients in `.grad`.
    lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=args.lbfgs_steps, line_search_fn="strong_wolfe")
    trainer.optimizer = lbfgs
    batch = sample(args.points)

    def closure() -> Tensor:
        lbfgs.zero_grad()
        return trainer.backward(*batch)

    lbfgs.step(closure)
    print(f"after L-BFGS     loss {closure():.2e}")

    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 50, device=args.device)] * 2)
    with torch.no_grad():
        print(f"relative error: {(net(grid) - exact(grid)).norm() / exact(grid).norm():.2%}")


if __name__ == "__main__":
    main()
