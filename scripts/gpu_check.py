"""Builds against the installed torch with no network, tests the transfer on real CUDA, and measures it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PLACE = ROOT / "build" / "gpu-check"
NEEDS = ("torch", "numpy", "pyarrow", "PIL", "tqdm", "cloudpickle", "setuptools", "pytest", "hypothesis")


def step(title: str, *arguments: str, **variables: str) -> bool:
    print(f"\n== {title}", flush=True)
    start = time.monotonic()
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(PLACE), os.environ.get("PYTHONPATH", "")]),
        **variables,
    }
    passed = subprocess.run([sys.executable, *arguments], cwd=PLACE, env=environment).returncode == 0
    print(f"== {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", flush=True)
    return passed


def main() -> int:
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or name another with PYTHON=...")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Without one, ./run test uses simulated CUDA.")
    print(f"{torch.cuda.get_device_name(torch.cuda.device_count() - 1)}, torch {torch.__version__}")

    # A copy, so that no build for another Python or torch is used or replaced.
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "__pycache__")
    shutil.rmtree(PLACE, ignore_errors=True)
    shutil.copytree(ROOT, PLACE, ignore=ignored)
    if not step("Build", "setup.py", "--quiet", "build_ext", "--inplace"):
        return 1
    tests = "-m", "pytest", "-q", "tests/device/contract"
    results = [
        step("Contract tests", *tests),
        step("The same, with expandable segments", *tests, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"),
        step("Speed", "-m", "benchmarks.gpu"),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
