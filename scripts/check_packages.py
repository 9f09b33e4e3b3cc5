"""Installs an sdist, a wheel and a git URL outside the checkout, and runs the main job from each.

They share this interpreter's dependencies. The wheel is that of `./run wheel`. It is installed, and runs the image
recipe, with no compiler on the path; it is then made to look as if it were built for another torch.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image

ROOT = Path(__file__).resolve().parent.parent
PIP = ["-m", "pip", "--disable-pip-version-check", "--quiet"]
ALONE = ["--no-build-isolation", "--no-deps", "--no-cache-dir"]
WHEEL = [sys.executable, "-m", "scripts.wheel", "--output"]
JOB = """
import importlib.metadata, pathlib, sys, tempfile
import pyloader

package = pathlib.Path(pyloader.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert all((package / name).exists() for name in ("py.typed", "_core.pyi", "_transfer.pyi"))
with tempfile.TemporaryDirectory() as folder:
    pyloader.optimize(lambda i: {"id": i, "tags": [i] * (i % 3)}, range(100), folder, progress=False)
    ids = [i for batch in pyloader.Loader(folder, 8, shuffle=True) for i in batch["id"].tolist()]
assert ids != sorted(ids) == list(range(100))
for group in ("lightning.pytorch", "pytorch_lightning"):
    factory = importlib.metadata.entry_points(group=f"{group}.callbacks_factory")["pyloader"].load()
    assert pathlib.Path(sys.modules[factory.__module__].__file__).is_relative_to(sys.prefix)
"""
OWN_CODECS = """
import pathlib, re, sys
import pyloader

loaded = set(re.findall(r"/\\S+/lib(?:jpeg|png)\\S+", pathlib.Path("/proc/self/maps").read_text()))
loaded = [path for path in loaded if "/pillow.libs/" not in path]
assert pyloader._core.has_jpeg and pyloader._core.has_png
assert len(loaded) == 2 and all(path.startswith(sys.prefix) for path in loaded), loaded
"""


def run(*command: object, folder: Path, succeeds: bool = True, **variables: str) -> str:
    environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": "", **variables}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    if (done.returncode == 0) != succeeds:
        sys.exit(f"{command} ended with status {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout + done.stderr


def snapshot(folder: Path) -> Path:
    """A repository of the checkout as it is now, committed or not."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", folder=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=snapshot"]):
        run("git", "-c", "user.name=check", "-c", "user.email=check@localhost", *arguments, folder=folder)
    return folder


def install(source: object, folder: Path, **variables: str) -> Path:
    venv.create(folder, symlinks=True)
    # As plain paths, these folders' own .pth files, and so an editable pyloader, stay out.
    shared = [path for path in sys.path if path.endswith("-packages")]
    (next(folder.glob("lib/python*/site-packages")) / "dependencies.pth").write_text("\n".join(shared))
    python = folder / "bin" / "python"
    run(python, *PIP, "install", *ALONE, "--ignore-installed", source, folder=folder, **variables)
    assert "building" not in run(python, "-c", JOB, folder=folder, **variables)
    assert "built for this torch" in run(folder / "bin" / "pyloader", "doctor", folder=folder, **variables)
    print(f"ok: {folder.name}", flush=True)
    return python


def check_without_compiler(wheel: Path, folder: Path) -> Path:
    bare = {"PATH": str(folder / "bin"), "CXX": ""}
    python = install(wheel, folder, **bare)
    findings = run("pyloader", "doctor", folder=folder, **bare)
    assert "none, which" in findings and "libavformat-dev" in findings, findings
    run(python, "-c", OWN_CODECS, folder=folder, **bare)
    if not importlib.util.find_spec("torchvision") and not os.environ.get("CI"):
        print("skipped: the image recipe, which needs torchvision", flush=True)
        return python
    for kind in ("jpg", "png"):
        (folder / "photos" / kind).mkdir(parents=True)
        for number in range(10):
            PIL.Image.effect_noise((90, 70), 9 + number).save(folder / "photos" / kind / f"{kind}{number}.{kind}")
    options = ["--out=run", "--model=shufflenet_v2_x0_5", "--size=64", "--batch-size=6", "--epochs=1"]
    output = run(python, ROOT / "examples/recipes/classify.py", "photos", *options, folder=folder, **bare)
    assert "on 2 held-out rows" in output and "Pillow" not in output and "building" not in output, output
    print("ok: the image recipe, with no compiler", flush=True)
    return python


def check_another_torch(python: Path, folder: Path) -> None:
    (module,) = folder.glob("lib/*/site-packages/pyloader/_transfer_*.so")
    module.rename(module.with_name("_transfer_2_0_1_cu118.so"))
    module.write_bytes(b"it does not load")
    message = run(python, "-c", JOB, folder=folder, succeeds=False, CXX="no-such-compiler")
    assert "BuildError" in message and "pip install --no-build-isolation" in message, message
    assert "Or install torch 2.0.1+cu118," in message, message
    with ThreadPoolExecutor() as threads:
        outputs = list(threads.map(lambda _: run(python, "-c", JOB, folder=folder), range(2)))
    assert "".join(outputs).count("building for torch") == 1, outputs
    run(python, "-c", JOB, folder=folder, CXX="no-such-compiler")
    assert not list(folder.glob("lib/*/site-packages/pyloader*/*ffmpeg*.so"))
    assert ", for video and audio" in run(folder / "bin" / "pyloader", "doctor", folder=folder) or not os.environ.get(
        "CI"
    )
    print("ok: a rebuild for another torch", flush=True)


def main() -> None:
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # The same sources are compiled several times, in different folders.
        os.environ.update(CXX=os.environ.get("CXX") or str(ROOT / "scripts/cached/c++"), TMPDIR=name)
        os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"
        source = snapshot(work / "source")
        run(sys.executable, "-c", "import setuptools.build_meta as m; m.build_sdist('..')", folder=source)
        (sdist,) = work.glob("pyloader_torch-*.tar.gz")
        install(sdist, work / "sdist")
        install(f"git+{source.as_uri()}", work / "git")
        lacking = {"CPPFLAGS": "-nostdinc"}
        assert "apt install libjpeg-dev" in run(*WHEEL, work, folder=source, succeeds=False, **lacking)
        run(*WHEEL, work, folder=source)
        (wheel,) = work.glob("pyloader_torch-*manylinux*.whl")
        check_another_torch(check_without_compiler(wheel, work / "wheel"), work / "wheel")


if __name__ == "__main__":
    main()
