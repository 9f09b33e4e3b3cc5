"""How the native modules are built. `setup.py` loads this file by path, so it imports nothing from the package."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

# Without fused multiply-adds, every processor gives the same pixels. Without traps, comparisons vectorise.
_FLOAT_FLAGS = ["-ffp-contract=off", "-fno-trapping-math"]
COMPILE_FLAGS = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-pthread", *_FLOAT_FLAGS]

FFMPEG_SOURCE, FFMPEG_LIBRARIES = "bindings/ffmpeg.cpp", ["avformat", "avcodec", "avutil", "swscale", "soxr"]
_TORCH_SOURCE = "bindings/torch.cpp"


def compiler_command() -> list[str]:
    flags = (os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS"))
    return shlex.split(" ".join([os.environ.get("CXX") or "c++", *flags]))


def sources(csrc: Path, *, torch_facing: bool) -> list[str]:
    """The source files of the module that links to torch, or else those of `_core`."""
    names = (csrc / "sources.txt").read_text().split()
    return [str(csrc / name) for name in names if (name == _TORCH_SOURCE) == torch_facing]


def transfer_module_name(version: str) -> str:
    """The torch-facing module carries its torch version in its name, so it is never loaded beside another."""
    return "_transfer_" + re.sub(r"\W", "_", version)
