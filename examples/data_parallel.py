"""Data-parallel training on a synthetic task. Launch it with:

torchrun --nproc-per-node 2 examples/data_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nnf_trainer import Trainer


def spirals(count: int) -> tuple[Tensor, Tensor]:
    """Points on three interleaved spirals, and which one each is on."""
    radius, arm = torch.rand(count), torch.randint(3, (count,))
    angle = 6 * radius + 2 * torch.pi / 3 * arm + 0.2 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


def loss_and_accuracy(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The accuracy is over all ranks. That all-reduce is compiled into the step too."""
    accuracy = (logits.argmax(dim=1) == labels).float().mean()
    dist.all_reduce(accuracy)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy / dist.get_world_size()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(dist.get_rank())  # each rank has its own data, and takes rank 0's weights

    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    model = DistributedDataParallel(net.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    trainer = Trainer(model, loss_and_accuracy, optimizer=optimizer, max_grad_norm=1.0, strict=True)
    for step in range(1, args.steps + 1):
        result = trainer(*spirals(128))
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {result['loss']:.3f} here, {result['accuracy']:.1%} right on all ranks")

    if dist.get_rank() == 0:  # predict needs no other rank
        points, arms = spirals(2000)
        print(f"accuracy: {(trainer.predict(points).argmax(dim=1).cpu() == arms).float().mean():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
