"""Compressed chunks, read in ranges. Arrow's own readers and docs/format.md are the oracles."""

import dataclasses
import json
import random
import struct

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest
from earlier_chunks import as_format_1

from pyloader import CorruptDataError, Dataset, Writer
from pyloader.storage.manifest import read_manifest
from pyloader.storage.ranges import open_local

from support import chunk_files, edit_manifest, record, write

ROWS = 3001
RNG = np.random.default_rng(0)
COLUMNS = {
    "flag": RNG.integers(0, 2, ROWS, np.uint8),  # Padding follows it.
    "noise": RNG.integers(0, 256, (ROWS, 70), np.uint8),  # It does not compress.
    "tokens": RNG.integers(0, 50, (ROWS, 33), np.int32),
    "text": [None if i % 7 == 0 else "é" * (i % 40) for i in range(ROWS)],
}
both = pytest.mark.parametrize("compression", ["zstd", "lz4"])


def written(folder, compression):
    with Writer(folder, compression=compression, durable=False) as writer:
        writer.write_batch(COLUMNS)
    return read_manifest(folder).chunks[0]


def pages_of(chunk, count):
    step = count * chunk.page_bytes
    return [(offset, min(step, chunk.size - offset)) for offset in range(0, chunk.size, step)]


def content(chunk, count=1):
    return b"".join(chunk.read(*pages, True, bool) for pages in pages_of(chunk, count))


@both
def test_any_run_of_pages_gives_the_columns(tmp_path, compression):
    chunk = open_local(str(tmp_path), written(tmp_path, compression), True)
    whole = content(chunk)
    assert len(whole) == chunk.size > 8 * chunk.page_bytes and content(chunk, 3) == content(chunk, 100) == whole
    values = [whole[column[5] :][: column[6]] for column in chunk.columns[1:]]
    expected = [COLUMNS[name].tobytes() for name in ("flag", "noise", "tokens")]
    expected.append("".join(filter(None, COLUMNS["text"])).encode())
    assert [found[: len(wanted)] for found, wanted in zip(values, expected, strict=True)] == expected
    assert all(len(column) == 15 and column[0] == ROWS and column[5] % 8 == 0 for column in chunk.columns)


@both
@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_other_programs_open_the_file(tmp_path, compression, library):
    path = tmp_path / written(tmp_path, compression).name
    if library == "polars":
        found = pytest.importorskip("polars").read_ipc(path).to_dict(as_series=False)
    else:
        found = pa.ipc.open_file(path).read_all().to_pydict()
        assert pa.ipc.open_stream(path.read_bytes()[8:]).read_all().to_pydict() == found
    assert found == {name: column if name == "text" else column.tolist() for name, column in COLUMNS.items()}


@both
def test_the_index_is_as_specified(tmp_path, compression):
    entry = written(tmp_path, compression)
    data = (tmp_path / entry.name).read_bytes()
    assert struct.unpack_from("<8sQQ", data, entry.index) == (b"PYLOADER", 14, 0)
    start = entry.index + 24 + 8 * -(-entry.index // 2**15)
    page, size, nodes, count = struct.unpack_from("<4Q", data, start)
    pieces = np.frombuffer(data, "<u8", 3 * count, start + 32 + 56 * nodes).reshape(-1, 3).tolist()
    decoded = b""
    for (place, offset, length), end in zip(pieces, [piece[0] for piece in pieces[1:]] + [size], strict=True):
        assert place == len(decoded) and place // page == (end - 1) // page
        piece = data[offset : offset + length]
        if compression == "zstd":
            decoded += pa.decompress(piece, end - place, "zstd", asbytes=True)
        else:
            decoded += piece[4:] if piece[3] >> 7 else pa.decompress(piece[4:], end - place, "lz4_raw", asbytes=True)
    rows, *_, offset, length = struct.unpack_from("<7Q", data, start + 32 + 56 * 3)
    assert (rows, decoded[offset : offset + length][: ROWS * 33 * 4]) == (ROWS, COLUMNS["tokens"].tobytes())


@both
@pytest.mark.parametrize("samples", [[None], [{}], [{"a": []}], [1]], ids=str)
def test_chunks_with_hardly_any_bytes(tmp_path, compression, samples):
    assert list(write(tmp_path, samples, compression=compression)) == samples
    chunk = open_local(str(tmp_path), read_manifest(tmp_path).chunks[0], True)
    assert len(content(chunk)) == chunk.size <= 16


@both
def test_damage_spoils_only_its_pages(tmp_path, compression):
    entry = written(tmp_path, compression)
    chunk, path = open_local(str(tmp_path), entry, True), tmp_path / entry.name
    data = bytearray(path.read_bytes())
    data[entry.index // 3] ^= 1
    path.write_bytes(data)
    errors = []
    for pages in pages_of(chunk, 1):
        try:
            chunk.read(*pages, True, bool)
        except CorruptDataError as error:
            errors.append(str(error))
    assert 1 <= len(errors) <= 2 and all(f"{path} is damaged: bytes" in error for error in errors)
    path.write_bytes(data[:-1])
    with pytest.raises(CorruptDataError, match="is cut short"):
        chunk.read(0, chunk.page_bytes, True, bool)
    path.unlink()
    with pytest.raises(CorruptDataError, match=f"{entry.name} is missing"):
        open_local(str(tmp_path), entry, True)


@both
def test_indexes_whose_checksums_were_made_to_fit(tmp_path, compression):
    entry, draw, outcomes = written(tmp_path, compression), random.Random(0), set()
    path, start = tmp_path / entry.name, entry.index + 24 + 8 * -(-entry.index // 2**15)
    original, sound = path.read_bytes(), content(open_local(str(tmp_path), entry, True))
    _, _, nodes, count = struct.unpack_from("<4Q", original, start)
    with open(path, "r+b", buffering=0) as file:
        for word in [*range(4)] * 30 + [*range(4, 4 + 7 * nodes + 3 * count)] * 3:
            tail, at = bytearray(original[entry.index :]), start - entry.index + 8 * word
            (old,) = struct.unpack_from("<Q", tail, at)
            struct.pack_into("<Q", tail, at, draw.choice([0, old + 1, old - 1, 2 * old, 2**40, 2**63, -1]) % 2**64)
            file.seek(entry.index), file.write(tail)
            try:
                forged = dataclasses.replace(entry, checksum=google_crc32c.value(bytes(tail)))
                found = content(open_local(str(tmp_path), forged, True))
            except CorruptDataError:
                found = None
            assert found in (None, sound)
            outcomes.add(found is None)
    assert outcomes == {True, False}


def test_only_framed_chunks_need_version_2(tmp_path):
    def described(name):
        data = json.loads((tmp_path / name / "manifest.json").read_text())
        flags = [chunk.get("framed") for chunk in data["chunks"]]
        return data["version"], flags, read_manifest(tmp_path / name).has_ranges

    write(tmp_path / "plain", [record(1)])
    write(tmp_path / "framed", [record(1)], compression="lz4")
    with as_format_1():
        write(tmp_path / "old", [record(1)], compression="zstd")
    assert list(map(described, ["plain", "framed", "old"])) == [
        (1, [None], True),
        (2, [True], True),
        (1, [None], False),
    ]

    for name, compression in (("old", "zstd"), ("framed", None)):
        dataset = write(tmp_path / name, [record(2)], compression=compression, mode="append")
        assert [sample["name"] for sample in dataset] == ["sample 1", "sample 2"] and dataset.lengths("ids").sum() == 3
    assert list(map(described, ["old", "framed"])) == [(2, [None, True], False), (2, [True, None], False)]
    assert len(chunk_files(tmp_path / "old")) == 2

    edit_manifest(tmp_path / "plain", lambda data: data["chunks"][0].update(framed=True))
    with pytest.raises(CorruptDataError, match="cannot have framed=True"):
        Dataset(tmp_path / "plain")
