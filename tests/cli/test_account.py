"""`pyloader inspect` says how a source was read, and what was left out."""

import json

import pytest
from trees import tree

from pyloader.cli import main

from support import write


@pytest.fixture
def account(capsys):
    def run(*arguments):
        assert main(["inspect", *map(str, arguments), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        return facts["format"], facts["files"], {reason: one["first"] for reason, one in facts["left_out"].items()}

    return run


def test_a_split_of_files(tmp_path, account, capsys):
    tests = [f"test/{number}.parquet" for number in range(2)]
    tree(tmp_path, "train/0.parquet", "train/1.parquet -> 0.parquet", "train/_SUCCESS", "README.md", *tests)
    left_out = {
        "documentation": ["README.md"],
        "not of this split": ["test/"],
        "a link to a file that is read": ["train/1.parquet"],
        "hidden": ["train/_SUCCESS"],
    }
    assert account(tmp_path, "--split", "train") == ("parquet", 1, left_out)
    assert account(tmp_path / "test/*") == ("parquet", 2, {})
    assert main(["inspect", str(tree(tmp_path / "test", *(f"{n}.md5" for n in range(7))))]) == 0
    said = capsys.readouterr().out
    assert "parquet, from 2 files" in said and "checksums  0.md5, 1.md5, 2.md5, 3.md5, 4.md5 and 2 more" in said
    assert main(["inspect", str(tmp_path)]) == 1 and "\n  2 parquet files" in capsys.readouterr().err


def test_subfolders_that_give_no_rows(tmp_path, account):
    tree(tmp_path, "k=1/a/0.parquet", "k=2/a/0.parquet", "k=3 -> k=2", "notes/index.md")
    left_out = {"a link to files that are read": ["k=3/"], "has no data": ["notes/"]}
    assert account(tmp_path, "--partitioning", "hive") == ("parquet", 2, left_out)


def test_folders_that_are_read_whole(tmp_path, account):
    tree(tmp_path / "a", "cat/0.png", "cat/._0.png", "cat/0.xml", "dog/1.png", "dog/1.png.txt", "mean.npy")
    assert account(tmp_path / "a") == (
        "images",
        None,
        {"hidden": ["cat/._0.png"], "not an image": ["cat/0.xml", "mean.npy"]},
    )
    write(tmp_path / "b", [1])
    format, _, left_out = account(tree(tmp_path / "b", "labels.csv"))
    assert format == "pyloader" and left_out["beside the manifest"] == ["labels.csv"]


def test_files_and_types(tmp_path, account, capsys):
    tree(tmp_path, "train.csv", "images/0.png", "masks/0.png")
    flags = ["--files", "image=images/{key}.png", "--files", "mask=masks/{key}.png", "--types", "mask=image:L"]
    assert account(tmp_path, *flags) == ("files", 2, {"fits no template": ["train.csv"]})
    assert main(["inspect", str(tmp_path), *flags]) == 0 and "mode='L'" in capsys.readouterr().out
    assert account(tmp_path / "train.csv", "--files", "image=images/{id}.png") == ("csv", 1, {})
    assert main(["inspect", str(tmp_path), *flags[:4], "--types", "mask=picture"]) == 2
