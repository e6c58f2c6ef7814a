"""Runs the CUDA back end with no GPU, on CPU tensors, and compiles its kernels for real chips."""

import collections
import contextlib
import functools
import re
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import triton
from emulator_kernels import interpret
from emulator_runtime import LARGEST_PAGEABLE_COPY, Runtime, poisoned
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from nnf_trainer import pipeline
from nnf_trainer.backends import cuda
from nnf_trainer.backends.cuda import gpu, runner
from nnf_trainer.backends.cuda.executable import CapturedStep
from nnf_trainer.backends.cuda.planning import Plan
from nnf_trainer.guards.facts import Unpatched
from nnf_trainer.support.private.objects import dict_version

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# What one block may have, by compute capability.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
MOST_SPILLED = 256  # bytes a thread
DEFAULT_PLAN = Plan()


def build(graph, options, plan=DEFAULT_PLAN, emulator=None):
    """The CUDA back end, on a real GPU if the options name one. With `plan=None` it times its plans."""
    device = gpu.shared_gpu(options.device) if options.device.type == "cuda" else emulator or Emulator()
    return CapturedStep(graph, options, device, plan)


@contextlib.contextmanager
def cuda_back_end(plan=DEFAULT_PLAN, emulator=None):
    """Inside, every Trainer compiles for CUDA. Gives the executables that were built. Use `DEVICE`."""
    built, emulator = [], emulator or Emulator()

    def recording(graph, options):
        built.append(build(graph, options, plan, emulator))
        return built[-1]

    with mock.patch.dict(pipeline.BACKENDS, cpu="cuda"), mock.patch.object(cuda, "build", recording):
        yield built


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


def _adopt_any_patch(fact):
    fact.value = dict_version(fact.owner)
    return True


class Emulator(gpu.Gpu):
    """A `Gpu` whose memory is the CPU's. New memory is filled with NaN."""

    def __init__(self):
        self.runtime = Runtime()
        super().__init__(torch.device("cpu"), self.runtime)
        self.launches = 0
        self._loaded, self._is_interpreting = set(), False

    @property
    def captures(self):
        return self.runtime.counts["captures"]

    @contextlib.contextmanager
    def counting(self):
        """Gives the captures and waits inside. To read a tensor from Python counts as a wait."""
        counts, before = collections.Counter(), self.runtime.counts.copy()

        def counted(read):
            def method(tensor, *arguments):
                if type(tensor) is torch.Tensor and not self._is_interpreting:
                    self.runtime.wait(read.__name__)
                return read(tensor, *arguments)

            return method

        with contextlib.ExitStack() as patches:
            for name in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__"):
                patches.enter_context(
                    mock.patch.object(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
                )
            # A guard would take these patches for the user's, and have the objective traced again.
            patches.enter_context(mock.patch.object(Unpatched, "renew", _adopt_any_patch))
            yield counts
        counts.update(self.runtime.counts - before)

    def compile(self, kernels):
        pass

    def launch(self, kernel, programs, warps, arguments):
        variant = kernel, tuple(x.numel() > 1 and x.data_ptr() % 16 > 0 for x in arguments[1:])
        if variant not in self._loaded:
            self.runtime.refuse_in_capture("loading a kernel")
            self._loaded.add(variant)
        run = functools.partial(self._interpret, kernel, programs)
        with _disable_current_modes():
            if self.runtime.capturing:
                self.runtime.capturing.record(run, arguments, {})
            else:
                run(*arguments)

    def _interpret(self, kernel, programs, *arguments):
        self.launches += 1
        with mock.patch.object(self, "_is_interpreting", True):
            interpret(kernel, programs, arguments)

    def mark_used(self, memory):
        pass

    def empty(self, size, dtype):
        return poisoned(size, dtype)

    def pinned(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        self.runtime.pinned.add(tensor.untyped_storage())
        return tensor

    def upload(self, target, source):
        """Every batch is taken to come from the host."""
        with _Uploading(self.runtime, target):
            super().upload(target, source)

    def seconds(self, work, count):
        self.runtime.wait("timing")
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


class _Uploading(TorchDispatchMode):
    def __init__(self, runtime, target):
        super().__init__()
        self._runtime, self._target = runtime, target

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.copy_.default and args[0] is self._target:
            _, source, *non_blocking = args
            is_pinned = source.untyped_storage() in self._runtime.pinned
            if not any(non_blocking) or not (is_pinned or source.nbytes <= LARGEST_PAGEABLE_COPY):
                self._runtime.wait("a copy from pageable memory")
        return op(*args, **kwargs or {})
