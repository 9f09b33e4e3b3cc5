"""Say what this installation has, and how to get what it lacks.

The exit status is 1 only if loading cannot work at all.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from importlib.util import find_spec

import PIL.features
import torch

from pyloader import _core
from pyloader._util import native
from pyloader._util.arrow import pa
from pyloader._util.cores import usable_cores
from pyloader.cli.common import say
from pyloader.errors import BuildError
from pyloader.media.pillow_decoder import FAST_PATH_ADVICE

_FULL_ARROW = "this pyarrow lacks it. Run: pip install --force-reinstall pyarrow"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 only if loading cannot work at all."""
    status, build = 0, "built for this torch"
    try:
        native.transfer()
    except BuildError as error:
        status, build = 1, str(error)
    slow = f"through Pillow, which is slower. {FAST_PATH_ADVICE}"
    findings = {
        "pyloader": f"{_version()}, on Python {platform.python_version()}, with pyarrow {pa.__version__}",
        "torch": torch.__version__,
        "build": build,
        "compiler": native.compiler() or "none, which an upgrade of torch will need. Run: apt install g++",
        "CUDA": _cuda(),
        "cores": usable_cores(),
        "JPEG": "native, through libjpeg-turbo" if _core.has_jpeg else slow,
        "PNG": "native, through libpng" if _core.has_png else slow,
        "WebP": "through Pillow" if PIL.features.check("webp") else "this Pillow lacks it. Run: pip install -U Pillow",
        "FFmpeg": _ffmpeg(),
        **{name: "yes" if pa.Codec.is_available(name) else _FULL_ARROW for name in ("zstd", "lz4")},
        "s3://": "yes" if find_spec("pyarrow._s3fs") else _FULL_ARROW,
        "gs://": "yes" if find_spec("pyarrow._gcsfs") else _FULL_ARROW,
        "fsspec": "yes" if find_spec("fsspec") else "no. For other kinds of URL, run: pip install fsspec",
    }
    for name, finding in findings.items():
        for line in str(finding).splitlines():
            say(f"{name:<9} {line}")
    return status


def _version() -> str:
    try:
        return importlib.metadata.version(native.DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return "a checkout"


def _ffmpeg() -> str:
    try:
        return f"{native.ffmpeg().version}, for video and audio"
    except BuildError as error:
        return f"no: {error}"


def _cuda() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} devices, CUDA {torch.version.cuda}"
    if torch.version.cuda:
        return "no GPU is visible. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return "this torch is built for the CPU. For a GPU, install a CUDA build of torch"
