"""The wait for the first step, against torch.compile's."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .first_step import in_new_process
from .timing import duration, print_table

PEER_MODELS = ("mlp_b5", "lstm_small", "char_gpt")  # torch.compile takes minutes on some of the others
_ANOTHER_MODEL = "tabular_adam"


def _first_step(contender: str, name: str, caches: str) -> float:
    return in_new_process(contender, name, caches).seconds


def against_torch_compile(names: Sequence[str]) -> None:
    """torch.compile probes the processor and precompiles its headers once on each machine."""

    def rows(folder: Path) -> Iterator[list[str]]:
        caches, after_set_up = folder / "caches", folder / "after set-up"
        caches.mkdir()
        unprepared = _first_step("torch_compile", _ANOTHER_MODEL, str(caches))
        shutil.copytree(caches, after_set_up)
        yield [f"{_ANOTHER_MODEL}, with the set-up", duration(unprepared), "", "", "", ""]
        for name in names:
            with tempfile.TemporaryDirectory() as empty:
                backend = _first_step("our_backend", name, empty)
            shutil.rmtree(caches)
            shutil.copytree(after_set_up, caches)
            order = ("torch_compile", "ours", "torch_compile", "ours")
            peer, cold, warm_peer, warm = (_first_step(contender, name, str(caches)) for contender in order)
            yield [
                name,
                duration(peer),
                _sooner(cold, peer),
                _sooner(backend, peer),
                duration(warm_peer),
                _sooner(warm, warm_peer),
            ]

    header = [
        "model",
        "torch.compile, new model",
        "Trainer",
        "back end",
        "torch.compile, warm cache",
        "Trainer",
    ]
    with tempfile.TemporaryDirectory() as folder:
        print_table("The first step, against torch.compile", header, rows(Path(folder)))


def _sooner(ours: float, peer: float) -> str:
    return f"{duration(ours)} ({peer / ours:.1f}x sooner)"
