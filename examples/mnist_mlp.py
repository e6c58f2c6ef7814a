"""Trains a 784-512-128-10 perceptron on MNIST, and prints PyTorch's loss beside ours."""

import copy
import json
import time

import digits
import mnist_common
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from nnf_trainer import Trainer

BATCH = 5


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(784, 512)
        self.fc2 = nn.Linear(512, 128)
        self.fc3 = nn.Linear(128, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = F.relu(self.fc1(images.flatten(1)))
        x = F.relu(self.fc2(x))
        return F.log_softmax(self.fc3(x), dim=1)


def main() -> None:
    args = mnist_common.argument_parser(__doc__, epochs=10, lr=0.02, save="mnist_mlp.pt").parse_args()
    train, test = digits.load(args)
    torch.manual_seed(0)
    model = MLP()
    baseline = copy.deepcopy(model).to(args.device)

    codegen_flags = {
        "autodiff": True,  # add the backward pass and the update
        "training_mode": True,  # the weights stay the module's own
        "extern_result_memory": True,  # each loss is a new tensor
        "training_optimizer": json.dumps({"optimizer": "SGD", "learning_rate": args.lr}),
    }
    trainer = Trainer(model, F.nll_loss, args.device, codegen_flags, engine=args.engine)

    losses, seconds = [], []
    for step, (images, labels) in enumerate(mnist_common.batches(train, BATCH, args)):
        expected = trainer.run_by_pytorch(images, labels) if step % 400 == 0 else None
        start = time.perf_counter()
        losses.append(trainer(images, labels).item())
        seconds.append(time.perf_counter() - start)
        if expected is not None:
            tqdm.write(f"step {step:5}  pytorch loss {expected.item():.6f}  nnf loss {losses[-1]:.6f}")
    mnist_common.report_time(seconds)

    if args.plot:
        eager = mnist_common.pytorch_step(baseline, torch.optim.SGD(baseline.parameters(), args.lr))
        eager_losses = [eager(*batch).item() for batch in mnist_common.batches(train, BATCH, args)]
        mnist_common.plot_losses({"nnf_trainer": losses, "PyTorch": eager_losses}, args.plot)
    mnist_common.report_accuracy(model, MLP(), test, args.save)


if __name__ == "__main__":
    main()
