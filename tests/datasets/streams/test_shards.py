"""Shards as people publish them, and damaged ones."""

import bz2
import errno
import gzip
import importlib
import io
import json
import lzma
import os
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pyloader
from pyloader import CorruptDataError, Loader, StorageError, UsageError, repeat, stream

from corpora import as_lines, document, with_small_groups, write_shards
from support import ids_of

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

ROWS = [{"id": i, "text": f"é\u2028{i}\x85\x0c"} for i in range(40)]
PLAIN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
HALF = len(PLAIN) // 2 + 3  # Inside a line.
BOM = "\ufeff".encode()


def with_a_long_window(content):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


SPELLINGS = {
    "a.jsonl": PLAIN[:-1],
    "crlf.ndjson": PLAIN.replace(b"\n", b"\r\n"),
    "cr.jsonl": PLAIN.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n" + PLAIN.replace(b"\n", b"\n \t\n\n"),
    "marks.jsonl": BOM + PLAIN.replace(b'{"id": 20', BOM + b'{"id": 20'),
    "wide.jsonl": PLAIN.decode().encode("utf-16"),
    "members.json.gz": gzip.compress(PLAIN[:HALF]) + gzip.compress(b"") + gzip.compress(PLAIN[HALF:]) + bytes(9),
    "unpacked.jsonl.gz": PLAIN,
    "frames.jsonl.zst": zstd.compress(PLAIN[:HALF]) + zstd.compress(b"") + zstd.compress(PLAIN[HALF:]),
    "parallel.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(PLAIN),
    "long.jsonl.zst": with_a_long_window(PLAIN),
    "UPPER.JSONL.BZ2": bz2.compress(PLAIN[:HALF]) + bz2.compress(b"") + bz2.compress(PLAIN[HALF:]),
    "padded.jsonl.xz": lzma.compress(PLAIN[:HALF]) + bytes(4) + lzma.compress(PLAIN[HALF:]) + bytes(8),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_reads_like_the_clean_file(tmp_path, monkeypatch, name):
    with_small_groups(monkeypatch, 200)
    (tmp_path / name).write_bytes(SPELLINGS[name])
    assert list(stream(tmp_path / name)) == ROWS
    assert sorted(ids_of(Loader(stream(tmp_path), 3, shuffle=True, lanes=4))) == list(range(40))


def test_text_lines(tmp_path):
    (tmp_path / "a.txt").write_bytes(BOM + "  one\u2028line \r\n\r\n# two\x0c2\n".encode() + BOM + b"=3")
    assert list(stream(tmp_path / "a.txt")) == [{"text": "  one\u2028line "}, {"text": "# two\x0c2"}, {"text": "=3"}]


@pytest.mark.parametrize("rows", [7, 1000])
def test_parquet(tmp_path, monkeypatch, rows):
    with_small_groups(monkeypatch)
    documents = list(map(document, range(200)))
    for shard in range(2):
        pq.write_table(pa.Table.from_pylist(documents[100 * shard :][:100]), tmp_path / f"{shard}.parquet", rows)
    assert list(stream(tmp_path)) == documents
    assert list(stream(tmp_path, columns=["id"])) == [{"id": i} for i in range(200)]
    loaders = [Loader(stream(tmp_path), 9, shuffle=True, lanes=4) for _ in range(2)]
    ids = ids_of(batch for _, batch in zip(range(12), loaders[0], strict=False))
    loaders[1].load_state_dict(loaders[0].state_dict())
    assert sorted(ids + ids_of(loaders[1])) == list(range(200))
    with pytest.raises(pyloader.SchemaError, match=r"0\.parquet lacks the column 'txt'"):
        list(stream(tmp_path, columns=["txt"]))


def skipping(source, **options):
    loader = Loader(source, 4, shuffle=True, lanes=4, on_error="skip", **options)
    return sorted(ids_of(loader)), [one.reason for one in loader.skipped]


@pytest.mark.parametrize(
    "line", [b'{"id": 5, "text": "cut', b'{"id": 5, "text": "caf\xe9"}', b"[5]", b'{"text": ""}', b'{"id": 5, "id": 6}']
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes(b"\n" + as_lines(ROWS[:5]) + line + b"\n" + as_lines(ROWS[6:]))
    source = stream(tmp_path, columns=["id"])
    with pytest.raises(CorruptDataError, match=r"a\.jsonl, line 7\b"):
        list(Loader(source, 4, shuffle=True))
    ids, (reason,) = skipping(source)
    assert ids == [i for i in range(40) if i != 5] and "a.jsonl, line 7" in reason


def test_a_data_frame_on_one_line_is_no_sample(tmp_path):
    (tmp_path / "a.json").write_text('{"text":{"0":"a","1":"b"}}')
    with pytest.raises(CorruptDataError, match="lines=True"):
        list(stream(tmp_path))


def test_too_many_bad_lines(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(PLAIN + b"?\n" * 9)
    assert len(skipping(stream(tmp_path), max_errors=9)[1]) == 9
    with pytest.raises(CorruptDataError, match="max_errors=8"):
        skipping(stream(tmp_path), max_errors=8)


WHOLE = as_lines(map(document, range(100, 4000)))
DAMAGED = {
    "cut.jsonl.gz": gzip.compress(WHOLE)[:-9000],
    "no-trailer.jsonl.gz": gzip.compress(WHOLE)[:-3],
    "bad-checksum.jsonl.gz": gzip.compress(WHOLE)[:-8] + bytes(8),
    "cut.jsonl.zst": zstd.compress(WHOLE)[:-9000],
    "empty.jsonl.gz": b"",
    "pointer.jsonl": b"version https://git-lfs.github.com/spec/v1\n",
    "page.jsonl.gz": b"<!DOCTYPE html>\n<p>Not found",
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_shard_is_named_or_its_rest_skipped(tmp_path, name):
    write_shards(tmp_path, [100])
    (tmp_path / name).write_bytes(DAMAGED[name])
    with pytest.raises(CorruptDataError, match=rf"{name}, line \d+: this and the rest"):
        list(stream(tmp_path))
    ids, (reason,) = skipping(stream(tmp_path))
    assert ids == list(range(len(ids))) and f"{name}, line {len(ids) - 99}:" in reason
    assert len(ids) > 2000 if len(DAMAGED[name]) > 100 else len(ids) == 100


@pytest.mark.parametrize("codec, suffix", [(gzip, "gz"), (zstd, "zst"), (bz2, "bz2"), (lzma, "xz")])
def test_damage_at_the_start_of_a_later_member_is_no_end(tmp_path, codec, suffix):
    for later in b"?" + codec.compress(PLAIN)[1:], codec.compress(PLAIN)[:20]:
        (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(codec.compress(PLAIN) + later)
        for read in stream, pyloader.Dataset:
            with pytest.raises(CorruptDataError, match=f"a.jsonl.{suffix}"):
                list(read(path))


def test_damaged_parquet(tmp_path):
    table = pa.table({"id": range(300)})
    pq.write_table(table, path := tmp_path / "a.parquet", 100, write_page_checksum=True, use_dictionary=False)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(1).column(0).data_page_offset + 200] ^= 1
    path.write_bytes(content)
    (tmp_path / "b.parquet").write_bytes(content[:-50])
    with pytest.raises(CorruptDataError, match=r"a\.parquet, row 100"):
        list(stream(tmp_path))
    ids, reasons = skipping(stream(tmp_path))
    assert ids == [*range(100), *range(200, 300)] and len(reasons) == 2


def test_a_line_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("pyloader.formats.shards.files.MAX_LINE", 100)
    (tmp_path / "a.txt").write_text("short\n" + "x" * 100)
    with pytest.raises(CorruptDataError, match=r"line 2.*limit of 100"):
        list(stream(tmp_path))


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".parquet"])
def test_a_failed_read_is_never_skipped(tmp_path, monkeypatch, suffix):
    class Failing(io.FileIO):
        def readinto(self, *_):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        read = readinto

    path = tmp_path / f"0{suffix}"
    pq.write_table(pa.table({"id": [1]}), path) if suffix == ".parquet" else write_shards(tmp_path, [9], suffix=suffix)
    source = stream(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match=f"0{suffix}.*Input/output"):
        patch.setattr(io, "FileIO", Failing)
        skipping(source)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StorageError, match="has changed"):
        skipping(source)
    path.unlink()
    with pytest.raises(StorageError, match=f"0{suffix}: No such file"):
        skipping(source)


def test_a_function_reads_tars(tmp_path):
    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for i in range(10 * shard, 10 * shard + 10):
                tar.addfile(tarfile.TarInfo(str(i)))

    def read(path):
        sample = {}  # Each sample is the same object.
        with tarfile.open(path, "r|") as tar:
            for member in tar:
                sample["id"] = int(member.name)
                yield sample

    def double(sample):
        sample["id"] *= 2
        return sample

    source = stream(tmp_path / "*.tar", read).map(double)
    assert sorted(ids_of(Loader(source, 4, shuffle=True))) == list(range(0, 60, 2))
    assert set(ids_of(Loader(repeat(source, 300), 4, shuffle=True, lanes=8))) == set(range(0, 60, 2))


def test_only_the_damage_that_a_function_reports_is_skipped():
    def failing(error):
        def read(shard):
            yield from ({"id": 3 * shard + i} for i in range(3))
            if shard == 1:
                raise error

        return stream([0, 1, 2], read)

    ids, (reason,) = skipping(failing(CorruptDataError("a bad header")))
    assert ids == list(range(9)) and "shard 1, sample 3" in reason and "a bad header" in reason
    with pytest.raises(EOFError) as raised:
        skipping(failing(EOFError()))
    assert "shard 1, sample 3" in raised.value.__notes__[0]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_streaming_hugging_face_dataset(tmp_path, num_workers):
    datasets = pytest.importorskip("datasets")
    write_shards(tmp_path, [20, 30, 10], suffix=".jsonl.gz")
    rows = datasets.load_dataset("json", data_files=str(tmp_path / "*.gz"), split="train", streaming=True)
    source = stream(range(rows.num_shards), lambda n: rows.shard(rows.num_shards, n))
    assert sorted(ids_of(Loader(source, 4, shuffle=True, lanes=4, num_workers=num_workers))) == list(range(60))


def test_finding_shards(tmp_path):
    write_shards(tmp_path / "all", [1] * 11)
    for stray in ("README.md", "_SUCCESS", ".0.jsonl.crc"):
        (tmp_path / "all" / stray).write_text("no data")
    assert [row["id"] for row in stream(tmp_path / "all")] == list(range(11))
    for name, error in [("notes.csv", "not named as"), ("a.txt", "differ in format"), ("test.jsonl", "several splits")]:
        (tmp_path / "all" / name).touch()
        with pytest.raises(UsageError, match=error):
            stream(tmp_path / "all")
        (tmp_path / "all" / name).unlink()
    for missing in tmp_path / "*.gz", [tmp_path / "all/0.jsonl", tmp_path / "all/99.jsonl"]:
        with pytest.raises(pyloader.DatasetNotFoundError):
            stream(missing)
    for source, options in [([], {}), ({1}, {"read": list}), ([1], {"read": list, "columns": ["id"]}), ([1], {})]:
        with pytest.raises(UsageError):
            stream(source, **options)
