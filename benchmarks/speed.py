"""Step times: the workloads against every peer, then other sizes and a busy machine against eager."""

import dataclasses
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from nnf_trainer import Trainer

from .ada_belief import AdaBelief
from .contenders import AGAINST_EAGER, ALL, OURS, WHOLE, Contender, ours, peers_for, prepared, whole_step
from .field import MODELS
from .timing import Race, duration, print_table, race
from .workloads import WORKLOADS, Workload

PEERS = [name for name in ALL if not name.startswith("eager") and name != OURS]
_LONGEST_BUSY_SECONDS = 600


def workloads(names: Sequence[str], rounds: int, chart: Path | None, with_peers: bool) -> None:
    races: dict[str, Race] = {}

    def rows() -> Iterator[list[str]]:
        for name in names:
            result = races[name] = race(
                prepared(MODELS[name], peers_for(name) if with_peers else AGAINST_EAGER), rounds
            )
            speedups = [f"{result.speedup(x):.2f}" if x in result.rounds else "" for x in (OURS, *PEERS)]
            yield [name, duration(result.seconds(result.eager)), duration(result.seconds(OURS)), *speedups]

    print_table("Speed over eager", ["workload", "eager step", "our step", OURS, *PEERS], rows())
    if chart and with_peers:
        _draw(races, chart)


def _draw(races: Mapping[str, Race], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12.5, 7), layout="constrained")
    halves = [[name for name in races if (name in WORKLOADS) == is_small] for is_small in (False, True)]
    for axes, names in zip(figure.subplots(2, sharey=True), halves):
        for slot, peer in enumerate([OURS, *PEERS]):
            _draw_bars(axes, peer, slot, [races[name] for name in names])
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(yscale="log", ylabel="speed over eager PyTorch")
        axes.set_xticks(range(len(names)), names, fontsize=8)
        ticks = [0.5, 1, 2, 5, 10, 20, 50]
        axes.set_yticks(ticks, [f"{tick}x" for tick in ticks])
        axes.use_sticky_edges = False
        axes.margins(y=0.08)
        axes.minorticks_off()
    figure.axes[-1].legend(frameon=False)
    figure.suptitle(f"Training step on {torch.get_num_threads()} CPU cores")
    figure.savefig(path, dpi=100)


def _draw_bars(axes: Any, contender: str, slot: int, races: Sequence[Race]) -> None:
    found = {}
    for position, result in enumerate(races):
        if contender in result.rounds:
            entrants = [name for name in (OURS, *PEERS) if name in result.rounds]
            offset = entrants.index(contender) - (len(entrants) - 1) / 2
            found[position + 0.17 * offset] = result.speedup(contender)
    heights, alpha = [x - 1 for x in found.values()], 1 if contender == OURS else 0.6
    bars = axes.bar(list(found), heights, 0.16, bottom=1, label=contender, color=f"C{slot}", alpha=alpha)
    axes.bar_label(bars, [f"{x:.1f}" for x in found.values()], fontsize=7, padding=1)


def _against_eager(build: Callable[[], Workload], rounds: int) -> Race:
    return race(prepared(build, AGAINST_EAGER), rounds)


def _classifier(model: Callable[[], nn.Module], *shape: int) -> Workload:
    torch.manual_seed(0)
    net = model()
    batch = (torch.randn(shape), torch.randint(10, shape[:1]))
    return Workload(net, F.cross_entropy, torch.optim.SGD(net.parameters(), lr=0.001), batch)


def square_mlp(width: int, hidden_layers: int = 2) -> nn.Module:
    hidden = [layer for _ in range(hidden_layers) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def sweep(rounds: int) -> None:
    batches = (1, 16, 256, 4096)

    def speedup(width: int, batch: int) -> str:
        build = functools.partial(_classifier, functools.partial(square_mlp, width), batch, width)
        return f"{_against_eager(build, rounds).speedup(OURS):.2f}"

    rows = (
        [str(width), *(speedup(width, batch) for batch in batches)] for width in (32, 128, 512, 2048, 4096)
    )
    print_table(
        "Speed over eager of an MLP with two hidden layers", ["width", *(f"batch {n}" for n in batches)], rows
    )


def under_autocast(names: Sequence[str], rounds: int) -> None:
    def casting(contender: Contender) -> Contender:
        return lambda w: contender(dataclasses.replace(w, model=_Casting(w.model)))

    def row(name: str) -> list[str]:
        contenders = {label: casting(contender) for label, contender in AGAINST_EAGER.items()}
        result = race(prepared(MODELS[name], {**contenders, "float32": ours}, tolerance=0.1), rounds)
        speeds = result.speedup(OURS), result.speedup(OURS) / result.speedup("float32")
        return [name, duration(result.seconds(result.eager)), *(f"{x:.2f}" for x in speeds)]

    header = ["workload", "eager step", "speed over eager", "speed over our float32"]
    print_table("Under bfloat16 autocast", header, map(row, names))


class _Casting(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(*batch).float()


def optimizers(rounds: int) -> None:
    """Those that have no rule of ours, whose own `step` is traced."""
    import lion_pytorch
    import schedulefree
    import timm.optim

    optim = torch.optim
    kinds = [optim.Adadelta, optim.Adafactor, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop]

    def build(kind: type) -> Workload:
        workload = MODELS["tabular_adam"]()
        optimizer = kind(workload.model.parameters())
        getattr(optimizer, "train", lambda: None)()
        return Workload(workload.model, workload.loss, optimizer, workload.batch)

    def row(kind: type) -> list[str]:
        contenders = {name: AGAINST_EAGER[name] for name in ("eager", OURS)}
        result = race(prepared(functools.partial(build, kind), contenders | {WHOLE: whole_step}), rounds)
        speeds = [f"{result.speedup(name):.1f}" for name in (OURS, WHOLE)]
        return [kind.__name__, duration(result.seconds("eager")), *speeds]

    kinds += [lion_pytorch.Lion, timm.optim.Lamb, schedulefree.AdamWScheduleFree, AdaBelief]
    header = ["optimizer", "eager", OURS, WHOLE]
    print_table("tabular_adam's model with other optimizers, as speed over eager", header, map(row, kinds))


class LibraryLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, width, num_layers=2, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def lstm(rounds: int) -> None:
    def row(width: int, batch: int) -> list[str]:
        result = _against_eager(lambda: _classifier(lambda: LibraryLSTM(width), batch, 28, 28), rounds)
        return [str(width), str(batch), duration(result.seconds(result.eager)), f"{result.speedup(OURS):.2f}"]

    rows = (row(*size) for size in [(32, 16), (128, 1), (128, 64), (512, 8), (512, 64)])
    print_table("nn.LSTM, against oneDNN's", ["width", "batch", "eager step", "speed over eager"], rows)


def _decode_forever() -> None:
    """Stands in for a loader worker that never catches up."""
    torch.set_num_threads(1)
    stop = time.monotonic() + _LONGEST_BUSY_SECONDS
    while time.monotonic() < stop:
        torch.rand(3, 224, 224).flip(2).mul(2).sum()


def busy(names: Sequence[str], rounds: int) -> None:
    def row(name: str) -> list[str]:
        steps = prepared(MODELS[name], AGAINST_EAGER)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for _ in range(2):
                pool.apply_async(_decode_forever)
            result = race(steps, rounds, seconds=0.3)
        times = [duration(result.seconds(x)) for x in (result.eager, OURS)]
        return [name, *times, f"{result.speedup(OURS):.2f}"]

    print_table(
        "Beside two busy workers", ["workload", "eager step", "our step", "speed over eager"], map(row, names)
    )


def fit(rounds: int) -> None:
    w = WORKLOADS["tabular_adam"]()
    trainer = Trainer(w.model, w.loss, optimizer=w.optimizer, strict=True)
    data, (x, y) = (torch.randn(64_000, 17), torch.randn(64_000, 6)), w.batch
    steps = {
        "fit": lambda: trainer.fit(data, batch_size=64, progress=False),
        "1,000 bare calls": lambda: [trainer(x, y) for _ in range(1000)],
    }
    result = race(steps, rounds)
    print_table(
        "A shuffled epoch of tabular_adam", list(steps), [[duration(result.seconds(name)) for name in steps]]
    )
