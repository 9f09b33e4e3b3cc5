"""The webdataset library is the oracle."""

import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from webdataset.autodecode import decoders
from webdataset.writer import default_handlers

from conversion import convert, file, refusal
from support import assert_same


def archive(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return content.getvalue()


def theirs(path):
    samples = webdataset.WebDataset(str(path), shardshuffle=False).decode()
    return [{k: v for k, v in sample.items() if k not in ("__url__", "__local_path__")} for sample in samples]


VALUES = {
    **dict.fromkeys(("txt", "text", "transcript"), "é"),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), -3),
    **{suffix: {"a": [1, 2], "b": None} for suffix in ("json", "jsn", "pkl", "pickle", "pyd")},
    "pth": torch.arange(3),
    "npy": np.arange(3),
    "npz": {"a": np.arange(3), "b": np.ones((2, 2))},
}
LEFT_AS_BYTES = {"ten", "tb", "mp", "msg", "cbor"}


def test_every_extension_that_it_decodes(tmp_path):
    assert set(decoders) == VALUES.keys() | LEFT_AS_BYTES
    encoders = {**default_handlers, "pkl": pickle.dumps}
    members = [(f"d/a.{suffix}", encoders[suffix](value)) for suffix, value in VALUES.items()]
    members += [(f"{name}.gz", gzip.compress(data)) for name, data in members] + [("d/a.bin", b"\xff")]
    path = file(tmp_path, "a.tar", archive(members))
    assert_same(convert(path, "--allow-pickle")[0][:], theirs(path))
    for suffix in LEFT_AS_BYTES:
        dataset, notes = convert(file(tmp_path, "b.tar", archive([(f"a.{suffix}", b"1")])))
        assert dataset[0][suffix] == b"1" and "is stored as bytes" in notes


@pytest.mark.parametrize(
    "names",
    [
        ["a.BIN", "b.bin"],
        ["a.Left.bin", "a.x", "b.left.BIN", "b.x"],
        ["a.x", "b.x", "a.x"],
        ["v1.0/a.x", "v1.0/a.y", "v2.0/a.x", "v2.0/a.y"],
        ["__meta__/a.x", "README", "b.x", "__notes.x__"],
    ],
    ids=str,
)
def test_its_rules_for_names(tmp_path, names):
    path = file(tmp_path, "a.tar", archive((name, name.encode()) for name in names))
    assert convert(path)[0][:] == theirs(path)


def test_a_spelling_that_is_used_throughout_keeps_its_name(tmp_path):
    members = [(f"{key}.{field}", b"") for key in "ab" for field in ("BIN", "X", "x")]
    assert list(convert(file(tmp_path, "a.tar", archive(members)))[0].schema) == ["__key__", "BIN", "X", "x"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_archives_that_were_joined_by_cat(tmp_path, pack):
    parts = [pack(archive([(f"{key}.cls", b"%d" % number)])) for number, key in enumerate("aab")]
    assert [sample["cls"] for sample in convert(file(tmp_path, "a.tar", b"".join(parts)))[0]] == [0, 1, 2]


def test_what_follows_an_end_marker(tmp_path):
    one = archive([("a.x", b"1" * 2000)])
    for rest in (b"a signature" * 100, one[:100]):
        dataset, notes = convert(file(tmp_path, "a.tar", one + rest))
        assert len(dataset) == 1 and "after an end marker" in notes
    assert "a.tar cannot be read" in refusal(file(tmp_path, "a.tar", one + one[:1000]))
