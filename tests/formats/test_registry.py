"""The registry of formats, which both `Dataset` and `pyloader convert` go through."""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pyloader
from pyloader import Dataset, DatasetNotFoundError, Loader, StorageError, UsageError, token_files
from pyloader.formats import registry
from pyloader.formats.arrow import ArrowTables, of_table
from pyloader.formats.base import Format
from pyloader.formats.listing import find
from pyloader.formats.opening import is_file_list

from conversion import convert, file, refusal
from support import ids_of


class ToyFormat(Format):
    """Each byte of a file is a sample."""

    name = "toy"
    suffixes = (".toy",)
    opens_in_place = True

    @classmethod
    def open(cls, listing, options):
        table = pa.table({"id": [byte for path in listing.paths for byte in Path(path).read_bytes()]})
        return ArrowTables(listing.name, functools.partial(of_table, table), options.columns)

    def samples(self, advance, *, surveying):
        return ((str(path), {"id": byte}) for path in self.paths for byte in path.read_bytes())


def test_a_new_format_needs_only_its_class_and_a_place_in_the_registry(tmp_path, request):
    paths = [file(tmp_path, f"data/train-{n}.toy", bytes([n, n + 1])) for n in (2, 10)]
    folder, expected = file(tmp_path, "data/README.md", "").parent, [{"id": n} for n in (2, 3, 10, 11)]
    with pytest.raises(DatasetNotFoundError):
        Dataset(folder)
    assert not is_file_list(paths)

    request.addfinalizer(lambda: registry.FORMATS.remove(ToyFormat))
    registry.FORMATS.append(ToyFormat)
    assert Dataset(tmp_path, split="train")[:] == expected
    for source in (folder, folder / "*.toy", folder / "train-{2,10}.toy"):
        assert Dataset(source)[:] == convert(source)[0][:] == expected
    assert "README.md" in convert(folder, "--format", "toy")[1]
    assert ids_of(Loader(paths, 2, device="cpu")) == [2, 3, 10, 11]

    file(folder, "b.npy", "")
    assert f"1 npy file (b.npy): pyloader convert {folder}/b.npy OUTPUT\n" in refusal(folder, status=2)
    with pytest.raises(UsageError, match=r"(?s)several formats.*2 toy files .*: Dataset\("):
        Dataset(folder)


def test_the_listing_of_a_folder_leaves_nothing_out(tmp_path):
    for name in ("a.csv", "_SUCCESS", "day=1/b.csv", "more/c.csv", ".git/d"):
        file(tmp_path, name, "")

    def names(depth):
        return {entry.name + "/" * entry.is_folder for entry in find(tmp_path).list(depth).entries}

    always = {"a.csv", "_SUCCESS", ".git/"}
    assert names("top") == {*always, "day=1/", "more/"}
    assert names("all") == {*always, "day=1/b.csv", "more/c.csv"}


def test_a_shard_that_is_a_dangling_link_is_refused(tmp_path):
    (folder := tmp_path / "data/part").mkdir(parents=True)
    pq.write_table(pa.table({"id": [0]}), folder / "train-0.parquet")
    (folder / "train-1.parquet").symlink_to("gone")
    assert "train-1.parquet does not exist" in refusal(folder)
    for source, split in ((folder, None), (folder.parent, "train")):
        with pytest.raises(DatasetNotFoundError, match=r"train-1\.parquet does not exist"):
            Dataset(source, split=split)


def test_a_folder_of_splits_is_not_converted_whole(tmp_path):
    file(tmp_path, "data/train/a.csv", "id\n1")
    assert f"pyloader convert {tmp_path}/data/train OUTPUT" in refusal(tmp_path / "data")


def test_a_path_that_cannot_be_reached_is_not_called_missing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(StorageError, match=r"cannot read .*loop/data: Too many levels"):
        Dataset(tmp_path / "loop" / "data")


def test_token_files_take_braces_too(tmp_path):
    for number in range(3):
        file(tmp_path, f"{number}.bin", bytes([number]))
    assert [row["tokens"].tolist() for row in token_files(tmp_path / "{1..2}.bin", dtype="uint8")] == [[1], [2]]


@pytest.mark.parametrize("name", ["a.parquet", "a.ARROW", "a.feather", "a.tar", "a.npy"])
def test_a_list_of_data_files_is_opened(name):
    assert is_file_list([name, Path("b", name)]) and is_file_list((f"https://127.0.0.1/{name}?signature=x",))


@pytest.mark.parametrize("source", [["a.jpg", "b.png"], ["a.txt"], ["a.doc"], ["a.tar", "word"], ["a.tar", 1], []])
def test_any_other_list_is_a_dataset_of_its_items(source):
    assert not is_file_list(source)


def test_braces_in_a_folders_name_are_text(tmp_path):
    (folder := tmp_path / "run{1,2}").mkdir()
    np.arange(4, dtype="uint16").tofile(folder / "a.bin")
    (document,) = pyloader.token_files(folder / "*.bin", dtype="uint16")
    assert document["tokens"].tolist() == [0, 1, 2, 3]


def test_a_folder_with_a_data_files_name_is_not_left_out(tmp_path):
    (tmp_path / "more.npy").mkdir()
    for name in ("a.npy", "more.npy/b.npy"):
        np.save(tmp_path / name, np.arange(3))
    with pytest.raises(pyloader.UsageError, match=r"more\.npy/b\.npy"):
        pyloader.Dataset(tmp_path)
    with pytest.raises(pyloader.UsageError, match=r"more\.npy is a folder"):
        pyloader.Dataset(tmp_path / "*.npy")


@pytest.mark.filterwarnings("error")
def test_split_cannot_apply_to_a_list(tmp_path):
    for name in (names := [tmp_path / "train.npy", tmp_path / "val.npy"]):
        np.save(name, np.arange(3))
    with pytest.raises(pyloader.UsageError, match="split cannot apply to a list"):
        pyloader.Dataset(names, split="train")
