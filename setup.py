"""Builds the two native modules. The project's metadata is in pyproject.toml.

PYLOADER_TORCHES lists the folders of the torch packages to build for, in place of the one that is installed.
PYLOADER_REQUIRE_CODECS=1 makes it an error if libjpeg-turbo or libpng is missing.
"""

import os
import runpy
import shlex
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


def image_libraries() -> dict[str, list]:
    """Each codec is built if a program that uses it compiles and links here. Without it, Pillow does its work."""
    probes = {
        "jpeg": "#include <cstdio>\n#include <jpeglib.h>\nint main() { return jpeg_skip_scanlines(0, JCS_EXT_RGBA); }",
        "png": "#include <png.h>\nint main() { return png_access_version_number(); }",
    }
    compiler = shlex.split(
        " ".join([os.environ.get("CXX") or "c++", *(os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS"))])
    )
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for name, program in probes.items():
            command = [*compiler, "-x", "c++", "-", f"-l{name}", "-o", f"{folder}/probe"]
            if subprocess.run(command, input=program, text=True, capture_output=True).returncode == 0:
                found.append(name)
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
        *map(transfer_module, (os.environ.get("PYLOADER_TORCHES") or torch.__path__[0]).split(os.pathsep)),
    ],
    cmdclass={"build_ext": BuildExtension, "build_py": BuildPy},
)
