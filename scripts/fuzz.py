"""Runs tests/test_fuzz.py under the sanitizers: python scripts/fuzz.py BUILD_FOLDER [PYTEST ARGUMENTS]."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def library(name: str) -> str:
    return subprocess.check_output([os.environ.get("CXX") or "c++", f"-print-file-name={name}"], text=True).strip()


def main(folder: str, *arguments: str) -> int:
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        # The runtime must be loaded first, and must find the C++ library to follow exceptions. Python never frees all.
        variables = {
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
            "ARROW_DEFAULT_MEMORY_POOL": "system",
        }
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **variables})
    for path in [*Path(folder).glob("_core*.so"), *Path(folder).glob("_ffmpeg*.so")]:
        spec = importlib.util.spec_from_file_location(f"pyloader.{path.name.partition('.')[0]}", path)
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    import pytest

    return pytest.main(["tests/test_fuzz.py", "--capture=sys", *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
