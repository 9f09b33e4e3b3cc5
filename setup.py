"""Builds the two native modules. The project's metadata is in pyproject.toml."""

import os
import runpy
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

build = runpy.run_path("pyloader/base/build.py")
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
    return {"libraries": found, "define_macros": [(f"PYLOADER_{name.upper()}", "1") for name in found]}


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
        CppExtension(
            "pyloader." + build["transfer_module_name"](),
            build["sources"](csrc, torch_facing=True),
            include_dirs=[str(csrc.resolve())],
            extra_compile_args=list(build["COMPILE_FLAGS"]),
            **common,
        ),
    ],
    cmdclass={"build_ext": BuildExtension, "build_py": BuildPy},
)
