"""Loads the native modules that link to torch and to FFmpeg, and builds them when none matches what is installed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from pyloader._util import build
from pyloader._util.locks import LockFile
from pyloader.errors import BuildError

DISTRIBUTION = "pyloader-torch"


def compiler() -> str | None:
    return shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0])


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyloader"


@functools.cache
def transfer() -> ModuleType:
    name, versions = build.transfer_module_name(torch.__version__), f"{torch.version.git_version} {torch.version.cuda}"
    return _installed(name) or _load(name, _cached_build(name, versions, _compile, _build_error))


@functools.cache
def ffmpeg() -> ModuleType:
    if found := _installed("_ffmpeg"):
        return found
    for _ in range(2):
        library = _cached_build("_ffmpeg", shlex.join(build.compiler_command()[1:]), _compile_for_ffmpeg, _ffmpeg_error)
        try:
            return _load("_ffmpeg", library)
        except ImportError as error:  # It may have been built for an FFmpeg that is gone.
            library.unlink(missing_ok=True)
            reason = str(error)
    raise _ffmpeg_error(f"{reason}. Add its folder to LD_LIBRARY_PATH, or")


def _installed(name: str) -> ModuleType | None:
    """None also if it was built for another release of its library."""
    with contextlib.suppress(ImportError):
        return importlib.import_module(f"pyloader.{name}")
    return None


def _load(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cached_build(
    name: str, versions: str, compile: Callable[[str, Path, Path], None], failure: Callable[[str], BuildError]
) -> Path:
    package = Path(__file__).parents[1]
    csrc = package / "_csrc" if (package / "_csrc").exists() else package.parent / "csrc"
    key = hashlib.sha256(f"{versions} {sysconfig.get_config_var('SOABI')}".encode())
    for path in sorted(csrc.rglob("*.*")):
        key.update(path.read_bytes())
    library = cache_root() / "build" / f"{name}-{key.hexdigest()[:16]}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with LockFile(library.with_suffix(".lock")).ledger():  # The ranks of a job all get here at once.
            if not library.exists():
                compile(name, csrc, library)
    except OSError as error:
        raise failure(f"{error}. Set XDG_CACHE_HOME to a folder that can be written, or") from error
    return library


def _compile_for_ffmpeg(name: str, csrc: Path, library: Path) -> None:
    if not compiler():
        raise _ffmpeg_error("there is no C++ compiler here. To get what it needs,")
    command = [*build.compiler_command(), *build.COMPILE_FLAGS, "-shared", "-fPIC", f"-I{csrc}"]
    command += [f"-I{sysconfig.get_path('include')}", str(csrc / build.FFMPEG_SOURCE)]
    command += [*(f"-l{one}" for one in build.FFMPEG_LIBRARIES), "-o", str(draft := library.with_suffix(".draft"))]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        reason = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr[-1000:])
        raise _ffmpeg_error(f"it cannot be built: {reason.rpartition('error: ')[2]}. To get what it needs,")
    os.replace(draft, library)


def _ffmpeg_error(reason: str) -> BuildError:
    return BuildError(
        f"video and audio need pyloader's module for FFmpeg 5 or later, and {reason} run: apt install g++ python3-dev "
        "libavformat-dev libavcodec-dev libswscale-dev libsoxr-dev. The module is then built at its first use"
    )


def _compile(name: str, csrc: Path, library: Path) -> None:
    if not compiler():
        raise _build_error("there is no C++ compiler here. Install one (apt install g++) and run again, or")
    print(f"pyloader: building for torch {torch.__version__}; this happens once, and takes a minute", file=sys.stderr)
    # In a process of its own: torch's builder needs ninja on PATH, and loads what it builds.
    script = "import torch.utils.cpp_extension as e; e.load(**{})"
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        options = {
            "name": name,
            "sources": build.sources(csrc, torch_facing=True),
            "extra_cflags": build.COMPILE_FLAGS,
            "extra_include_paths": [str(csrc)],
            "build_directory": folder,
        }
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
        command = [sys.executable, "-c", script.format(repr(options))]
        result = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True)
        if result.returncode:
            raise _build_error(f"the build failed:\n{result.stderr[-4000:]}\nFix that, or")
        os.replace(Path(folder, f"{name}.so"), library)


def _built_for() -> list[str]:
    """The releases of torch that this installation has a module for."""
    names = (path.name.partition(".")[0] for path in Path(__file__).parents[1].glob("_transfer_*.so"))
    return sorted({name.removeprefix("_transfer_").replace("_", ".", 2).replace("_", "+", 1) for name in names})


def _build_error(reason: str) -> BuildError:
    others = " or ".join(release for release in _built_for() if release != torch.__version__)
    alternative = f"\nOr install torch {others}, which this pyloader was built for" if others else ""
    return BuildError(
        f"pyloader has no native module for torch {torch.__version__}, and {reason} run this where there is a "
        'compiler, with the same torch: pip install "setuptools>=70.1" pybind11 && pip install --no-build-isolation '
        f"--no-deps --force-reinstall --no-cache-dir {_installed_from()}{alternative}"
    )


def _installed_from() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(importlib.metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "")
        if control := origin.get("vcs_info"):
            return shlex.quote(f"{control['vcs']}+{origin['url']}@{control['commit_id']}")
        if not origin["url"].endswith(".whl"):
            return shlex.quote(origin["url"])
    return ". (in pyloader's source folder)"
