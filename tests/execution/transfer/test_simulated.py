"""Runs the tests in contract/ under the simulated CUDA runtime, each file in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts import simulated_cuda

from support import run_python, unavailable

CONTRACT = Path(__file__).parent / "contract"


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """An environment that preloads the runtime."""
    if reason := simulated_cuda.lack():
        unavailable(reason)
    return simulated_cuda.build(tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("path", sorted(CONTRACT.glob("test_*.py")), ids=lambda path: path.stem)
def test_contract_on_simulated_cuda(simulated, path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=simulated, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_real_runtime_is_where_we_look_for_it():
    """The preloaded one would hide it if torch stopped loading its own for all to see."""
    if not torch.version.cuda:
        unavailable("this torch has no CUDA runtime")
    script = """
        import ctypes, torch
        assert ctypes.CDLL(None).cudaThreadExchangeStreamCaptureMode and ctypes.CDLL(None).cudaEventCreateWithFlags
    """
    run_python(script)
