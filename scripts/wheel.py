"""Builds a wheel that installs with no compiler. It holds libjpeg-turbo, libpng, and a module for each torch."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import built_copy

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def fetch_torch(release: str, folder: Path) -> str:
    print(f"Fetching torch {release}", flush=True)
    wanted = release if release.endswith(".whl") else f"torch=={release}"
    subprocess.run([*PIP, "install", "--no-deps", "--no-compile", "--target", folder, wanted], check=True)
    return str(folder / "torch")


def build(releases: list[str], output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        torches = [fetch_torch(release, work / f"torch-{n}") for n, release in enumerate(dict.fromkeys(releases))]
        environment = {**os.environ, "PYLOADER_TORCHES": os.pathsep.join(torches), "PYLOADER_REQUIRE_CODECS": "1"}
        environment["PYLOADER_WITHOUT_FFMPEG"] = "1"  # Or the wheel would bundle FFmpeg, and take on its licence.
        print("Building, which takes a few minutes", flush=True)
        source = built_copy.copy_to(work / "source")  # A build in the checkout would pick up what earlier ones left.
        command = [*PIP, "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", work, source]
        subprocess.run(command, env=environment, check=True)
        # torch's libraries stay out: they are the user's, and are loaded before our module.
        repair = [sys.executable, "-m", "auditwheel", "repair", "--exclude=libtorch*", "--exclude=libc10*"]
        subprocess.run([*repair, "--wheel-dir", output, *work.glob("*.whl")], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./run wheel", description=__doc__)
    parser.add_argument(
        "torch", nargs="*", help="releases such as 2.13.0, or files of wheels; by default that of .venv"
    )
    parser.add_argument("--output", type=Path, default=Path("dist"))
    options = parser.parse_args()
    try:
        build(options.torch, options.output)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
