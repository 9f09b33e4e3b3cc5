import json
import runpy
import shutil
from pathlib import Path

import pytest

from pyloader import Dataset
from pyloader.cli import main

from support import assert_same, write

fixture = runpy.run_path(str(Path(__file__).with_name("format_1.py")))
FOLDER, SAMPLES = fixture["FOLDER"], [fixture["sample"](i) for i in range(fixture["COUNT"])]
RESUMES = json.loads((FOLDER / "resumes.json").read_text())


def comparable(sample):
    return {**sample, "image": (sample["image"].size, sample["image"].tobytes()), "map": dict(sample["map"])}


def test_every_type_reads_back():
    assert_same(list(map(comparable, Dataset(FOLDER / "plain"))), list(map(comparable, SAMPLES)))
    for name in ("zstd", "lz4"):
        assert Dataset(FOLDER / name)[:] == [{"id": sample["id"], "tokens": sample["tokens"]} for sample in SAMPLES]
    assert [main(["verify", str(FOLDER / name)]) for name in ("plain", "zstd", "lz4")] == [0] * 3


def test_it_takes_an_append(tmp_path):
    dataset = write(shutil.copytree(FOLDER / "plain", tmp_path / "copy"), SAMPLES[:2], mode="append")
    assert_same(list(map(comparable, dataset)), list(map(comparable, SAMPLES + SAMPLES[:2])))


@pytest.mark.parametrize("name", RESUMES)
def test_states_resume_in_the_pinned_order(name):
    loader, saved = fixture["loaders"](5)[name], RESUMES[name]
    loader.load_state_dict(saved["state"])
    assert loader.state_dict() == saved["state"]
    assert [fixture["trace"](loader), fixture["trace"](loader)] == [saved["rest"], saved["next epoch"]]
