"""Megatron's, llm.c's and bare files of tokens, written here as their own programs write them."""

import itertools
import os
import pickle
import struct

import numpy as np
import pytest

import pyloader
from pyloader import Budget, CorruptDataError, DatasetNotFoundError, Loader, SchemaError, UsageError, pack, token_files
from pyloader.formats import token_files as module

DOCUMENTS = [[5, 6, 7], [], [8], [9, 10, 11, 12], [13, 14]]
CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def megatron(prefix, sequences, dtype="uint16", bounds=None, modes=b""):
    lengths = np.array([len(one) for one in sequences], "<i4")
    places = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.array(range(len(sequences) + 1) if bounds is None else bounds, "<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds))
    with open(f"{prefix}.idx", "wb") as file:
        file.writelines([head, lengths, places, bounds, modes])
    np.array(list(itertools.chain(*sequences)), dtype).tofile(f"{prefix}.bin")
    return prefix


def llmc(path, tokens, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(struct.pack("<256i", magic, version, len(tokens), *[0] * 253) + np.array(tokens, dtype).tobytes())
    return path


def contents(dataset):
    rows = [row for batch in Loader(dataset, 2, device="cpu") for row in batch["tokens"].tolist()]
    assert rows == [sample["tokens"].tolist() for sample in pickle.loads(pickle.dumps(dataset))]
    return rows


@pytest.mark.parametrize("dtype", CODES)
def test_megatron(tmp_path, dtype):
    prefix = megatron(tmp_path / "corpus.v1_text_document", DOCUMENTS, dtype)
    for place in (
        prefix,
        f"{prefix}.bin",
        f"{prefix}.idx",
        tmp_path,
        f"{tmp_path}/*",
        [f"{prefix}.idx", f"{prefix}.bin"],
    ):
        assert contents(dataset := token_files(place)) == DOCUMENTS
        assert dataset[0]["tokens"].dtype == dtype


def test_megatrons_documents_of_several_sentences(tmp_path):
    prefix = megatron(tmp_path / "a", DOCUMENTS, bounds=[0, 3, 3, 5], modes=bytes(5))
    assert contents(token_files(prefix)) == [[5, 6, 7, 8], [], [9, 10, 11, 12, 13, 14]]
    assert contents(token_files(megatron(tmp_path / "b", DOCUMENTS, bounds=[0]))) == DOCUMENTS
    assert contents(token_files([megatron(tmp_path / "c", []), tmp_path / "b"])) == DOCUMENTS


def test_shards_and_bare_files(tmp_path, monkeypatch):
    tokens, cut, begun = [99, 1, 2, 99, 99, 3], [[99], [1, 2, 99], [99], [3]], [[99, 1, 2], [99], [99, 3]]
    np.array(tokens, "<u2").tofile(tmp_path / "bare.bin")
    np.save(tmp_path / "array.npy", np.array(tokens, "<i4"))
    monkeypatch.setattr(module, "_PIECE_TOKENS", 4)
    monkeypatch.setattr(module, "_WORTH_KEEPING_BYTES", 0)
    for place, options, dtype in [
        (llmc(tmp_path / "gpt.bin", tokens), {}, "uint16"),
        (llmc(tmp_path / "llama.bin", tokens, 20240801, 7, "<u4"), {"dtype": np.uint32}, "uint32"),
        (tmp_path / "bare.bin", {"dtype": "uint16"}, "uint16"),
        (tmp_path / "array.npy", {}, "int32"),
    ]:
        is_llmc = place.stem in ("gpt", "llama")
        assert contents(token_files(place, **options)) == [tokens]
        assert contents(dataset := token_files(place, separator=99, **options)) == (begun if is_llmc else cut)
        assert dataset[0]["tokens"].dtype == dtype
    np.array(tokens[::-1], "<u2").tofile(tmp_path / "bare.bin")
    assert contents(token_files(tmp_path / "bare.bin", dtype="uint16", separator=99)) == [[3, 99], [99], [2, 1, 99]]


def test_they_are_datasets_like_any_other(tmp_path):
    for number in (2, 10):
        llmc(tmp_path / f"shard_{number}.bin", [*range(100 * number, 100 * number + 8), 0, 1])
    dataset = token_files(tmp_path, separator=0)
    joined = list(itertools.chain(*contents(dataset)))
    assert joined[::10] == [200, 1000]
    assert [t for row in pack(dataset, "tokens", 4) for t in row["tokens"].tolist()] == joined
    assert pack(dataset, "tokens", 10, split=False).column("padding").tolist() == [0, 0]
    assert sorted(len(batch["tokens"]) for batch in Loader(dataset, Budget("tokens", 8), shuffle=True)) == [1, 1, 2]
    assert contents(pyloader.save(dataset.select([3, 0]), tmp_path / "saved")) == [[0, 1], joined[:8]]


def test_the_identity_follows_the_content(tmp_path):
    same = [token_files(megatron(tmp_path / name, DOCUMENTS)) for name in "ab"]
    others = [
        token_files(megatron(tmp_path / str(n), one))
        for n, one in enumerate([[[5, 6, 1], *DOCUMENTS[1:]], DOCUMENTS[:4]])
    ]
    assert same[0].identity == same[1].identity and len({one.identity for one in [same[0], *others]}) == 3
    with open(tmp_path / "a.bin", "ab") as file:
        file.write(b"xx")
    with pytest.raises(CorruptDataError, match=r"a\.bin was changed"):
        list(Loader(same[0], 1))


def test_any_cut_is_an_error_that_names_the_file(tmp_path):
    prefix, shard = megatron(tmp_path / "a", DOCUMENTS), llmc(tmp_path / "shard", [1, 2, 3])
    np.save(tmp_path / "array.npy", np.arange(3))
    cases = [(tmp_path / "a.idx", prefix, 0), (tmp_path / "a.bin", prefix, 0), (shard, shard, 4)]
    for path, place, least in [*cases, (tmp_path / "array.npy", tmp_path / "array.npy", 6)]:
        whole = path.read_bytes()
        for size in [*range(least, len(whole)), len(whole) + 2]:
            path.write_bytes((whole + b"xx")[:size])
            with pytest.raises(CorruptDataError, match=path.name):
                token_files(place)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("place", "form", "value"),
    [
        (0, "<B", 0),  # The magic.
        (9, "<Q", 2),  # The version.
        *((17, "<B", code) for code in (0, 4, 6, 7, 9)),
        (18, "<Q", 2**63),  # The counts.
        (26, "<Q", 2**61),
        (34, "<i", -3),  # The lengths.
        (50, "<i", 2**30),
        (62, "<q", 2**40),  # The offsets.
        (62, "<q", -6),
        (94, "<q", 1),  # The bounds.
        (102, "<q", 99),
        (134, "<q", 4),
    ],
)
def test_an_impossible_index(tmp_path, place, form, value):
    prefix = megatron(tmp_path / "a", DOCUMENTS)
    with open(f"{prefix}.idx", "r+b") as file:
        os.pwrite(file.fileno(), struct.pack(form, value), place)
    with pytest.raises(CorruptDataError, match=r"a\.idx"):
        token_files(prefix)


def test_what_cannot_be_opened(tmp_path):
    prefix, bare, shard = megatron(tmp_path / "a", DOCUMENTS), tmp_path / "bare", llmc(tmp_path / "shard", [1])
    bare.write_bytes(bytes(6))
    (tmp_path / "t.bin.gz").write_bytes(bytes(6))
    os.remove(f"{megatron(tmp_path / 'lost', DOCUMENTS)}.bin")
    for kind, message, place, options in [
        (UsageError, "bare has no header", bare, {}),
        (CorruptDataError, "bare is damaged: it has 6 bytes", bare, {"dtype": "int32"}),
        *((UsageError, "bare: tokens are little", bare, {"dtype": one}) for one in ("float16", ">u2", "word", bool)),
        (UsageError, "separator of .*bare", bare, {"dtype": "uint8", "separator": 256}),
        (UsageError, "separator cannot apply", prefix, {"separator": 0}),
        (SchemaError, "shard has tokens of uint16, and dtype is int32", shard, {"dtype": "int32"}),
        (SchemaError, "b.bin has tokens of int32, and .*a.bin", [prefix, megatron(tmp_path / "b", [[1]], "int32")], {}),
        (CorruptDataError, "new is damaged: .* version 2", llmc(tmp_path / "new", [1], version=2), {}),
        (UsageError, "is compressed", tmp_path / "t.bin.gz", {"dtype": "uint16"}),
        (DatasetNotFoundError, "lost.bin is missing", tmp_path / "lost", {}),
        (DatasetNotFoundError, "no token file", tmp_path / "nothing", {}),
        (UsageError, "local files", "s3://bucket/a.bin", {}),
        (UsageError, "at least one", [], {}),
    ]:
        with pytest.raises(kind, match=message):
            token_files(place, **options)
