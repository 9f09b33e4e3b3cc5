import json
import runpy
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
from litdata.streaming import Cache, TokensLoader, serializers

from pyloader.formats import litdata as our_reader

from conversion import convert, refusal
from support import TESTS, assert_same

MDS = TESTS / "writing" / "convert" / "mds"


def mds(name, tmp_path):
    return shutil.copytree(MDS / name, tmp_path / name)


def test_every_encoding_of_mds(tmp_path):
    columns, (dataset, _) = runpy.run_path(str(MDS / "make.py"))["COLUMNS"], convert(mds("types", tmp_path))
    assert len(dataset) == 6 and len(list((MDS / "types").glob("*.mds"))) > 1
    for i, sample in enumerate(dataset):
        assert [sample.pop(form).getpixel((3, 3)) for form in ("pil", "png", "jpeg")] == [40 * i] * 3
        assert [view.getpixel((0, 0)) for view in sample.pop("views")] == [i] * (i % 3)
        assert sample.pop("meta") == {"n": i, "late": "x" if i == 5 else None}
        assert_same(sample, {name: columns[name][1](i) for name in list(columns)[:9]})


@pytest.mark.parametrize("compression", ["zstd", "gz", "bz2", "br", "snap"])
def test_compressed_mds(tmp_path, compression):
    assert convert(mds(compression, tmp_path))[0][:] == [{"id": i} for i in range(6)]


def test_bad_mds(tmp_path):
    assert "--allow-pickle" in refusal(pickled := mds("pickled", tmp_path))
    assert convert(pickled, "--allow-pickle")[0][:] == [{"value": [1, 2]}]
    shard = mds("types", tmp_path) / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert "shard.00001.mds cannot be read: its size or hash" in refusal(shard.parent)
    index = shard.with_name("index.json")
    index.write_text(index.read_text().replace("shard.00000", "../pickled/shard.00000"))
    assert "outside its folder" in refusal(shard.parent)


def litdata(folder, samples, **options):
    cache = Cache(str(folder), chunk_size=4, **options)
    for number, sample in enumerate(samples):
        cache[number] = sample
    cache.done()
    cache.merge()
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd"}, {"compression": "zstd", "compression_level": "chunk"}], ids=str
)
@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"id": i, "p": i / 2, "ok": i > 3, "name": f"é{i}", "blob": bytes(i + 1)},
        lambda i: {"x": np.full((2, 2), i, np.int16), "pair": (torch.arange(i + 1), torch.ones(2, 2))},
        lambda i: {"text": f"n{i}", "tags": list(range(i + 1)), "meta": {"k": i}},
    ],
    ids=["plain", "arrays", "nested"],
)
def test_litdata(tmp_path, make, options):
    folder = litdata(tmp_path / "source", map(make, range(10)), **options)
    before = sorted(folder.iterdir())
    assert_same(convert(folder)[0][:], list(map(make, range(10))))
    assert sorted(folder.iterdir()) == before


def test_images_and_tokens_of_litdata(tmp_path):
    PIL.Image.new("RGB", (8, 8), "red").save(tmp_path / "a.jpg")
    sample = {"photo": PIL.Image.open(tmp_path / "a.jpg"), "drawn": PIL.Image.new("L", (2, 1), 7)}
    (found,) = convert(litdata(tmp_path / "images", [sample]))[0]
    assert found["photo"]._pyloader_bytes == (tmp_path / "a.jpg").read_bytes() and found["drawn"].tobytes() == b"\7\7"
    documents = [torch.arange(i + 1, dtype=torch.int32) for i in range(10)]
    assert_same(convert(litdata(tmp_path / "tokens", documents, item_loader=TokensLoader()))[0][:], documents)


def test_litdata_whose_chunks_are_links(tmp_path):
    """As in the cache of a hub."""
    (links := tmp_path / "links").mkdir()
    for path in litdata(tmp_path / "blobs", range(6)).iterdir():
        (links / path.name).symlink_to(path)
    assert convert(links)[0][:] == list(range(6))


@pytest.mark.slow
def test_bad_litdata(tmp_path):
    folder = litdata(tmp_path / "pickled", [{"z": 1j}])
    assert "--allow-pickle" in refusal(folder) and convert(folder, "--allow-pickle")[0][:] == [{"z": 1j}]
    index = json.loads((folder / "index.json").read_text())
    index["config"]["data_format"] = ["file:pickle"]
    (folder / "index.json").write_text(json.dumps(index))
    assert "--allow-pickle" in refusal(folder)
    for kept in (-3, 30, 0):
        chunk = min(litdata(tmp_path / f"cut{kept}", [np.arange(9)] * 6).glob("*.bin"))
        chunk.write_bytes(chunk.read_bytes()[:kept])
        assert chunk.name in refusal(chunk.parent)


def test_parts_with_no_merged_index(tmp_path):
    whole = convert(mds("zstd", tmp_path))[0][:]
    for part in (10, 2):
        shutil.copytree(tmp_path / "zstd", tmp_path / "mds" / str(part))
        litdata(tmp_path / "lit" / str(part), [{"id": part}, {"id": -part}])
    assert_same(convert(tmp_path / "mds")[0][:], whole * 2)
    assert [sample["id"] for sample in convert(tmp_path / "lit")[0]] == [2, -2, 10, -10]
    (tmp_path / "mds/10/index.json").unlink()
    assert "10 has no index.json" in refusal(tmp_path / "mds")
    (tmp_path / "mds/a.csv").write_text("id\n1")
    assert f"pyloader convert {tmp_path}/mds/2 OUTPUT" in refusal(tmp_path / "mds", status=2)


def test_every_serializer_of_litdata_is_known():
    """A new one is refused as if it were a pickle, until it has been looked at."""
    assert set(serializers._SERIALIZERS) - our_reader._WITHOUT_CODE <= {"pickle", "graph"}
