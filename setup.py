"""Builds the two native modules. The project's metadata is in pyproject.toml."""

import runpy
import shutil
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from torch.utils.cpp_extension import BuildExtension, CppExtension

build = runpy.run_path("pyloader/_build.py")
csrc = Path("csrc")
common = {"depends": [str(path) for path in csrc.rglob("*.h")], "extra_link_args": ["-pthread"]}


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
            include_dirs=[str(csrc.resolve()), pybind11.get_include()],
            extra_compile_args=list(build["COMPILE_FLAGS"]),
            language="c++",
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
