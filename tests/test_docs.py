"""Runs each page's Python and shell examples, in order, in an empty folder. `./run docs` checks the manual's links."""

import re

import pytest

import pyloader

from recordings import need_ffmpeg
from support import FRAMEWORKS, TESTS, TORCH, python, run_python

README = TESTS.parent / "README.md"
PAGES = [README, *sorted((TESTS.parent / "docs").glob("*.md"))]


# A line that runs our own command, or prints, on nothing but relative paths.
_STAYS_INSIDE = re.compile(r"""(pyloader|printf)( +('[^']*'|"[^"$`]*"|[\w.=,/-]+|>))*""")
_LEADS_OUTSIDE = re.compile(r"""[ ='"](/|~)|\.\.|://""")


def stays_inside(commands):
    return all(_STAYS_INSIDE.fullmatch(line) and not _LEADS_OUTSIDE.search(line) for line in commands.splitlines())


def examples(page):
    """As one program. Shell blocks that could change the machine, as by installing, are left out."""
    blocks = re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL)
    return "".join(code if kind == "python" else in_a_shell(code) * stays_inside(code) for kind, code in blocks)


def in_a_shell(commands):
    script = f'pyloader() {{ $PYTHON_COMMAND -m pyloader "$@"; }}\n{commands}'
    return f"import subprocess; subprocess.run(['bash', '-ec', {script!r}], check=True)\n"


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON_COMMAND", " ".join(python()))
    if page.stem == "video-and-audio":
        need_ffmpeg()
    imported = FRAMEWORKS if page.stem == "frameworks" else TORCH
    assert run_python(examples(page) + "print('the end')", cwd=tmp_path, imported=imported).stdout.endswith("the end\n")


def test_only_shell_blocks_that_stay_in_their_folder_run():
    outside = ["apt install x", "pip install .", "./run test", "pyloader doctor; ls", "pyloader inspect $(ls)"]
    outside += ["printf a > ~/b", "printf a > /b", "pyloader convert a ../b", "pyloader convert a s3://b"]
    assert not any(stays_inside(f"pyloader doctor\n{line}\n") for line in outside)
    blocks = [code for page in PAGES for code in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    ours = [code for code in blocks if re.search("^pyloader ", code, re.MULTILINE)]
    assert ours and all(map(stays_inside, ours))


def test_the_readme_links_to_every_page_and_to_nothing_that_is_missing():
    linked = {README.parent / path for path in re.findall(r"\]\(([^)#]*)", README.read_text())}
    assert linked >= set(PAGES[1:]) and all(path.exists() for path in linked)


@pytest.mark.parametrize("module", [pyloader, pyloader.transforms])
def test_the_reference_has_every_public_name(module):
    listed = re.findall(rf"^::: {module.__name__}\.(\w+)$", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    assert sorted(listed) == sorted(set(module.__all__) - {"transforms"})
