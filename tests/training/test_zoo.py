"""Every architecture of the zoo trains through a strict Trainer as it does in eager PyTorch."""

import pytest
import torch
import zoo
from helpers import SeededTwins, compilations
from test_models import gentle

from nnf_trainer import Trainer, UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


# Their reversible layers seed torch's generator from the operating system at every step.
REFUSED = ("causal/reformer", "masked/reformer")


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    model, batch = zoo.build(name)
    with pytest.raises(UnsupportedError, match="random state"):
        Trainer(model, strict=True)(**batch)


@pytest.mark.parametrize("name", [name for name in zoo.names(*zoo.TASKS) if name not in REFUSED])
def test_language_model(name):
    """The second batch has other tokens and other padding, and verification does not see it."""
    model, batch = zoo.build(name)
    twins = SeededTwins(model, optimizer=gentle, rtol=1e-3, atol=1e-4)
    if "big_bird" in name or "bigbird" in name:
        twins.twin(**batch)  # its first call makes layers, whose draws would shift those of dropout
    twins.step(**batch)
    twins.step(**batch | zoo.text_batch((zoo.LENGTH - 5, zoo.LENGTH)))


@pytest.mark.parametrize("name", zoo.names("timm", "torchvision"))
def test_vision_model(name):
    """Interpreted, as their C++ would take hours. In double precision, for batch norm over two samples."""
    model, batch = zoo.build(name)
    twins = SeededTwins(model.double(), optimizer=gentle, engine="reference", verify=False)
    twins.step(images=batch["images"].to(torch.float64), labels=batch["labels"])


@pytest.mark.parametrize("name", ["causal/mixtral", "causal/qwen3_moe", "causal/gpt_oss"])
def test_a_mixture_of_experts_takes_a_range_of_lengths(name):
    twins = SeededTwins(zoo.build(name)[0], optimizer=gentle, engine="reference", rtol=1e-3, atol=1e-4)
    for length in (17, 19, 23, 21):
        twins.step(**zoo.text_batch((length, 9)))
    assert compilations(twins.trainer) == 2
