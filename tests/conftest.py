import os
import signal

import pytest
import torch
import torch.utils.checkpoint

from nnf_trainer.jit import account

CHECKPOINT, MANUAL_SEED = torch.utils.checkpoint.checkpoint, torch.manual_seed


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps compiled code out of the user's cache, unless NNF_TRAINER_CACHE already names a folder."""
    with pytest.MonkeyPatch.context() as patch:
        if "NNF_TRAINER_CACHE" not in os.environ:
            patch.setenv("NNF_TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unpatched():
    """For the whole process, torch.compile turns validation off, and onnxruntime wraps two functions."""
    torch.utils.checkpoint.checkpoint, torch.manual_seed = CHECKPOINT, MANUAL_SEED
    torch.distributions.Distribution.set_default_validate_args(True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `python tests/pretend_gpu -m pytest`")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(autouse=True)
def fresh_account(monkeypatch):
    """Each test has the budget of a new process."""
    monkeypatch.setattr(account, "ACCOUNT", account.Account())
