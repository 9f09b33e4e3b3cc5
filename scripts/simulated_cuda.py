"""Builds the simulated CUDA runtime, and runs a command under it: python scripts/simulated_cuda.py COMMAND..."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import torch

SOURCES = Path(__file__).resolve().parent.parent / "tests" / "execution" / "transfer" / "simulated"
RUNTIME = ctypes.CDLL(None)
SIMULATED = hasattr(RUNTIME, "simcuda_counter")  # Whether this process runs under it.


def _includes() -> list[Path]:
    nvidia = importlib.util.find_spec("nvidia")
    return [Path(root, "cu13", "include") for root in (nvidia.submodule_search_locations if nvidia else ())]


def lack() -> str | None:
    """Why it cannot run here."""
    if not (torch.version.cuda or "").startswith("13."):
        return f"simulated CUDA needs a torch built for CUDA 13, and this is {torch.__version__}"
    if not any((include / "crt").exists() for include in _includes()):
        return "simulated CUDA needs NVIDIA's headers: pip install nvidia-cuda-crt"
    return None


def build(folder: Path, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Gives that environment, changed to preload it."""
    library = folder / "libcuda.so.1"
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", *(f"-isystem{include}" for include in _includes())]
    subprocess.run(["c++", *flags, *sorted(SOURCES.glob("*.cpp")), "-o", library], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    search = os.pathsep.join(filter(None, [str(folder), environment.get("LD_LIBRARY_PATH")]))
    kept = {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
    return {**kept, "LD_PRELOAD": str(library), "LD_LIBRARY_PATH": search}


def stall(seconds: float, stream: torch.cuda.Stream) -> None:
    """Queues work that keeps a stream busy this long, on real and on simulated CUDA alike."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        if SIMULATED:
            RUNTIME.simcuda_stall(ctypes.c_void_p(stream.cuda_stream), ctypes.c_long(int(seconds * 1e6)))
        else:
            torch.cuda._sleep(int(seconds * _cycles_a_second()))


@functools.cache
def _cycles_a_second(cycles: int = 200_000_000) -> float:
    for _ in range(2):  # The first round loads the kernel, and raises the clock.
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
    return cycles / (time.perf_counter() - start)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(lack() or subprocess.run(sys.argv[1:], env=build(Path(temporary))).returncode)
