"""Places where torch's own Python code reads a tensor's value, and the trace can answer without it."""

from types import FrameType
from typing import NamedTuple


class Answer(NamedTuple):
    truth: bool
    error: type[Exception] | None  # what the program raises should the answer be wrong, if that matters


_ANSWERS = {
    "Distribution.__init__": Answer(True, ValueError),
    "Distribution._validate_sample": Answer(True, ValueError),
    "gaussian_nll_loss": Answer(False, ValueError),
    "check_min_max_valid": Answer(False, AssertionError),
    "_detect_is_causal_mask": Answer(False, None),  # the mask is then applied as any other
}


def _place(frame: FrameType) -> str:
    return frame.f_code.co_qualname if frame.f_globals.get("__name__", "").startswith("torch.") else ""


def answer(frame: FrameType) -> Answer | None:
    return _ANSWERS.get(_place(frame))


def complaint(frame: FrameType) -> str:
    """The message for a wrong answer."""
    variables = frame.f_locals
    owner = type(variables["self"]).__name__ if "self" in variables else frame.f_code.co_name
    subject = f"parameter {variables['param']}" if "param" in variables else "value"
    return f"{owner} was given an invalid {subject}"


def is_flattening_weights(frame: FrameType) -> bool:
    """Whether a recurrent layer asks for addresses here, before it packs its weights for cuDNN."""
    return _place(frame).startswith("RNNBase.flatten_parameters")


def is_converting_module(frame: FrameType) -> bool:
    """Whether `Module.to` asks for a `.grad` here. A step compiles only if it has nothing to convert."""
    return _place(frame) == "Module._apply"


def is_round_trip(frame: FrameType) -> bool:
    """Whether a number that is read here goes straight on to `torch.tensor` or `F.batch_norm`."""
    return _place(frame) in ("UniformQuantizationObserverBase._calculate_qparams", "_BatchNorm.forward")


def is_clearing_gradients(frame: FrameType) -> bool:
    """Whether `zero_grad` asks for a `.grad` here, which it will set to None unless it is that already."""
    return _place(frame) in ("Optimizer.zero_grad", "Module.zero_grad") and frame.f_locals["set_to_none"]
