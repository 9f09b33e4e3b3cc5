"""Say what this installation has, and how to get what it lacks."""

from __future__ import annotations

import argparse

import torch

from pyloader import _core, _native
from pyloader.errors import BuildError
from pyloader.read.cores import usable_cores
from pyloader.read.image_fields import FAST_PATH_ADVICE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 only if loading cannot work at all."""
    status, build = 0, "built for this torch"
    try:
        _native.transfer()
    except BuildError as error:
        status, build = 1, str(error)
    if torch.cuda.is_available():
        cuda = f"{torch.cuda.device_count()} devices"
    elif torch.version.cuda:
        cuda = "no GPU is visible. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES"
    else:
        cuda = "this torch is built for the CPU. For a GPU, install a CUDA build of torch"
    slow = f"through Pillow, which is slower. {FAST_PATH_ADVICE}"
    findings = {
        "torch": torch.__version__,
        "build": build,
        "CUDA": cuda,
        "cores": usable_cores(),
        "JPEG": "native, through libjpeg-turbo" if _core.has_jpeg else slow,
        "PNG": "native, through libpng" if _core.has_png else slow,
    }
    for name, finding in findings.items():
        print(f"{name:<6} {finding}")
    return status
