"""PyTorch's own operator samples, traced on fake CUDA tensors, against eager PyTorch on the CPU."""

import random
import re

import pytest
import torch
from fake_cuda import on_cuda_and_in_eager
from test_opinfo import OPS, REFUSED, SKIPPED, assert_near, listed, supporting

from nnf_trainer.errors import UnsupportedError
from nnf_trainer.support import trees

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NEEDS_A_GPU = r"Found no NVIDIA driver|Could not run 'aten::cudnn_\w+' with arguments from the 'CPU'"


def check_sample(function, sample):
    leaves, structure = trees.flatten((sample.input, sample.args, sample.kwargs))
    positions = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    if any(leaves[i].layout != torch.strided for i in positions):
        raise UnsupportedError("a sparse sample")

    def run(tensors, device):
        moved = dict(zip(positions, tensors))
        first, args, kwargs = trees.unflatten(structure, [moved.get(i, x) for i, x in enumerate(leaves)])
        return function(first, *args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))

    tensors = [leaves[i].detach().contiguous().requires_grad_(leaves[i].requires_grad) for i in positions]
    (results, gradients), (expected, slopes) = on_cuda_and_in_eager(run, tensors)
    assert gradients.keys() == slopes.keys()
    pairs = zip([*results, *map(gradients.get, slopes)], [*expected, *slopes.values()], strict=True)
    for got, wanted in pairs:
        assert_near(got, wanted, 1e-7)


@pytest.mark.parametrize("name", supporting(torch.float64))
def test_every_operator_on_cuda(name):
    info = OPS[name]
    if reason := listed(name, SKIPPED):
        pytest.skip(reason)
    if name == "as_strided.partial_views":
        pytest.skip("it reads memory outside its operand, which a move to the device leaves behind")
    if torch.float64 not in info.supported_dtypes("cuda"):
        pytest.skip("CUDA has no such kernel")
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
    for sample in random.Random(0).sample(samples, min(2, len(samples))):
        try:
            check_sample(info.op, sample)
        except UnsupportedError:
            if not listed(name, REFUSED):
                raise
            pytest.skip(listed(name, REFUSED))
        except RuntimeError as error:
            if not re.search(NEEDS_A_GPU, str(error)):
                raise
            pytest.skip("it needs a real CUDA kernel, or real numbers on the device")
