"""Runs the tests in contract/ under the simulated CUDA runtime, each file in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import unavailable

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """An environment that preloads the runtime."""
    if not (torch.version.cuda or "").startswith("13."):
        unavailable(f"simulated CUDA needs a torch built for CUDA 13, and this is {torch.__version__}")
    nvidia = importlib.util.find_spec("nvidia")
    includes = [Path(root, "cu13", "include") for root in (nvidia.submodule_search_locations if nvidia else ())]
    if not any((include / "crt").exists() for include in includes):
        unavailable("simulated CUDA needs NVIDIA's headers: pip install nvidia-cuda-crt")
    folder = tmp_path_factory.mktemp("simulated")
    library = folder / "libcuda.so.1"
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", *(f"-isystem{include}" for include in includes)]
    subprocess.run(["c++", *flags, HERE / "simulated" / "runtime.cpp", "-o", library], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    environment = {**os.environ, "LD_PRELOAD": str(library), "LD_LIBRARY_PATH": search}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment


@pytest.mark.parametrize("path", sorted((HERE / "contract").glob("test_*.py")), ids=lambda path: path.stem)
def test_contract_on_simulated_cuda(simulated, path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=simulated, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
