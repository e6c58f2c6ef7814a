"""NNFusion's code generation flags: their names, defaults and parsing."""

import ast
import difflib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from .support.notices import warn

IGNORED = frozenset(
    {
        "antares_mode", "attention_fusion", "codegen_debug", "const_folding_backend", "cse", "default_device",
        "enable_all_bert_fusion", "enable_all_subgraph_fusion", "function_codegen", "gelu_fusion",
        "gemm_fusion", "ir_based_fusion", "kernel_cache_path", "kernel_selection", "kernel_tuning_steps",
        "layernorm_fusion", "mem_trace", "num_stream", "reduce_fusion",
    }
)  # fmt: skip
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_RANGES = {"kernels_files_number": (-1, 4096), "kernel_fusion_level": (0, 3), "blockfusion_level": (0, 2)}


@dataclass(frozen=True)
class Flags:
    autodiff: bool = True
    training_mode: bool = True
    extern_result_memory: bool = True
    training_optimizer: Mapping[str, Any] | None = None
    kernels_as_files: bool = True
    kernels_files_number: int = -1  # anything below 1 leaves the number to the back end
    kernel_fusion_level: int = 3
    blockfusion_level: int = 1

    @property
    def source_files(self) -> int | None:
        if not self.kernels_as_files:
            return 1
        return self.kernels_files_number if self.kernels_files_number > 0 else None


def parse_flags(given: Mapping[str, Any] | None) -> Flags:
    if given is None:
        return Flags()
    if not isinstance(given, Mapping):
        raise TypeError(f"codegen_flags must be a dict, not {type(given).__name__}")
    known = [field.name for field in fields(Flags)]
    for name in given:
        if name not in known and name not in IGNORED:
            raise ValueError(
                f"unknown codegen flag {name!r}; did you mean {_nearest(name, [*known, *IGNORED])!r}?"
            )
    flags = Flags(**{name: _parse(name, value) for name, value in given.items() if name in known})
    if flags.autodiff and not flags.training_mode:
        raise ValueError("training_mode=False freezes the weights, so it needs autodiff=False too")
    if ignored := sorted(IGNORED.intersection(given)):
        warn(f"these codegen flags have no effect in nnf_trainer: {', '.join(ignored)}")
    return flags


def require_defaults(flags: Flags, names: Iterable[str], user: str) -> None:
    """For a user of the compiler to whom these flags mean nothing."""
    for name in names:
        if getattr(flags, name) != getattr(Flags(), name):
            raise ValueError(f"the codegen flag {name} is for a Trainer, and not for {user}")


def _nearest(name: Any, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(str(name), choices, n=1, cutoff=0)[0]


def _parse(name: str, value: Any) -> Any:
    if name == "training_optimizer":
        return _parse_optimizer(value)
    text = str(int(value) if isinstance(value, bool) else value).strip().lower()
    if name not in _RANGES:
        if text not in _TRUTHS:
            raise ValueError(f"codegen flag {name} must be true or false, not {value!r}")
        return _TRUTHS[text]
    low, high = _RANGES[name]
    if not text.removeprefix("-").isdecimal() or not low <= int(text) <= high:
        raise ValueError(f"codegen flag {name} must be an integer from {low} to {high}, not {value!r}")
    return int(text)


def _parse_optimizer(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        text = value.strip()
        try:
            value = json.loads(text[1:-1] if text.startswith("'") and text.endswith("'") else text)
        except json.JSONDecodeError as error:
            raise ValueError(f"training_optimizer is not valid JSON ({error}): {text}") from None
    if not isinstance(value, Mapping):
        raise ValueError(f"training_optimizer must be a dict or a JSON object, not {value!r}")
    arguments = {str(key).lower(): item for key, item in value.items()}
    if "learning_rate" in arguments:
        if "lr" in arguments:
            raise ValueError("training_optimizer has both 'learning_rate' and 'lr'")
        arguments["lr"] = arguments.pop("learning_rate")
    return arguments


def _argument(value: Any) -> Any:
    """An optimizer's argument, in which numbers, truth values and pairs may be written as text."""
    if isinstance(value, list | tuple):
        return tuple(map(_argument, value))
    if not isinstance(value, str):
        return value
    try:
        return _argument(ast.literal_eval(value.strip().capitalize()))
    except (ValueError, SyntaxError):  # a name, such as "Adam"
        return value


def make_optimizer(flags: Flags, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    """The optimizer that the `training_optimizer` flag describes."""
    kinds: dict[str, Any] = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
    }
    given = flags.training_optimizer or {}
    arguments = {key: _argument(value) for key, value in given.items()}
    name = str(arguments.pop("optimizer", "SGD"))
    if name.lower() not in kinds:
        nearest = kinds[_nearest(name.lower(), kinds)].__name__
        raise ValueError(f"training_optimizer names an unknown optimizer {name!r}; did you mean {nearest!r}?")
    kind = kinds[name.lower()]
    if kind is torch.optim.SGD:
        arguments.setdefault("lr", 0.01)
    try:
        return kind(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"training_optimizer cannot make {kind.__name__} from {arguments}: {error}"
        ) from None
