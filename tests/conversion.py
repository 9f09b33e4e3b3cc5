"""Runs `pyloader convert` as a user would."""

import contextlib
import io
import tempfile
from pathlib import Path

from pyloader import Dataset
from pyloader.cli import main


def _run(source, flags):
    output, messages = Path(tempfile.mkdtemp(dir=Path(source).parent.parent)), io.StringIO()
    with contextlib.redirect_stderr(messages):
        status = main(["convert", str(source), str(output), "--quiet", *flags])
    return status, output, messages.getvalue()


def convert(source, *flags):
    """The dataset, and the notes."""
    status, output, messages = _run(source, flags)
    assert status == 0, messages
    return Dataset(output), messages


def refusal(source, *flags, status=1):
    found, output, messages = _run(source, flags)
    assert found == status and not list(output.iterdir()), messages
    return messages


def file(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name
