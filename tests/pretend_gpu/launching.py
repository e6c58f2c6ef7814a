"""Gives values to our Triton kernels, from Triton's interpreter."""

import ctypes
import functools
import os
import weakref

import torch

from nnf_trainer.backends.cuda.gpu import Gpu

from . import driver
from .interpreting import interpret

_loaded = weakref.WeakKeyDictionary()  # for each kernel, the alignments that Triton would have compiled


def _pretend_to_launch(gpu, kernel, programs, warps, arguments):
    """In place of Triton's launcher, whose compiler takes a third of a second for each kernel."""
    assert all(x.is_cuda for x in arguments[1:]), "a kernel is given a CPU tensor"
    alignments = tuple(x.numel() > 1 and x.data_ptr() % 16 > 0 for x in arguments[1:])
    if alignments not in _loaded.setdefault(kernel.fn, set()):
        driver.refuse_in_capture("loading a kernel")
        _loaded[kernel.fn].add(alignments)
    driver.count("Triton kernels")


def _with_values(launch):
    def launch_and_interpret(gpu, kernel, programs, warps, arguments):
        launch(gpu, kernel, programs, warps, arguments)
        if not driver.skips_values():
            with driver.unobserved():
                aliases = [arguments[0], *map(driver.on_host, arguments[1:])]
            driver.enqueue(functools.partial(interpret, kernel, programs, aliases))

    return launch_and_interpret


def _poisoned(empty):
    def filled_with_nan(gpu, size, dtype):
        tensor = empty(gpu, size, dtype)
        if not driver.skips_values():
            byte = 1 if dtype == torch.bool else 255
            driver.enqueue(functools.partial(ctypes.memset, tensor.data_ptr(), byte, tensor.nbytes))
        return tensor

    return filled_with_nan


def _raising_errors(replay):
    def replay_and_raise(graph):
        replay(graph)
        driver.raise_errors_of_replays()

    return replay_and_raise


def install():
    if not os.environ["PRETEND_GPU_RUNS_TRITON"]:
        Gpu.launch, Gpu.compile = _pretend_to_launch, lambda gpu, kernels: None
    Gpu.launch, Gpu.empty = _with_values(Gpu.launch), _poisoned(Gpu.empty)
    torch.cuda.CUDAGraph.replay = _raising_errors(torch.cuda.CUDAGraph.replay)
