"""Runs Python with a pretend GPU. With `--triton` first, Triton's compiler and launcher run too.

With `--if-needed` first, a real GPU is used if there is one, and nothing is run if neither is to be had.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent.resolve()
DRIVER = "libcuda.so.1"


def package(name):
    """Its folders, found without the seconds that importing it would take."""
    spec = importlib.util.find_spec(name)
    return list(map(Path, spec.submodule_search_locations)) if spec else []


def cuda_headers():
    """The runtime's are in torch's own CUDA package. Only Triton has the `crt` folder that they include."""
    runtime = [x / "cu13/include" for x in package("nvidia") if (x / "cu13/include/cuda.h").exists()]
    triton = [x / "backends/nvidia/include" for x in package("triton")]
    return [*runtime, *triton] if runtime and triton else []


def compile_library(source, target, *flags):
    command = [*os.environ.get("CXX", "g++").split(), "-std=c++20", "-shared", "-fPIC", HERE / source]
    command += [f"-isystem{folder}" for folder in cuda_headers()]
    subprocess.run([*command, *flags, "-o", target.with_suffix(".part")], check=True)
    target.with_suffix(".part").rename(target)


def built():
    """The folder of the libraries, which are built once for each torch."""
    (torch,) = package("torch")
    sources = [torch / "version.py", *sorted(HERE.glob("*.cpp")), HERE / "driver.h"]
    digest = hashlib.sha256(b"".join(x.read_bytes() for x in sources)).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pretend_gpu", digest)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / DRIVER).exists():
            compile_library("driver.cpp", folder / DRIVER, "-O1", f"-Wl,-soname,{DRIVER}")
        if not (folder / "values.so").exists():
            libraries = [f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
            compile_library("values.cpp", folder / "values.so", f"-isystem{torch / 'include'}", *libraries)
        if not (folder / "libcuda.so").exists():
            (folder / "libcuda.so").symlink_to(DRIVER)
    return folder


def environment(runs_triton):
    folder = built()

    def before(name, *paths):
        return os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))

    return {
        "PRETEND_GPU": str(folder),
        "PRETEND_GPU_RUNS_TRITON": "1" if runs_triton else "",
        "LD_PRELOAD": before("LD_PRELOAD", folder / DRIVER),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": before("PYTHONPATH", HERE / "startup", HERE.parent, HERE.parent.parent),
        "TRITON_LIBCUDA_PATH": str(folder),
    }


def has_real_gpu():
    import torch

    return torch.cuda.is_available()


def main(arguments):
    options = set()
    while arguments and arguments[0] in ("--triton", "--if-needed"):
        options.add(arguments.pop(0))
    if not ("--if-needed" in options and has_real_gpu()):
        if not cuda_headers():
            print("The pretend GPU needs Triton, and a torch that was built for CUDA 13.", file=sys.stderr)
            sys.exit("--if-needed" not in options)
        os.environ |= environment("--triton" in options)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
