"""Runs each page's Python and shell examples, in order, in an empty folder. `./run docs` checks the manual's links."""

import collections
import itertools
import re
from pathlib import Path

import pytest
import torch

import pyloader
from scripts import reference

from recordings import need_ffmpeg
from support import FRAMEWORKS, MODELS, TESTS, TORCH, python, run_python, torchrun

README, DOCS = TESTS.parent / "README.md", TESTS.parent / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]


# A line that runs our own command, or prints, on nothing but relative paths.
_STAYS_INSIDE = re.compile(r"""(pyloader|printf)( +('[^']*'|"[^"$`]*"|[\w.=,/-]+|>))*""")
_LEADS_OUTSIDE = re.compile(r"""[ ='"](/|~)|\.\.|://""")


def stays_inside(commands):
    return all(_STAYS_INSIDE.fullmatch(line) and not _LEADS_OUTSIDE.search(line) for line in commands.splitlines())


def examples(page):
    """As one program. It leaves out the tutorial's script, and shell blocks that could change the machine."""
    blocks = re.findall(r"```(python|sh)\n(?!# train.py)(.*?)```", page.read_text(), re.DOTALL)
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


@pytest.mark.parametrize(
    ("module", "sections"), [(pyloader, reference.API), (pyloader.transforms, reference.TRANSFORMS)]
)
def test_the_reference_has_every_public_name(module, sections):
    listed = [name for names in sections.values() for name in names.split() if "." not in name]
    assert sorted(listed) == sorted(set(module.__all__) - {"transforms"})


def test_the_reference_is_as_the_source_gives_it():
    for name, text in reference.pages().items():
        assert (DOCS / name).read_text() == text, "run ./run docs, and commit the pages"


def test_the_errors_that_the_manual_quotes_are_in_the_source():
    sources = [*(TESTS.parent / "pyloader").rglob("*.py"), *(TESTS.parent / "csrc").rglob("*.cpp")]
    code = "".join(map(Path.read_text, sources))
    cells = re.findall(r'^\| ("[^|]*)\|', (DOCS / "errors.md").read_text(), re.MULTILINE)
    quoted = re.findall('"([^"]+)"', "".join(cells))
    assert quoted and [words for words in quoted if words not in code] == []


def test_the_tutorials_job_is_killed_and_sees_the_crops_of_an_unbroken_one(tmp_path, monkeypatch):
    page = DOCS / "index.md"
    run_python(examples(page), cwd=tmp_path)
    (script,) = re.findall(r"```python\n(# train.py\n.*?)```", page.read_text(), re.DOTALL)
    record = 'torch.save(batch["image"], f"{step}-{dist.get_rank()}.crops"); '
    (tmp_path / "train.py").write_text(script.replace("loss = ", record + "loss = "))
    commands = re.findall(r"(?:CRASH_AT=(\d+) )?torchrun .* --nproc-per-node (\d) train.py", page.read_text())
    monkeypatch.chdir(tmp_path)

    def run(crash, ranks):
        """The lines that it printed, and the crops of each step. The last two of an epoch's 11 count as one."""
        monkeypatch.setenv("CRASH_AT", crash)
        printed = torchrun(ranks, "train.py", check=not crash, ends_its_group=True, imported=MODELS)
        crops = collections.defaultdict(set)
        for path in list(tmp_path.glob("*.crops")):
            step = int(path.name.partition("-")[0])
            crops[step - (step % 11 == 10)] |= {crop.numpy().tobytes() for crop in torch.load(path)}
            path.unlink()
        return re.findall(r"epoch (\d), step \d+: (\d+) of (\d+)", printed), crops

    (before, killed), (after, resumed) = itertools.starmap(run, commands)
    assert min(resumed) == 15 and [result[0] for result in before + after] == ["0", "1", "2"]
    assert after[-1][1] == after[-1][2]
    Path("checkpoint.pt").unlink()
    assert killed | resumed == run("", 1)[1]
