"""Mutates everything that we parse ourselves. Each input must be read, or refused with an error of ours.

`./run fuzz` runs this under the sanitizers. FUZZ_ROUNDS and FUZZ_SEED make a longer or another run.
"""

import contextlib
import copy
import gzip
import io
import json
import os
import random
import shutil
import tarfile
from unittest import mock

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from shards import picture, shards

from pyloader import Array, Budget, Dataset, Image, List, Loader, PyloaderError, _core, mix, pack
from pyloader.cli import main
from pyloader.storage.manifest import digest
from pyloader.transforms import (
    AsImage,
    Boxes,
    Cast,
    DecodeAudio,
    Lookup,
    Mask,
    RandAugment,
    RandomClip,
    RandomPatch,
    RandomResizedCrop,
    UniformFrames,
)

import recordings
from support import TESTS, edit_manifest, write

ROUNDS, STORED = int(os.environ.get("FUZZ_ROUNDS", "300")), TESTS / "compatibility" / "format-1"
NUMBERS = [0, 1, -1, 7, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**40, 2**56 - 1, 2**63 - 1, 2**63, 2**64 - 1]
VALUES = [
    *NUMBERS,
    2**70,
    0.5,
    None,
    True,
    "",
    "x",
    "../x.arrow",
    "\ud800",
    "zstd",
    "list",
    "full",
    [],
    [None],
    [[]],
    {},
]
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(max(300, ROUNDS))]


@pytest.fixture
def draw(request):
    return random.Random(request.node.name + os.environ.get("FUZZ_SEED", ""))


def places(data):
    for key in list(data) if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def mutate_json(draw, data):
    found = list(places(data))
    (parent, key), (other, other_key) = draw.choice(found), draw.choice(found)
    alike = [owner[name] for owner, name in found if name == key]
    choices = [draw.choice(VALUES), draw.choice(alike), other[other_key]]
    if type(parent[key]) is int:
        choices += [parent[key] + draw.choice([-1, 1]), draw.choice(NUMBERS)]
    if draw.random() < 0.1:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(draw.choice(choices))


def mutate_bytes(draw, data, *, resize=True, words=()):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 5])):
        at, kind = draw.randrange(max(1, len(data))), draw.randrange(6 if resize else 3)
        if kind == 0 and data:
            data[at] ^= 1 << draw.randrange(8)
        elif kind < 3 and len(data) >= at + 8:
            width = 4 * kind or 4
            data[at - at % width : at - at % width + width] = (draw.choice(NUMBERS) % 256**width).to_bytes(
                width, "little"
            )
        elif kind == 3:
            del data[at : at + draw.choice([1, 4, 10**6])]
        elif kind > 3:
            data[at:at] = draw.choice([*words, data[draw.randrange(max(1, len(data))) :][:20]])
    return bytes(data)


def read_all(source, transforms=None, **options):
    """Whether nothing was refused."""
    try:
        dataset = Dataset(source, **options)
        sources = [dataset, pack(dataset, "tokens", 4, separator=0)]
        for one in sources:
            # A manifest can claim any number of rows, and those that it lacks are refused when they are reached.
            for _ in zip(range(4), Loader(one, 8, shuffle=True, depth=0, device="cpu"), strict=False):
                pass
        dataset[:24]
        some = dataset.select(slice(23, None, -2))
        list(Loader(some, 8, transforms=transforms, depth=0, device="cpu"))
        list(pack(some, "tokens", 4))
    except PyloaderError:
        return False
    return True


@pytest.mark.parametrize("name", ["plain", "lz4"])
def test_manifests(tmp_path, draw, name):
    folder, outcomes = shutil.copytree(STORED / name, tmp_path / name), set()
    original = (folder / "manifest.json").read_bytes()
    for _ in range(ROUNDS):
        (folder / "manifest.json").write_bytes(original)
        if draw.random() < 0.8:
            edit_manifest(folder, lambda data: mutate_json(draw, data))
        else:
            (folder / "manifest.json").write_bytes(mutate_bytes(draw, original))
        outcomes.add(read_all(folder))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["plain", "lz4"])
def test_chunks_whose_checksums_were_made_to_fit(tmp_path, draw, name):
    folder, outcomes = shutil.copytree(STORED / name, tmp_path / name), set()
    entry = json.loads((folder / "manifest.json").read_text())["chunks"][0]
    original, index = (folder / entry["name"]).read_bytes(), entry["index"]
    table_end = index + 24 + 56 * int.from_bytes(original[index + 16 : index + 24], "little")
    for _ in range(ROUNDS):
        begin, end = draw.choice([(0, index), (index // 8 * 4, index), (index, table_end)])
        data = original[:begin] + mutate_bytes(draw, original[begin:end], resize=False) + original[end:]
        (folder / entry["name"]).unlink()  # It may still be mapped.
        (folder / entry["name"]).write_bytes(data)
        edit_manifest(folder, lambda m, data=data: m["chunks"][0].update(checksum=_core.crc32c(data[index:])))
        outcomes.add(read_all(folder, verify=False, access=draw.choice(["mmap", "pread"])))
    assert outcomes == {True, False}


def test_single_columns_of_chunks_whose_checksums_were_made_to_fit(tmp_path, draw):
    folder, outcomes = shutil.copytree(STORED / "lz4", tmp_path / "lz4"), set()
    entry = json.loads((folder / "manifest.json").read_text())["chunks"][0]
    original, index = (folder / entry["name"]).read_bytes(), entry["index"]
    for _ in range(ROUNDS):
        body = mutate_bytes(draw, original[:index], resize=False)
        tail = (start := _core.encode_index(body, [])) + original[index + len(start) :]
        (folder / entry["name"]).write_bytes(body + tail)
        edit_manifest(folder, lambda m, tail=tail: m["chunks"][0].update(checksum=_core.crc32c(tail)))
        dataset = Dataset(folder)
        try:
            dataset.column(draw.choice(list(dataset.schema))), dataset.lengths("tokens")
            outcomes.add(True)
        except PyloaderError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_pictures_masks_and_boxes(tmp_path, draw):
    schema = {
        "image": Array("uint8", (None, None, 3)),
        "mask": Image(),
        "boxes": List(List(float)),
        "crowd": List(bool),
    }
    mask = PIL.Image.fromarray(np.full((3, 4), 300, np.uint16))
    sample = {"image": np.ones((3, 4, 3), np.uint8), "mask": mask, "boxes": [[0, 0, 3, 2]] * 2, "crowd": [True, False]}
    write(folder := tmp_path / "data", [sample] * 2, schema=schema)
    entry, outcomes = json.loads((folder / "manifest.json").read_text())["chunks"][0], set()
    original, index = (folder / entry["name"]).read_bytes(), entry["index"]
    transforms = {
        "image": [AsImage("HWC"), RandomResizedCrop(5), RandAugment()],
        "mask": [Mask("image"), Cast("int32")],
        "boxes": Boxes("image", labels="crowd"),
    }
    for _ in range(ROUNDS):
        (folder / entry["name"]).unlink()
        changed = mutate_bytes(draw, original[index - 700 : index], resize=False)
        (folder / entry["name"]).write_bytes(original[: index - 700] + changed + original[index:])
        try:
            list(Loader(Dataset(folder, verify=False), 2, transforms=transforms, depth=0, device="cpu"))
            outcomes.add(True)
        except PyloaderError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_offsets_of_other_programs_arrow_files(tmp_path, draw):
    columns = {
        "tokens": [[i] * (i % 4) for i in range(9)],
        "words": [None if i == 4 else ["a", None, "é"][: i % 4] for i in range(9)],
        "meta": [{"flags": [True] * i, "kind": "x"} if i else None for i in range(9)],
        "kind": pa.array(list("abcabcabc")).dictionary_encode(),
        "map": pa.array([{"k": i} for i in range(9)], pa.map_(pa.string(), pa.int8())),
        "days": pa.array([[i] for i in range(9)], pa.list_(pa.date32())),
    }
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), (table := pa.table(columns)).schema) as writer:
        writer.write_table(table, 5)
    original, start, outcomes = sink.getvalue().to_pybytes(), len(table.schema.serialize()), set()
    for _ in range(ROUNDS):
        (path := tmp_path / "a.arrow").unlink(missing_ok=True)
        path.write_bytes(original[:start] + mutate_bytes(draw, original[start:], resize=False))
        outcomes.add(read_all(path, {"kind": Lookup(["a", "b"], unknown=2), "days": Cast("int64", unit="s")}))
    assert outcomes == {True, False}


def test_states(draw):
    accepted = 0
    for _ in range(ROUNDS):
        loader = Loader(STORED / "zstd", 5, shuffle=True, depth=0, device="cpu")
        mutate_json(draw, state := {**loader.state_dict(), "position": 10})
        try:
            loader.load_state_dict(state)
        except PyloaderError:
            continue
        ids = [i for batch in loader for i in batch["id"].tolist()]
        assert len(set(ids)) == len(ids) == (24 - state["position"] or 24)
        accepted += 1
    assert 0 < accepted < ROUNDS


def test_states_under_a_budget(draw):
    accepted = 0
    for _ in range(ROUNDS):
        loader = Loader(STORED / "zstd", Budget("tokens", 40, window=9), shuffle=True, depth=0, device="cpu")
        state = {**loader.state_dict(), "position": 10}
        mutate_json(draw, changed := {**state, "budget": json.loads(state["budget"])})
        try:
            loader.load_state_dict({**changed, "budget": json.dumps(changed.get("budget"))})
            ids = [i for batch in loader for i in batch["id"].tolist()]
        except PyloaderError:
            continue
        assert len(set(ids)) == len(ids) == (24 - changed["position"] or 24)
        accepted += 1
    assert 0 < accepted < ROUNDS


def test_states_of_named_mixes(draw):
    dataset, accepted = Dataset(STORED / "zstd"), 0
    state = {**Loader(mix({"a": dataset, "b": dataset}), 5, shuffle=True).state_dict(), "position": 10}
    for _ in range(ROUNDS):
        mutate_json(draw, changed := {**state, "sources": json.loads(state["sources"])})
        loader = Loader(mix({"a": dataset, draw.choice("bc"): dataset}), 5, shuffle=True, depth=0, device="cpu")
        try:
            loader.load_state_dict({**changed, "sources": json.dumps(changed.get("sources"))}, carry_over=True)
        except PyloaderError:
            continue
        accepted += sum(len(batch["id"]) for batch in loader) <= 48
    assert 0 < accepted < ROUNDS


def saved(save, *arguments):
    save(file := io.BytesIO(), *arguments)
    return file.getvalue()


def tar():
    picture = saved(PIL.Image.new("RGB", (2, 2)).save, "PNG")
    members = {"a.json": b'{"k": [1]}', "a.png": picture, "a.npy": saved(np.save, np.arange(3)), "b.cls": b"7"}
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()[:5120]


CSV = 'Title\n\nid;name;price;ok\n1;"a;b";1.234,5;true\n2;"say ""é""";;false\n3;x;-7e3;true\n'
JSON = '{"a": 1, "b": {"c": [1.5, null], "d": "é"}}\n{"a": 2, "e": [{"f": true}]}\n'
SOURCES = {
    "a.csv": CSV.encode(),
    "wide.tsv": CSV.replace(";", "\t").encode("utf-16"),
    "a.jsonl": JSON.encode(),
    "a.json": json.dumps(list(map(json.loads, JSON.splitlines())), indent=1).encode(),
    "a.jsonl.gz": gzip.compress(JSON.encode(), mtime=0),
    "a.npy": saved(np.save, np.zeros(2, [("x", "i2", (2,)), ("s", "U2")])),
    "a.tar": tar(),
}
WORDS = [
    *(bytes([letter]) for letter in b'",;\t|\r\n\0{}[]:-.e9 \xff'),
    b"\\ud800",
    b"null",
    b"1e999",
    b"9" * 30,
    b"sep=;\n",
]


def converts(source, output):
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        status = main(["convert", str(source), str(output), "--quiet", "--mode=overwrite"])
    assert status in (0, 1, 2)
    return status == 0


@pytest.mark.parametrize("name", SOURCES)
def test_converters(tmp_path, draw, name):
    outcomes = set()
    for _ in range(ROUNDS // 3):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(mutate_bytes(draw, SOURCES[name], words=WORDS) if outcomes else SOURCES[name])
        outcomes.add(converts(tmp_path / name, tmp_path / "out"))
    assert outcomes == {True, False}


@pytest.mark.parametrize("kind", ["tar", "folder"])
def test_saved_indexes(tmp_path, draw, monkeypatch, kind):
    source, outcomes = shards(tmp_path / "data", 1, 3), set()
    if kind == "folder":
        (source / "000.tar").unlink(), (source / "a").mkdir(), (source / "a/b.png").write_bytes(picture(0))
    assert main(["index", str(source)]) == 0
    saved, chunk = sorted(source.glob(".pyloader-index*"))
    manifest, content = json.loads(saved.read_text()), chunk.read_bytes()
    monkeypatch.setattr("pyloader.formats.index._scanned", mock.Mock(side_effect=PyloaderError))
    monkeypatch.setattr("pyloader.formats.index.cache_root", lambda: tmp_path / "cache")
    for round_ in range(ROUNDS):
        for cached in tmp_path.glob("cache/*/*.v*"):
            shutil.rmtree(cached)
        changed, index = copy.deepcopy(manifest), manifest["chunks"][0]["index"]
        if round_ % 2:
            mutate_json(draw, changed["metadata"])
        else:  # With checksums that were made to fit.
            body = mutate_bytes(draw, content[:index], resize=False)
            table = content[index : index + 24 + 56 * int.from_bytes(content[index + 16 : index + 24], "little")]
            tail = table + _core.crc32c(body).to_bytes(4, "little") + content[index + len(table) + 4 :]
            changed["chunks"][0]["checksum"] = _core.crc32c(tail)
        chunk.write_bytes(content if round_ % 2 else body + tail)
        del changed["checksum"]
        saved.write_text(json.dumps({**changed, "checksum": digest(changed)}))
        try:
            outcomes.add(bool(list(Loader(Dataset(source), 2, depth=0, device="cpu"))))
        except PyloaderError:
            outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize("shape", [(2, 3), (None, 3), (None, None), None])
def test_files_that_the_engine_parses(tmp_path, draw, shape):
    array, outcomes = np.arange(6, dtype=np.int16).reshape(2, 3), set()
    arrays = [array, np.asfortranarray(array), array[:0], array[0, 0]]
    originals = {"npy": [saved(np.save, one) for one in arrays], "cls": [b" -12\n"], "txt": ["\ufeffé€😀".encode()]}
    words = [*WORDS, b"0, ", b"1, " * 70, b"%d, " % 2**62, b"%d, " % 2**31, b"True", b">", b"'", b")"]
    for key in "01":
        for end, contents in originals.items():
            (tmp_path / f"{key}.{end}").write_bytes(contents[0])
    files = {end: f"{{key}}.{end}" for end in originals}
    dataset = Dataset(tmp_path, files=files, types={"npy": Array("int16", shape)})
    for _ in range(ROUNDS):
        end = draw.choice(["npy", "npy", "cls", "txt"])
        content = draw.choice(originals[end])
        if end == "npy" and draw.random() < 0.5:  # Random places seldom lie in the shape.
            content = content.replace(b"(", b"(" + b"".join(draw.choices(words[-8:-4], k=draw.randint(1, 3))), 1)
            content = content[:8] + (content.index(b"\n", 10) - 9).to_bytes(2, "little") + content[10:]
        else:
            content = mutate_bytes(draw, content, words=words)
        (tmp_path / f"1.{end}").write_bytes(content)
        try:
            outcomes.add(bool(dataset[1]))
            list(Loader(dataset.select([1, 1]), 2, depth=0, device="cpu"))
        except PyloaderError:
            outcomes.add(False)
        (tmp_path / f"1.{end}").write_bytes(originals[end][0])
    assert outcomes == {True, False}


def test_values_that_fill_templates(tmp_path, draw):
    (tmp_path / "a.txt").write_text("a")
    pieces, outcomes = ["a", "a", "", ".", "..", "/", "\\", "\0", "F", "I", "é", "x://", "@", "?"], set()
    values = ["".join(draw.choices(pieces, k=draw.randrange(5))) for _ in range(ROUNDS)]
    dataset = Dataset(pa.table({"at": ["a", *values]}), files={"text": f"{tmp_path}/{{at}}.txt"})
    assert len(dataset.column("__key__")) == len(dataset)
    for row in range(len(dataset)):
        try:
            outcomes.add(dataset[row]["text"])
        except PyloaderError:
            outcomes.add(False)
    assert outcomes == {"a", None, False}


def test_mds(tmp_path, draw):
    folder, outcomes = shutil.copytree(TESTS / "writing" / "convert" / "mds" / "types", tmp_path / "source"), set()
    index, shard = json.loads((folder / "index.json").read_text()), (folder / "shard.00000.mds").read_bytes()
    index["shards"][0]["raw_data"]["hashes"] = {}
    for round_ in range(ROUNDS // 3):
        changed = copy.deepcopy(index)
        mutate_json(draw, changed) if round_ % 2 else None
        (folder / "index.json").write_text(json.dumps(changed))
        (folder / "shard.00000.mds").write_bytes(shard if round_ % 2 else mutate_bytes(draw, shard, resize=False))
        outcomes.add(converts(folder, tmp_path / "out"))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.avi", "a.wav", "a.flac", "a.mp3", "a.ogg", "a.m4a"])
def test_video_and_audio(tmp_path, draw, name):
    if name.endswith(("mp4", "webm", "avi")):
        quick = "-deadline realtime" * name.endswith("webm")
        path = recordings.video(tmp_path / name, f"-g 4 -bf 2 {quick}", frames=9, size="32x24")
        steps = [[UniformFrames(3)], [RandomClip(2, fps=9), RandomResizedCrop(8)]]
    else:
        path = recordings.audio(tmp_path / name, seconds=0.3, rate=8000)
        steps = [[DecodeAudio(6000)], [DecodeAudio(8000, mono=False), RandomPatch(99)]]
    outcomes = set()
    for _ in range(ROUNDS):
        data = path.read_bytes()
        headers = draw.choice([100, len(data)])
        try:
            recordings.decoded(mutate_bytes(draw, data[:headers]) + data[headers:], draw.choice(steps), depth=0)
            outcomes.add(True)
        except PyloaderError:
            outcomes.add(False)
    assert outcomes == {True, False}
