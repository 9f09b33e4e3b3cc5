"""Programs that the checks need and pip does not have, installed from conda-forge into build/."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
# The installers keep their downloads, and a list of environments, under the home folder.
_ALL_IN_BUILD = {
    **dict.fromkeys(("HOME", "MAMBA_ROOT_PREFIX", "XDG_CACHE_HOME"), f"{BUILD}/conda"),
    "CONDA_PKGS_DIRS": f"{BUILD}/conda/pkgs",
}
_SETTINGS = Path.home() / ".condarc"  # It may name a mirror. micromamba refuses a CONDARC that is not there.


def install(package: str, program: str) -> str | None:
    """The program's path. None if it is not there yet, and there is no micromamba, mamba or conda to install it."""
    home = BUILD / package.replace("=", "-")
    BUILD.mkdir(exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests may run in several processes.
        installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if installer and not (home / "bin" / program).exists():
            channel = ["--override-channels", "--channel", "conda-forge"]
            command = [installer, "create", "--yes", "--prefix", home, *channel, package]
            settings = {"CONDARC": str(_SETTINGS)} if _SETTINGS.exists() else {}
            subprocess.run(command, env={**settings, **os.environ, **_ALL_IN_BUILD}, check=True)
    return shutil.which(str(home / "bin" / program))
