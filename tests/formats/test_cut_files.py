"""A mapped file that another program cuts or saves again gives the old rows or an error, and never a signal."""

import os
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
from shards import write_tar

from pyloader import CorruptDataError, Dataset, Loader, pack, save, token_files

from support import chunk_files, python_command, write

ROWS, WIDTH = 400, 64


def rows_from(first):
    return np.arange(first, first + ROWS, dtype=np.uint16).repeat(WIDTH).reshape(ROWS, WIDTH)


def own_chunk(folder, rows, **options):
    write(folder / "d", ({"x": row} for row in rows))
    return chunk_files(folder / "d")[0], Dataset(folder / "d", **options)


def npy(folder, rows):
    np.save(folder / "x.npy", rows)
    np.save(folder / "y.npy", rows[:, 0])
    return folder / "x.npy", Dataset([folder / "x.npy", folder / "y.npy"])


def tokens(folder, rows):
    rows.tofile(folder / "a.bin")
    return folder / "a.bin", pack(token_files(folder / "a.bin", dtype="uint16"), "tokens", WIDTH)


def arrow(folder, rows, compression="uncompressed"):
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.reshape(-1), WIDTH)})
    pyarrow.feather.write_feather(table, folder / "a.arrow", compression, chunksize=20)
    return folder / "a.arrow", Dataset(folder / "a.arrow", memory_bytes=3000)


def tar(folder, rows):
    write_tar(folder / "a.tar", {f"{number:04}.x": row.tobytes() for number, row in enumerate(rows)})
    return folder / "a.tar", Dataset(folder / "a.tar")


FORMATS = {
    "chunk": own_chunk,
    "unverified chunk": lambda folder, rows: own_chunk(folder, rows, verify=False),
    "npy": npy,
    "tokens": tokens,
    "arrow": arrow,
    "compressed arrow": lambda folder, rows: arrow(folder, rows, "lz4"),
    "tar": tar,
}
CHANGES = {
    "emptied": lambda path, other: os.truncate(path, 0),
    "halved": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "saved again": lambda path, other: shutil.copyfile(other, path),
}


def opened(tmp_path, form):
    """The file, its dataset, and a file of the same form with other rows."""
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    other, _ = FORMATS[form](tmp_path / "new", rows_from(5000))
    return *FORMATS[form](tmp_path / "old", rows_from(1)), other


def firsts(batch):
    """The first value of each row, all of whose values must be the same."""
    rows = batch["tokens" if "tokens" in batch else "x"]
    rows = np.array([np.frombuffer(row, np.uint16) for row in rows]) if isinstance(rows, list) else rows.numpy()
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", FORMATS)
def test_a_change_during_a_loop(tmp_path, form, change):
    path, dataset, other = opened(tmp_path, form)
    loader, seen = Loader(dataset, 10, device="cpu", depth=0), []
    assert len(list(loader)) == ROWS // 10  # Every block has been checked.
    with pytest.raises(CorruptDataError, match=path.name):
        for number, batch in enumerate(loader):
            seen += firsts(batch)
            if number == 2:
                CHANGES[change](path, other)
    assert seen == list(range(1, 1 + len(seen))) and loader.state_dict()["position"] == len(seen)
    with pytest.raises(CorruptDataError, match=path.name):
        dataset[ROWS - 1]


@pytest.mark.parametrize("form", ["chunk", "npy", "tokens", "arrow"])
def test_a_change_while_threads_read(tmp_path, form):
    path, dataset, other = opened(tmp_path, form)
    loader = Loader(dataset, 50, shuffle=True, device="cpu", num_threads=3)
    saving = threading.Timer(0.02, shutil.copyfile, (other, path))
    with pytest.raises(CorruptDataError, match=path.name):
        saving.start()
        while True:
            assert sorted(row for batch in loader for row in firsts(batch)) == list(range(1, 1 + ROWS))
    saving.join()


@pytest.mark.parametrize("form", ["chunk", "npy", "tokens", "arrow"])
def test_a_write_that_cuts_nothing(tmp_path, form):
    path, dataset, other = opened(tmp_path, form)
    loader = Loader(dataset, 10, device="cpu", depth=0)
    list(loader)
    next(loop := iter(loader))
    time.sleep(0.02)  # A file's times move in ticks.
    with open(path, "r+b") as file:
        file.write(other.read_bytes()[:40_000])
    with pytest.raises(CorruptDataError, match=path.name):
        next(loop)


def test_a_touched_chunk_is_read_on(tmp_path):
    path, dataset, _ = opened(tmp_path, "chunk")
    seen = []
    for batch in Loader(dataset, 100, device="cpu", depth=0):
        seen += firsts(batch)
        time.sleep(0.01)
        path.touch()
    assert seen == list(range(1, 1 + ROWS))


def test_a_cut_within_the_last_page(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    dataset = Dataset(tmp_path / "a.npy")
    os.truncate(tmp_path / "a.npy", 500)
    with pytest.raises(CorruptDataError, match=r"a\.npy"):
        dataset[99]


def test_only_the_rows_of_that_file_are_skipped(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.arange(20) + 20 * number)
    dataset = Dataset(tmp_path)
    loader, seen = Loader(dataset, 10, device="cpu", depth=0, on_error="skip"), set()
    for batch in loader:
        seen |= set(batch.tolist())
        np.save(tmp_path / "1.npy", np.full(20, -1))
    assert seen == {*range(20), *range(40, 60)} and sorted(loader.skipped) == list(range(20, 40))
    with pytest.raises(CorruptDataError, match=r"1\.npy"):
        save(dataset, tmp_path.with_suffix(".copy"))


def test_a_download_that_is_cut_in_the_cache(tmp_path):
    write(url := f"memory://{tmp_path.name}/data", ({"x": row} for row in rows_from(1)), durable=True)
    dataset = Dataset(url, cache_dir=tmp_path)
    assert dataset[0]["x"][0] == 1
    os.truncate(*tmp_path.glob("*.chunk"), 0)
    with pytest.raises(CorruptDataError, match=f"{url}/chunk-"):
        dataset[ROWS - 1]


@pytest.mark.slow
def test_other_handlers_of_the_signal(tmp_path):
    script = """
        import faulthandler, mmap, os, numpy as np, torch, pyloader

        def cut():
            np.save(sys.argv[1], np.ones(100_000))
            dataset = pyloader.Dataset(sys.argv[1])
            dataset[0]
            return dataset, lambda *_: os.truncate(sys.argv[1], 0)

        def fails(read):
            try:
                read()
            except pyloader.CorruptDataError:
                print("refused", flush=True)

        dataset, truncate = cut()
        fails(lambda: list(torch.utils.data.DataLoader(dataset, num_workers=1, worker_init_fn=truncate)))
        for switch in (faulthandler.enable, faulthandler.disable, faulthandler.enable):
            dataset, truncate = cut()
            switch()
            truncate()
            fails(lambda: dataset[50_000])

        dataset, truncate = cut()
        with open(sys.argv[1], "rb") as file:
            own = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        truncate()
        own[50_000]
    """
    ended = subprocess.run(python_command(script, tmp_path / "a.npy"), capture_output=True, text=True, timeout=120)
    assert ended.stdout == "refused\n" * 4
    assert ended.returncode == -signal.SIGBUS and ended.stderr.count("Fatal Python error: Bus error") == 1
