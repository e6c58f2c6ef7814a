"""Trains four stacked cells that read each MNIST digit row by row, in a plain Python loop."""

import argparse
import copy
import json
import time

import digits
import mnist_common
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from nnf_trainer import Trainer

BATCH, LAYERS, WIDTH = 64, 4, 256


class TanhCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_input = nn.Linear(WIDTH, WIDTH, bias=False)
        self.from_state = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        return torch.tanh(self.from_input(x) + self.from_state(h)), c


class LSTMCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_input = nn.Linear(WIDTH, 4 * WIDTH)
        self.from_state = nn.Linear(WIDTH, 4 * WIDTH, bias=False)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        write, keep, new, show = (self.from_input(x) + self.from_state(h)).chunk(4, dim=1)
        c = torch.sigmoid(keep + 1) * c + torch.sigmoid(write) * torch.tanh(new)
        return torch.sigmoid(show) * torch.tanh(c), c


CELLS = {"tanh": TanhCell, "lstm": LSTMCell}


class RowReader(nn.Module):
    def __init__(self, cell: type[nn.Module]) -> None:
        super().__init__()
        self.embed = nn.Linear(28, WIDTH, bias=False)
        self.cells = nn.ModuleList(cell() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        rows = self.embed(images.flatten(1, 2).transpose(0, 1))
        state = [(torch.zeros_like(rows[0]),) * 2 for _ in self.cells]
        for x in rows:
            for depth, cell in enumerate(self.cells):
                state[depth] = cell(x, *state[depth])
                x = state[depth][0]
        return F.log_softmax(self.head(x), dim=1)


def make_trainer(model: nn.Module, args: argparse.Namespace) -> Trainer:
    codegen_flags = {
        "autodiff": True,
        "training_mode": True,
        "extern_result_memory": True,
        "training_optimizer": json.dumps({"optimizer": "AdamW", "learning_rate": args.lr}),
        "kernel_fusion_level": 3,  # pointwise work joins the matmul that feeds it
        "blockfusion_level": 1,  # the unrolled time steps become a loop again
    }
    return Trainer(model, F.nll_loss, args.device, codegen_flags, engine=args.engine)


def fit(model: nn.Module, backend: str, train: digits.Digits, args: argparse.Namespace) -> list[float]:
    """Trains with a rate that falls to zero, and returns each step's loss."""
    if backend == "nnf":
        step = make_trainer(model, args)
        optimizer = step.optimizer
    else:
        optimizer = torch.optim.AdamW(model.to(args.device).parameters(), args.lr)
        step = mnist_common.pytorch_step(torch.compile(model) if backend == "compile" else model, optimizer)
    steps = args.epochs * (len(train.labels) // BATCH)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    losses, seconds = [], []
    for images, labels in mnist_common.batches(train, BATCH, args):
        start = time.perf_counter()
        losses.append(step(images, labels).item())
        seconds.append(time.perf_counter() - start)
        scheduler.step()
        if len(losses) % 50 == 1:
            tqdm.write(f"step {len(losses) - 1:5}  {backend} loss {losses[-1]:.4f}")
    mnist_common.report_time(seconds)
    return losses


def main() -> None:
    parser = mnist_common.argument_parser(__doc__, epochs=7, lr=5e-4, save="mnist_rnn.pt")
    parser.add_argument("--backend", choices=["nnf", "pytorch", "compile"], default="nnf")
    parser.add_argument("--cell", choices=list(CELLS), default="tanh")
    args = parser.parse_args()
    train, test = digits.load(args)
    torch.manual_seed(0)
    model = RowReader(CELLS[args.cell])
    baseline = copy.deepcopy(model)
    losses = fit(model, args.backend, train, args)
    if args.plot:
        mnist_common.plot_losses(
            {args.backend: losses, "PyTorch": fit(baseline, "pytorch", train, args)}, args.plot
        )
    mnist_common.report_accuracy(model, RowReader(CELLS[args.cell]), test, args.save)


if __name__ == "__main__":
    main()
