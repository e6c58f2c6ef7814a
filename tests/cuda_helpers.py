"""For tests of the CUDA back end, which run on a real GPU or under `pretend_gpu`."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pretend_gpu
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from nnf_trainer.backends import cuda
from nnf_trainer.backends.cuda import gpu, runner
from nnf_trainer.backends.cuda.executable import CudaStep
from nnf_trainer.backends.cuda.planning import Plan

CUDA = torch.device("cuda:0")
# What one block may have, by compute capability.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
MOST_SPILLED = 256  # bytes a thread
DEFAULT_PLAN = Plan()

counts_calls = pytest.mark.skipif(not pretend_gpu.IS_ACTIVE, reason="only the pretend GPU counts calls")


def build(graph, options, plan=DEFAULT_PLAN):
    """With `plan=None` it chooses its own."""
    return CudaStep(graph, options, gpu.shared_gpu(options.device), plan)


@contextlib.contextmanager
def cuda_back_end(plan=DEFAULT_PLAN):
    """Inside, every program has this plan, and shares no memory with earlier ones. Gives the executables."""
    built = []

    def recording(graph, options):
        built.append(build(graph, options, plan))
        return built[-1]

    with mock.patch.object(cuda, "build", recording), mock.patch.dict(gpu._shared, clear=True):
        yield built


def to_cuda(tensors):
    return [x.to(CUDA) for x in tensors]


class _BuiltError(BaseException):
    """Carries a graph out of a Trainer."""


def graph_for_cuda(trainer, batches):
    """The graph and options for the last batch. The others show the Trainer which sizes change."""

    def stop(graph, options):
        raise _BuiltError(cuda.rewrites.with_deferred_checks(graph, options), options)

    with mock.patch.object(cuda, "build", stop):
        for batch in batches:
            with pytest.raises(_BuiltError) as caught:
                trainer(*batch)
    return caught.value.args


def pretending(capability):
    """Inside, Triton compiles for that chip."""
    chip = mock.Mock()
    chip.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    return mock.patch.object(driver, "_active", chip)


def compile_for(layout, capability):
    """Builds each kernel's cubin as the back end would on that chip, and checks that it fits."""
    with tempfile.TemporaryDirectory() as folder, pretending(capability):
        kernels = runner.load_kernels(layout, None, Path(folder))
        binaries = gpu.compile_kernels(runner.signatures(layout, kernels))
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY[capability], binary.name
        assert spilled_bytes(binary) <= MOST_SPILLED, binary.name
    return binaries


def spilled_bytes(binary):
    """The size of a thread's stack, which holds the values that do not fit in its registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))
