"""A pretend H100, under which torch's real allocator, streams and graphs run, and Triton's real launcher.

    python tests/pretend_gpu -m pytest -m cuda
    python tests/pretend_gpu --triton script.py

Values come from the CPU. It shows what a step allocates, copies, captures and waits for. It cannot show
machine code, an order that is missing between streams, cuDNN, NCCL or speed.

| File | Job |
|---|---|
| `__main__.py` | Builds the two libraries, and starts Python with the driver preloaded |
| `driver.cpp`, `driver.py` | CUDA's runtime, its driver and cuBLAS, and their counters |
| `values.cpp`, `operators.py` | Values for ATen's operators |
| `launching.py`, `interpreting.py` | Values for our Triton kernels |
"""

import os

IS_ACTIVE = "PRETEND_GPU" in os.environ

if IS_ACTIVE:
    from .driver import counting, skipping_values
    from .operators import noting_calls

    __all__ = ["counting", "noting_calls", "skipping_values"]
