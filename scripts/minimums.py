"""Runs the core tests, and the GPU check under simulated CUDA, on the oldest Python and packages that we allow."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from scripts import built_copy, conda_forge
from scripts.environment import ROOT, is_new

VENV = ROOT / "build" / "minimums"
MINIMUM_PINS = ROOT / "constraints" / "minimum.txt"
TEST_NEEDS = ["pytest", "pytest-timeout", "hypothesis", "scikit-learn", "polars", "google-crc32c"]
TEST_NEEDS += ["torchvision", "webdataset", "pytest-xdist", "nvidia-cuda-crt"]
# These need other libraries, whose releases do not go back as far, or are run by the GPU check.
_LEFT_OUT = ["integrations", "recipes", "storage/remote", "writing/convert/test_other_loaders.py"]
_LEFT_OUT += ["formats/test_hugging_face.py", "formats/test_hugging_face_features.py", "formats/test_joining.py"]
_LEFT_OUT += ["formats/test_hugging_face_recordings.py"]
_LEFT_OUT += ["test_docs.py", "test_examples.py", "test_fuzz.py", "execution/transfer/test_simulated.py"]


def prepare() -> Path:
    python = VENV / "bin" / "python"
    if stamp := is_new("minimums", MINIMUM_PINS, folder=VENV):
        oldest = sys.executable if sys.version_info[:2] == (3, 10) else conda_forge.install("python=3.10", "python")
        if oldest is None:
            sys.exit("This needs Python 3.10: name it with PYTHON=..., or have micromamba, mamba or conda install it")
        subprocess.run([oldest, "-m", "venv", "--clear", VENV], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
        subprocess.run([*pip, "--no-deps", "--requirement", MINIMUM_PINS], check=True)
        stamp.touch()
    return python


def check(*arguments: str) -> int:
    """Runs in that environment."""
    from scripts import gpu_check

    # Single tests that need these skip, even in CI.
    os.environ["TESTS_LACK"] = "transformers tokenizers albumentations datasets pandas soundfile soxr torchcodec"
    status, place = gpu_check.main([*gpu_check.PARTS, "--simulated", "--seconds=1800"]), built_copy.refresh()
    tests = ["-m", "pytest", "-q", *(f"--ignore=tests/{name}" for name in _LEFT_OUT)]
    tests += ["-k", "not accelerate and not dask and not (datasets and slow)", *arguments]
    for command in (built_copy.BUILD, tests):
        status |= subprocess.run([sys.executable, *command], cwd=place, env=built_copy.environment(place)).returncode
    return status


if __name__ == "__main__":
    if Path(sys.prefix) == VENV:
        sys.exit(check(*sys.argv[1:]))
    sys.exit(subprocess.run([prepare(), "-m", "scripts.minimums", *sys.argv[1:]], cwd=ROOT).returncode)
