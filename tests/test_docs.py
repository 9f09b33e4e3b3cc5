"""Runs each page's Python examples, in order, after the README's."""

import re

import pytest

from support import TESTS, run_python

README = TESTS.parent / "README.md"
PAGES = sorted((TESTS.parent / "docs").glob("*.md"))


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    run_python(examples(README) + examples(page), cwd=tmp_path)
    assert (tmp_path / "data" / "manifest.json").exists()


def test_links_lead_somewhere():
    for page in (README, *PAGES):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
            assert not anchor or anchor in headings, (page.name, path, anchor)
