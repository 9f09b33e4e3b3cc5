"""Rows that are not in the page cache."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest

from pyloader import Dataset, Loader, Writer

from support import check_records, chunk_files, record, write


def evict(folder):
    for path in chunk_files(folder):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_storage():
    counts = Path("/proc/self/io")
    return int(re.search(r"^read_bytes: (\d+)", counts.read_text(), re.M)[1]) if counts.exists() else 0


def test_a_shuffle_reads_its_rows_and_not_what_lies_around_them(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write_batch({"row": np.arange(30_000, dtype=np.int32).repeat(1024).reshape(-1, 1024)})
    evict(tmp_path)
    loop = iter(Loader(Dataset(tmp_path, verify=False), 8, shuffle=True, depth=0, index_key="index", device="cpu"))
    next(loop)  # This one finds out that the rows are not cached.
    before = bytes_from_storage()
    for batch in itertools.islice(loop, 50):
        assert (batch["row"] == batch["index"][:, None]).all()
    if not (read := bytes_from_storage() - before):
        pytest.skip("this file system does not count what it reads, or has read it all")
    assert read <= 400 * 4 * 4096


@pytest.mark.parametrize("access", ["mmap", "pread"])
def test_a_cold_epoch_is_whole(tmp_path, access):
    write(tmp_path, map(record, range(3000)), chunk_bytes="4KB")
    evict(tmp_path)
    loader = Loader(Dataset(tmp_path, access=access), 8, shuffle=True, device="cpu")
    assert sorted(i for batch in loader for i in check_records(batch)) == list(range(3000))
