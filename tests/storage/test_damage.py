"""Damage is an error that names the file. It is never a crash, a hang or a wrong batch."""

import json
import os
import random
import re
import shutil
import struct

import google_crc32c
import numpy as np
import pytest

from pyloader import CorruptDataError, Dataset, FormatVersionError, Loader, PyloaderError

from support import check_records, chunk_files, edit_manifest, record, write


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, map(record, range(60)), chunk_bytes=2000)
    return tmp_path


def read_all(folder, **options):
    for batch in Loader(Dataset(folder, **options), 8, device="cpu"):
        check_records(batch)


def flip(path, position, bit=0):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ (1 << bit)]))


def expect(folder, path, reason="", **options):
    with pytest.raises(CorruptDataError, match=re.escape(path.name) + ".*" + reason):
        read_all(folder, **options)


def test_missing_chunk(folder):
    chunk_files(folder)[1].rename(folder / "elsewhere")
    with pytest.raises(CorruptDataError, match=r"chunk-000001.* is missing"):
        read_all(folder)
    assert Dataset(folder)[0]["id"] == 0


@pytest.mark.parametrize("change", [-(10**6), -500, -1, 1])
def test_chunk_of_the_wrong_length(folder, change):
    path = chunk_files(folder)[1]
    os.truncate(path, max(0, path.stat().st_size + change))
    expect(folder, path, "too long" if change > 0 else "cut short")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_in_a_files_place(folder, make):
    for path in (chunk_files(folder)[0], folder / "manifest.json"):
        path.unlink()
        make(path)
        expect(folder, path, "not a regular file")


@pytest.mark.slow
@pytest.mark.parametrize("access", ["mmap", "pread"])
def test_a_flip_in_any_byte_of_a_chunk(folder, access):
    path = chunk_files(folder)[1]
    for position in range(path.stat().st_size):
        flip(path, position, position % 8)
        with pytest.raises(CorruptDataError, match=path.name):
            Dataset(folder, access=access)[:]
        flip(path, position, position % 8)


@pytest.mark.parametrize("access", ["mmap", "pread"])
def test_a_flip_in_a_large_chunk_spares_the_batches_before_it(tmp_path, access):
    write(tmp_path, ({"x": np.full(2**14, i, np.int32)} for i in range(40)))
    (path,) = chunk_files(tmp_path)
    flip(path, 20 * 2**16 + 2**15)
    loader, seen = Loader(Dataset(tmp_path, access=access), 1, device="cpu"), []
    with pytest.raises(CorruptDataError, match=rf"sample 20, field x: .*{path.name} is damaged: bytes 1343488 to"):
        seen.extend(int(batch["x"][0, 0]) for batch in loader)
    assert seen == list(range(20)) and loader.state_dict()["position"] == 20


def test_swapped_chunks_of_one_size(tmp_path):
    write(tmp_path, range(100), chunk_bytes=400)
    first, second = chunk_files(tmp_path)
    shutil.copy(first, second)
    with pytest.raises(CorruptDataError, match=second.name):
        Dataset(tmp_path)[99]


def test_a_chunk_cut_during_a_read_by_pread(tmp_path):
    write(tmp_path, [bytes(200_000)] * 3)
    dataset = Dataset(tmp_path, access="pread")
    assert len(dataset[0]) == 200_000
    os.truncate(chunk_files(tmp_path)[0], 250_000)
    with pytest.raises(CorruptDataError, match=r"chunk-.* was cut short"):
        dataset[2]


def test_unchecked_damage_stays_in_bounds(tmp_path):
    samples = [{"a": [[str(i)] * (i % 3)] * (i % 4), "b": np.zeros((i % 3, i % 5))} for i in range(40)]
    write(tmp_path, samples)
    (path,), rng, refused = chunk_files(tmp_path), random.Random(0), 0
    sound = path.read_bytes()
    for _ in range(500):
        path.write_bytes(sound)
        for _ in range(4):
            flip(path, rng.randrange(len(sound) // 2), rng.randrange(8))
        try:
            assert len(Dataset(tmp_path, verify=False)[:]) == 40
        except CorruptDataError:
            refused += 1
    assert 50 < refused < 500


def test_a_forged_index_stays_in_bounds(folder):
    path = chunk_files(folder)[0]
    entry, sound = json.loads((folder / "manifest.json").read_text())["chunks"][0], path.read_bytes()
    (columns,) = struct.unpack_from("<Q", sound, entry["index"] + 16)
    for word in range(3 + 7 * columns):
        for value in (2**40, 2**63, 2**64 - 1):
            forged = bytearray(sound)
            struct.pack_into("<Q", forged, entry["index"] + 8 * word, value)
            path.write_bytes(forged)
            checksum = google_crc32c.value(bytes(forged[entry["index"] :]))
            edit_manifest(folder, lambda data, checksum=checksum: data["chunks"][0].update(checksum=checksum))
            try:
                read_all(folder)
            except CorruptDataError as error:
                assert path.name in str(error)
            else:
                assert word >= 3 and word % 7 == 3  # A struct's member may have more rows than the struct.


def test_a_flip_in_any_byte_of_the_manifest(folder):
    path = folder / "manifest.json"
    sound = json.loads(path.read_text())
    for position in range(path.stat().st_size):
        flip(path, position, position % 8)
        try:
            Dataset(folder)
        except PyloaderError as error:
            assert "manifest.json" in str(error)
        else:
            assert json.loads(path.read_text()) == sound
        flip(path, position, position % 8)


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 10**5, b'{"chunks": []}'], ids=len)
def test_manifests_that_are_not_ours(folder, text):
    (folder / "manifest.json").write_bytes(text)
    expect(folder, folder / "manifest.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_again_by_an_editor(folder, encoding):
    path, identity = folder / "manifest.json", Dataset(folder).identity
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert Dataset(folder).identity == identity


def test_newer_format(folder):
    edit_manifest(folder, lambda data: data.update(version=3, chunks="in another form"))
    with pytest.raises(FormatVersionError, match=r"manifest\.json has format version 3.*Upgrade"):
        Dataset(folder)


@pytest.mark.parametrize(
    "name", ["../x.arrow", "/etc/x.arrow", "a/../../x.arrow", "..", "", "x.arrow\0", "x.arrow\n", 7]
)
def test_chunk_names_that_leave_the_folder(folder, name):
    edit_manifest(folder, lambda data: data["chunks"][0].update(name=name))
    expect(folder, folder / "manifest.json", "inside the dataset's folder")


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data["chunks"][0].update(rows=-1),
        lambda data: data["chunks"][0].update(rows=10**30),
        lambda data: data["chunks"][0].update(rows=data["chunks"][0]["rows"] + 1),
        lambda data: data["chunks"][0].update(index="0"),
        lambda data: data["chunks"][0].pop("bytes"),
        lambda data: data["chunks"].append(data["chunks"][0]),
        lambda data: data["schema"]["fields"].pop(),
        lambda data: data["schema"]["fields"][1][1].update(shape=[2**20, 2**20]),
        lambda data: data["schema"]["fields"][1][1].update(shape=[200]),
        lambda data: data["schema"].update(type="pickle"),
    ],
)
def test_manifests_that_lie(folder, change):
    edit_manifest(folder, change)
    with pytest.raises(CorruptDataError, match=r"manifest\.json|\.arrow"):
        read_all(folder)


def test_no_dataset(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no dataset in .*manifest\.json"):
        Dataset(tmp_path)
