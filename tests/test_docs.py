"""Runs each page's Python and shell examples, in order, after the README's."""

import re
import shlex
import sys

import pytest

from support import TESTS, run_python

README = TESTS.parent / "README.md"
PAGES = sorted((TESTS.parent / "docs").glob("*.md"))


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
    script = f'pyloader() {{ {shlex.quote(sys.executable)} -m pyloader "$@"; }}\n{commands}'
    return f"import subprocess; subprocess.run(['bash', '-ec', {script!r}], check=True)\n"


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    run_python(examples(README) + examples(page), cwd=tmp_path)
    assert (tmp_path / "data" / "manifest.json").exists()


def test_only_shell_blocks_that_stay_in_their_folder_run():
    outside = ["apt install x", "pip install .", "./run test", "pyloader doctor; ls", "pyloader inspect $(ls)"]
    outside += ["printf a > ~/b", "printf a > /b", "pyloader convert a ../b", "pyloader convert a s3://b"]
    assert not any(stays_inside(f"pyloader doctor\n{line}\n") for line in outside)
    blocks = [code for page in PAGES for code in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    ours = [code for code in blocks if re.search("^pyloader ", code, re.MULTILINE)]
    assert ours and all(map(stays_inside, ours))


def test_links_lead_somewhere():
    for page in (README, *PAGES):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text(errors="replace")  # It may be a picture.
            headings = [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
            assert not anchor or anchor in headings, (page.name, path, anchor)
