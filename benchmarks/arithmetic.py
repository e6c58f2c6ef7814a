"""How near a step comes to the processor's limit, and how much of our lead is only MKL's slowness."""

import ctypes
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nnf_trainer.backends.cpu.compiler import find_compiler

from .contenders import AGAINST_EAGER, OURS, prepared
from .field import MODELS
from .timing import Step, duration, print_table, race
from .torch_steps import eager, eager_fused
from .workloads import Workload

DENSE = ("char_gpt", "vit_tiny", "resnet50", "unet")
MOSTLY_MATMULS = ("mlp_b256", "rnn", "char_gpt", "vit_tiny", "minilm", "llama_lora")
_SUMS, _TURNS = 12, 5_000_000  # so many independent sums hide the latency of a multiply-add
_BUSY_LOOP = """
#include "vector.h"
extern "C" __attribute__((visibility("default"))) float busy(float x) {
  using namespace nnf;
  vec<f32, LANES> sums[SUMS], factor = splat<LANES>(x), total = {};
  UNROLL for (int i = 0; i < SUMS; i++) sums[i] = factor + f32(i);
  for (int turn = 0; turn < TURNS; turn++)
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = in_register(fma(factor, factor, sums[i]));
  UNROLL for (int i = 0; i < SUMS; i++) total += sums[i];
  return total[0];
}
"""
_LARGE_PRODUCT = 1 << 21  # multiply-adds, beside which the way through Python is short


def _nothing_but_multiply_adds() -> tuple[Step, int]:
    """A step that keeps every thread's registers busy, and how many it makes."""
    compiler, threads = find_compiler(), torch.get_num_threads()
    sizes = {"LANES": compiler.machine(1).vector_bytes // 4, "SUMS": _SUMS, "TURNS": _TURNS}
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "busy.so"
        compiler.build("".join(f"#define {name} {x}\n" for name, x in sizes.items()) + _BUSY_LOOP, library)
        busy = ctypes.CDLL(str(library)).busy
    pool, arguments = ThreadPoolExecutor(threads), [ctypes.c_float(1)] * threads
    return lambda: list(pool.map(busy, arguments)), threads * sizes["LANES"] * _SUMS * _TURNS


def _eagers_multiply_adds(workload: Workload) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        eager(workload)()
    return counter.get_total_flops() // 2


def share_of_peak(names: Sequence[str], rounds: int) -> None:
    busy, at_peak = _nothing_but_multiply_adds()

    def row(name: str) -> list[str]:
        work = _eagers_multiply_adds(MODELS[name]())
        result = race({**prepared(MODELS[name], AGAINST_EAGER), "peak": busy}, rounds)
        peak = at_peak / result.seconds("peak")
        shares = (f"{work / result.seconds(x) / peak:.0%}" for x in (result.eager, OURS))
        return [name, f"{work / 1e9:.1f}", f"{peak / 1e9:.0f}", duration(result.seconds(OURS)), *shares]

    header = ["model", "billions in a step", "peak, billions a second", "our step", "eager's share", "ours"]
    print_table("Multiply-adds as eager counts them, against the peak", header, map(row, names))


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if (
        a.dtype != torch.float32
        or a.numel() * b.shape[1] < _LARGE_PRODUCT
        or (bias is not None and bias.dim() != 1)
    ):
        return None
    if not a.is_contiguous() and b.numel() < a.numel():  # oneDNN would copy `a`, so it gets the smaller one
        return None if bias is not None else _product(b.T.contiguous(), a.T).T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


def _mm(a: Tensor, b: Tensor) -> Tensor:
    result = _product(a, b)
    return torch.mm(a, b, out=a.new_empty(0)) if result is None else result


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    result = None if factors else _product(a, b, bias)
    return torch.addmm(bias, a, b, **factors, out=a.new_empty(0)) if result is None else result


def _with_onednn(workload: Workload) -> Step:
    """Eager PyTorch, whose large products go to oneDNN."""
    step = eager_fused(workload)

    def overridden() -> object:
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
            return step()

    return overridden


def without_mkl(names: Sequence[str], rounds: int) -> None:
    def row(name: str) -> list[str]:
        result = race(prepared(MODELS[name], {**AGAINST_EAGER, "oneDNN": _with_onednn}), rounds)
        ours, theirs = result.speedup(OURS), result.speedup("oneDNN")
        return [name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / max(theirs, 1):.2f}"]

    header = ["model", "ours over eager", "eager with oneDNN over eager", "ours over the faster of those"]
    print_table("With eager's large products sent to oneDNN, in place of MKL", header, map(row, names))
