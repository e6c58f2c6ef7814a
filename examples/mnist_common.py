"""What the two MNIST examples share: their options, the order of batches, and the closing report."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import digits
import torch
from digits import Digits
from torch import nn
from tqdm import tqdm

Batch = tuple[torch.Tensor, torch.Tensor]
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def argument_parser(description: str, *, epochs: int, lr: float, save: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--steps", type=int, help="stop after this many steps")
    parser.add_argument("--lr", type=float, default=lr, help="the learning rate")
    parser.add_argument("--engine", choices=["native", "reference", "onnxruntime"], default="native")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, default=save, help="where the state_dict goes")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="train in PyTorch too, and draw both losses")
    digits.add_arguments(parser)
    return parser


def batches(train: Digits, size: int, args: argparse.Namespace) -> Iterator[Batch]:
    """Whole batches under a progress bar, in the same shuffled order on every call."""
    generator = torch.Generator().manual_seed(0)
    count = len(train.labels)
    epochs = [torch.randperm(count, generator=generator)[: count - count % size] for _ in range(args.epochs)]
    for rows in tqdm(torch.cat(epochs).split(size)[: args.steps], unit="step", leave=False, disable=None):
        yield train.images[rows].to(args.device), train.labels[rows].to(args.device)


def pytorch_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def report_time(seconds: list[float]) -> None:
    print(f"first step: {seconds[0]:.2f} s; time per step: {1000 * statistics.median(seconds):.3f} ms")


def plot_losses(curves: Mapping[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (label, losses), style in zip(curves.items(), ("-", "--")):
        window = max(len(losses) // 100, 1)
        means = torch.tensor(losses).unfold(0, window, window).mean(1)
        axes.plot(range(window, len(losses) + 1, window), means, style, label=label)
    axes.set(xlabel="step", ylabel=f"training loss (mean of {window})", yscale="log")
    axes.legend()
    figure.savefig(path, dpi=150)
    print(f"loss curves: {path}")


def report_accuracy(trained: nn.Module, fresh: nn.Module, test: Digits, path: Path) -> None:
    """Saves the weights, and scores a new module that loads them."""
    torch.save(trained.state_dict(), path)
    fresh.load_state_dict(torch.load(path, map_location="cpu"))
    print(f"weights: {path}")
    with torch.no_grad():
        guesses = torch.cat([fresh.eval()(images).argmax(1) for images in test.images.split(500)])
    print(f"accuracy: {(guesses == test.labels).float().mean():.1%}")
