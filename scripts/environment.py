"""Brings .venv up to date: python scripts/environment.py EXTRAS. It does nothing when nothing has changed."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PINS = ROOT / "constraints" / "tested.txt"
BUILD_NEEDS = ["setuptools>=70.1", "torch>=2.11", "numpy", "pybind11>=2.13", "ninja"]


def installed_torch() -> importlib.metadata.Distribution | None:
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    return torch if tuple(map(int, torch.version.split(".")[:2])) >= (2, 11) else None


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def pins_beside(torch: importlib.metadata.Distribution | None) -> list[str]:
    """The user's torch stays. Its stack goes unpinned: what it needs, and what is built for one release of it."""
    pins = PINS.read_text().splitlines()
    if torch is None:
        return pins
    stack, waiting = {"torch", "torchvision", "torchcodec", "triton"}, [torch]
    while waiting:
        needs = {name_of(line) for line in waiting.pop().requires or () if "extra ==" not in line} - stack
        waiting += (found for name in needs for found in importlib.metadata.distributions(name=name))
        stack |= needs
    others = (pin for pin in pins if name_of(pin) not in stack and not pin.startswith(("nvidia-", "cuda-")))
    return [f"torch=={torch.version}", *others]


def create() -> None:
    venv.create(VENV, with_pip=True, symlinks=True, clear=True)
    if torch := installed_torch():
        # Unlike --system-site-packages, this also works from inside another environment.
        print(f"Using the installed torch {torch.version}", flush=True)
        packages = next(VENV.glob("lib/python*/site-packages"))
        (packages / "installed-torch.pth").write_text(f"{torch.locate_file('')}\n")


def borrowed(name: str) -> importlib.metadata.Distribution | None:
    """A package that .venv takes from where the user's torch is."""
    folders = [path.read_text().strip() for path in VENV.glob("lib/python*/site-packages/installed-torch.pth")]
    return next(iter(importlib.metadata.distributions(name=name, path=folders)), None)


def install(*arguments: str) -> None:
    path = f"{PYTHON.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    (constraints := VENV / "constraints.txt").write_text("\n".join(pins_beside(borrowed("torch"))))
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
    command += ["--constraint", str(constraints), *arguments]
    subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, "PATH": path})


def requirements(extras: str) -> list[str]:
    """Those of the installed project, with the markers that select these extras taken off."""
    (record,) = VENV.glob("lib/python*/site-packages/pyloader_torch-*.dist-info")
    found = []
    for line in importlib.metadata.PathDistribution(record).requires or ():
        requirement, _, marker = line.partition(";")
        if "extra ==" not in marker:
            found.append(line)
        elif any(f'extra == "{extra}"' in marker for extra in extras.split(",")):
            found.append(requirement)
    return found


def install_requirements(extras: str) -> None:
    needs = requirements(extras)
    if "litdata" in needs and borrowed("torch"):
        # It asks for torchvision, which we do not use it with. One that was built for another torch fails on import.
        install("--no-deps", "litdata")
        folders = [*map(str, VENV.glob("lib/python*/site-packages"))]
        litdata = next(iter(importlib.metadata.distributions(name="litdata", path=folders)), None) or borrowed(
            "litdata"
        )
        assert litdata
        needs.remove("litdata")
        needs += (line for line in litdata.requires or () if "extra ==" not in line and name_of(line) != "torchvision")
    install(*needs)


def is_new(step: str, *inputs: Path, folder: Path = VENV) -> Path | None:
    """The file to create once the step is done, unless it was done for these inputs."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    stamp = folder / f"done-{step}-{digest}"
    if stamp.exists():
        return None
    for old in folder.glob(f"done-{step}-*"):
        old.unlink()
    return stamp


def main(extras: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("pyloader needs Python 3.10 or later. Name one with PYTHON=...")
    has_compiler = shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0])
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("pyloader needs a C++20 compiler and Python's headers: apt install g++ python3-dev python3-venv")
    if stamp := is_new("create"):
        print("Creating .venv", flush=True)
        create()
        stamp.touch()
    if stamp := is_new("tools", PINS):
        install(*BUILD_NEEDS)
        stamp.touch()
    project = ROOT / "pyproject.toml"
    if stamp := is_new(
        "build", project, PINS, ROOT / "setup.py", ROOT / "pyloader/_util/build.py", *sorted(ROOT.glob("csrc/**/*.*"))
    ):
        print("Building pyloader, which takes a few minutes", flush=True)
        install("--no-build-isolation", "--no-deps", "--editable", ".")
        stamp.touch()
    if stamp := is_new(extras, project, PINS):
        install_requirements(extras)
        stamp.touch()


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except subprocess.CalledProcessError as error:
        sys.exit(f"Set-up failed at: {shlex.join(error.cmd)}")
