"""Builds a copy of the checkout for this interpreter and its torch, with no network and no installing.

No build for another Python or torch is used or replaced. Sources that have not changed are not compiled again.
"""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ["setup.py", "--quiet", "build_ext", "--inplace", "--build-lib=../lib", "--build-temp=../temp"]


def refresh() -> Path:
    """Gives the copy, in which Python is then to be run with `BUILD`."""
    name = f"{sys.implementation.cache_tag}-torch-{importlib.metadata.version('torch')}"
    place = ROOT / "build" / name / "copy"
    shutil.rmtree(place, ignore_errors=True)
    return copy_to(place)


def copy_to(place: Path) -> Path:
    """The checkout, without what was built in it."""
    built = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, place, ignore=built)


def environment(place: Path) -> dict[str, str]:
    """Under it, any process imports the copy, and finds this interpreter's ninja."""
    first = {"PYTHONPATH": str(place), "PATH": sysconfig.get_path("scripts")}
    joined = {name: os.pathsep.join(filter(None, [path, os.environ.get(name)])) for name, path in first.items()}
    return {**os.environ, **joined, "PYTHONUNBUFFERED": "1"}
