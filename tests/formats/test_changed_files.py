"""An open dataset is the files that were opened."""

import os
import pickle
import shutil
import time

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from pyloader import CorruptDataError, Dataset, Loader, mix, pack

from support import chunk_files, ids_of, write

IDS = list(range(1000, 2000))
SAVE = {
    "parquet": lambda table, path: pq.write_table(table, path, 100, compression=None, use_dictionary=False),
    "compressed": lambda table, path: pyarrow.feather.write_feather(table, path, "lz4", chunksize=100),
    "mapped": lambda table, path: pyarrow.feather.write_feather(table, path, "uncompressed", chunksize=100),
}
OTHERS = {
    "other rows": list(range(5000, 6000)),
    "fewer rows": IDS[:150],
    "the same statistics": [i for start in range(0, 1000, 100) for i in IDS[start : start + 100][::-1]],
}


def opened(form, path):
    SAVE[form](pa.table({"id": IDS}), path)
    os.utime(path, (0, 0))  # As if it had not been written within this tick of the clock.
    return Dataset(path, memory_bytes=3000)


@pytest.mark.parametrize("form", SAVE)
@pytest.mark.parametrize("other", OTHERS)
def test_a_file_that_is_replaced_during_a_loop(tmp_path, form, other):
    loop = iter(Loader(opened(form, tmp_path / "a"), 100, device="cpu", depth=0))
    seen = [next(loop)]
    SAVE[form](pa.table({"id": OTHERS[other]}), tmp_path / "new")
    os.replace(tmp_path / "new", tmp_path / "a")
    if form == "mapped":
        assert ids_of([*seen, *loop]) == IDS
    else:
        with pytest.raises(CorruptDataError, match="a was changed or replaced"):
            next(loop)


@pytest.mark.parametrize("form", SAVE)
@pytest.mark.parametrize("other", OTHERS)
def test_a_file_that_is_overwritten_between_epochs(tmp_path, form, other):
    loader = Loader(mix([opened(form, tmp_path / "a")]), 100, device="cpu")
    assert ids_of(loader) == IDS
    SAVE[form](pa.table({"id": OTHERS[other]}), tmp_path / "a")
    with pytest.raises(CorruptDataError, match="a was changed or replaced"):
        list(loader)


@pytest.mark.parametrize("form", SAVE)
def test_a_pickle_takes_a_copy_of_its_file_and_no_other(tmp_path, form):
    pickled = pickle.dumps(opened(form, tmp_path / "a"))
    os.replace(shutil.copyfile(tmp_path / "a", tmp_path / "copy"), tmp_path / "a")
    assert ids_of(Loader(pickle.loads(pickled), 100, device="cpu")) == IDS
    SAVE[form](pa.table({"id": OTHERS["other rows"]}), tmp_path / "a")
    with pytest.raises(CorruptDataError, match="changed or replaced"):
        pickle.loads(pickled)[0]


@pytest.mark.parametrize("access", ["mmap", "pread"])
@pytest.mark.parametrize("view", [lambda one: one, lambda one: mix([one]), lambda one: pack(one, "tokens", 8)])
def test_a_chunk_that_is_overwritten_between_epochs(tmp_path, access, view):
    write(tmp_path, ({"tokens": [i] * 8} for i in range(1000)))
    loader, (path,) = Loader(view(Dataset(tmp_path, access=access)), 100, device="cpu"), chunk_files(tmp_path)
    first = [batch["tokens"].tolist() for batch in loader]
    time.sleep(0.02)  # A file's times move in ticks.
    path.touch()
    assert [batch["tokens"].tolist() for batch in loader] == first
    time.sleep(0.02)
    with open(path, "r+b") as file:
        file.seek(40_000)
        file.write(b"\xff")
    with pytest.raises(CorruptDataError, match="checksum"):
        list(loader)
    os.truncate(path, 100)
    with pytest.raises(CorruptDataError, match="cut short"):
        list(loader)
