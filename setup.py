"""Builds the native modules. The project's metadata is in pyproject.toml.

PYLOADER_TORCHES lists the folders of the torch packages to build for, in place of the one that is installed.
PYLOADER_REQUIRE_CODECS=1 makes it an error if libjpeg-turbo or libpng is missing.
PYLOADER_WITHOUT_FFMPEG=1 leaves out the module for video and audio, which is then built at its first use.
"""

import os
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from torch.utils.cpp_extension import BuildExtension, include_paths

build = runpy.run_path("pyloader/_util/build.py")
csrc = Path("csrc")
common = {"depends": [str(path) for path in csrc.rglob("*.*")], "extra_link_args": ["-pthread"]}


def pybind11_folders() -> list[str]:
    try:
        import pybind11
    except ImportError:
        return include_paths()  # torch ships a copy, which lets a machine with no network build too.
    return [pybind11.get_include()]


def links(program: str, libraries: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [*build["compiler_command"](), "-x", "c++", "-", *(f"-l{name}" for name in libraries)]
        done = subprocess.run([*command, "-o", f"{folder}/probe"], input=program, text=True, capture_output=True)
        return done.returncode == 0


def ffmpeg_modules() -> list[Extension]:
    headers = ["libavformat/avformat.h", "libswscale/swscale.h", "soxr.h"]
    probe = "".join(f"#include <{name}>\n" for name in headers)
    probe += "static_assert(LIBAVFORMAT_VERSION_MAJOR >= 59);\nint main() {}"
    if os.environ.get("PYLOADER_WITHOUT_FFMPEG") == "1" or not links(probe, build["FFMPEG_LIBRARIES"]):
        return []
    options = {"include_dirs": [str(csrc.resolve())], "libraries": build["FFMPEG_LIBRARIES"], "language": "c++"}
    options["extra_compile_args"] = list(build["COMPILE_FLAGS"])
    return [Extension("pyloader._ffmpeg", [str(csrc / build["FFMPEG_SOURCE"])], **options, **common)]


def image_libraries() -> dict[str, list]:
    """Each codec is built if a program that uses it compiles and links here. Without it, Pillow does its work."""
    probes = {
        "jpeg": "#include <cstdio>\n#include <jpeglib.h>\nint main() { return jpeg_skip_scanlines(0, JCS_EXT_RGBA); }",
        "png": "#include <png.h>\nint main() { return png_access_version_number(); }",
    }
    found = [name for name, program in probes.items() if links(program, [name])]
    if (missing := [name for name in probes if name not in found]) and os.environ.get("PYLOADER_REQUIRE_CODECS") == "1":
        raise SystemExit(f"pyloader: cannot build with lib{missing[0]}. Run: apt install libjpeg-dev libpng-dev")
    return {"libraries": found, "define_macros": [(f"PYLOADER_{name.upper()}", "1") for name in found]}


def transfer_module(folder: str) -> Extension:
    """For the torch in this folder, which is not imported: its own dependencies need not be there."""
    return Extension(
        "pyloader." + build["transfer_module_name"](runpy.run_path(f"{folder}/version.py")["__version__"]),
        build["sources"](csrc, torch_facing=True),
        include_dirs=[str(csrc.resolve()), f"{folder}/include", f"{folder}/include/torch/csrc/api/include"],
        library_dirs=[f"{folder}/lib"],
        libraries=["c10", "torch", "torch_cpu", "torch_python"],
        extra_compile_args=list(build["COMPILE_FLAGS"]),
        language="c++",
        **common,
    )


class BuildPy(build_py):
    """Ships the C++ sources, from which the torch-facing module is rebuilt when torch changes."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shutil.copytree(csrc, Path(self.build_lib, "pyloader", "_csrc"), dirs_exist_ok=True)


setup(
    ext_modules=[
        Extension(
            "pyloader._core",
            build["sources"](csrc, torch_facing=False),
            include_dirs=[str(csrc.resolve()), *pybind11_folders()],
            extra_compile_args=list(build["COMPILE_FLAGS"]),
            language="c++",
            **image_libraries(),
            **common,
        ),
        *ffmpeg_modules(),
        *map(transfer_module, (os.environ.get("PYLOADER_TORCHES") or torch.__path__[0]).split(os.pathsep)),
    ],
    cmdclass={"build_ext": BuildExtension, "build_py": BuildPy},
)
