"""Runs each page's Python and shell examples, in order, after the README's."""

import re
import shlex
import sys

import pytest

from support import TESTS, run_python

README = TESTS.parent / "README.md"
PAGES = sorted((TESTS.parent / "docs").glob("*.md"))


def examples(page):
    """As one program. The README's shell commands are left out: CI and the check of the packages run those."""
    blocks = re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(code if kind == "python" else "" if page == README else in_a_shell(code) for kind, code in blocks)


def in_a_shell(commands):
    script = f'pyloader() {{ {shlex.quote(sys.executable)} -m pyloader "$@"; }}\n{commands}'
    return f"import subprocess; subprocess.run(['bash', '-ec', {script!r}], check=True)\n"


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    run_python(examples(README) + examples(page), cwd=tmp_path)
    assert (tmp_path / "data" / "manifest.json").exists()


def test_links_lead_somewhere():
    for page in (README, *PAGES):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text(errors="replace")  # It may be a picture.
            headings = [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
            assert not anchor or anchor in headings, (page.name, path, anchor)
