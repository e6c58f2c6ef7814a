"""Every architecture of the zoo trains through a strict Trainer as it does in eager PyTorch."""

import pytest
import torch
import zoo
from helpers import SeededTwins
from test_models import gentle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", zoo.names(*zoo.TASKS))
def test_language_model(name):
    """The second batch has other tokens and other padding, and verification does not see it."""
    model, batch = zoo.build(name)
    twins = SeededTwins(model, optimizer=gentle, rtol=1e-3, atol=1e-4)
    twins.step(**batch)
    twins.step(**batch | zoo.text_batch((zoo.LENGTH - 5, zoo.LENGTH)))


@pytest.mark.parametrize("name", zoo.names("timm", "torchvision"))
def test_vision_model(name):
    """Interpreted, as their C++ would take hours. In double precision, for batch norm over two samples."""
    model, batch = zoo.build(name)
    twins = SeededTwins(model.double(), optimizer=gentle, engine="reference", verify=False)
    twins.step(images=batch["images"].to(torch.float64), labels=batch["labels"])
