"""Brings the files in constraints/ in line with pyproject.toml. Arguments, such as --upgrade, go to uv pip compile."""

from __future__ import annotations

import subprocess
import sys
import venv

from scripts.environment import BUILD_NEEDS, PINS, ROOT
from scripts.minimums import MINIMUM_PINS, TEST_NEEDS

TOOLS = ROOT / "build" / "uv"
# Raised by hand, since the manual's figures are measured on them. Pythons that they have no wheels for get the newest.
TORCH = [f"{pin}; python_version < '3.15'" for pin in ("torch==2.14.1", "torchvision==0.29.1")]


def resolve(needs: list[str], *arguments: object) -> list[str]:
    command = [TOOLS / "bin" / "uv", "pip", "compile", "--python-version=3.10", "--no-annotate", "--no-progress"]
    command += ["--no-python-downloads", "--custom-compile-command=./run lock", *map(str, arguments), "-"]
    done = subprocess.run(command, input="\n".join(needs), stdout=subprocess.PIPE, text=True, cwd=ROOT)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout.splitlines()


def main(*arguments: str) -> None:
    # Not in .venv, which cannot be set up while the pins do not fit.
    venv.create(TOOLS, with_pip=True, symlinks=True)
    subprocess.run([TOOLS / "bin" / "pip", "install", "--quiet", "--disable-pip-version-check", "uv"], check=True)
    resolve([*BUILD_NEEDS, *TORCH], "--universal", "--all-extras", "pyproject.toml", "--output-file", PINS, *arguments)
    lowest = resolve([], "--no-deps", "--resolution=lowest-direct", "pyproject.toml")
    resolve([*lowest, *BUILD_NEEDS, *TEST_NEEDS], "--output-file", MINIMUM_PINS, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
