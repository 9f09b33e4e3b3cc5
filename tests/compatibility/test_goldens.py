"""Pins the batches and states of a Loader over every kind of source. `python test_goldens.py` adds new kinds."""

import json
import tempfile
from pathlib import Path

import pytest

from every_source import SOURCES, digest, loader_of, record

FILE = Path(__file__).with_name("goldens.json")


def digests(loader):
    batches, states = zip(*record(loader), strict=True)
    return {"batches": digest(batches), "states": digest(states)}


@pytest.mark.parametrize("name", SOURCES)
def test_batches_and_states_are_as_recorded(name, tmp_path):
    assert digests(loader_of(name, tmp_path)) == json.loads(FILE.read_text())[name]


if __name__ == "__main__":
    known = json.loads(FILE.read_text()) if FILE.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        goldens = {name: known.get(name) or digests(loader_of(name, Path(folder))) for name in SOURCES}
    lines = (f"  {json.dumps(name)}: {json.dumps(golden)}" for name, golden in goldens.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
