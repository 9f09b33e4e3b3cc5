import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from pyloader import Dataset
from pyloader.cli import main
from pyloader.storage.manifest import read_manifest
from pyloader.storage.ranges import open_local

from support import write

fixture = runpy.run_path(str(Path(__file__).with_name("format_2.py")))
FOLDER, SAMPLES = fixture["FOLDER"], fixture["SAMPLES"]


@pytest.mark.parametrize("name", ["zstd", "lz4"])
def test_it_reads_back_whole_and_in_ranges(name):
    assert Dataset(FOLDER / name)[:] == SAMPLES and main(["verify", str(FOLDER / name)]) == 0
    chunk = open_local(str(FOLDER / name), read_manifest(FOLDER / name).chunks[0], True)
    pages = [chunk.read(0, 2**16, True, bool), chunk.read(2**16, chunk.size - 2**16, True, bool)]
    rows, *_, offset, _ = chunk.columns[-1][:7]
    tokens = np.frombuffer(b"".join(pages), np.int64, rows, offset)
    assert tokens.tolist() == [token for sample in SAMPLES for token in sample["tokens"]]


def test_it_is_appended_to_format_1(tmp_path):
    folder = shutil.copytree(FOLDER.with_name("format-1") / "zstd", tmp_path / "copy")
    before, added = Dataset(folder)[:], [{"id": -1, "tokens": [1, 2]}]
    assert write(folder, added, mode="append", compression="zstd")[:] == before + added
