"""Arrays, image folders and tar files."""

import gzip
import io
import pickle
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import PIL.Image
import pytest
import webdataset

from pyloader import Dataset, Image, Loader
from pyloader.cli import main

from conversion import convert, file, refusal
from support import assert_same, chunk_files, unavailable


def picture(shade, form="PNG", mode="RGB", size=(4, 3)):
    PIL.Image.new("L", size, shade).convert(mode).save(out := io.BytesIO(), form)
    return out.getvalue()


def test_arrays(tmp_path):
    rows = np.arange(24, dtype=np.int16).reshape(4, 3, 2)
    for spelling in (rows, np.asfortranarray(rows), rows.astype(">i2")):
        np.save(tmp_path / "part-1.npy", spelling)
        assert_same(convert(tmp_path / "part-1.npy")[0][:], list(rows))
    np.save(tmp_path / "part-10.npy", rows[:1])
    assert_same(convert(tmp_path)[0][:], [*rows, rows[0]])
    np.save(tmp_path / "y.npy", np.array(list("abcd")))
    assert "part-10.npy has 1" in refusal(tmp_path)
    (tmp_path / "part-10.npy").unlink()
    assert_same(convert(tmp_path)[0][3], {"part-1": rows[3], "y": "d"})
    np.save(tmp_path / "y.npy", np.array([(1, 0.5)], [("n", "i4"), ("p", "f8")]))
    assert convert(tmp_path / "y.npy")[0][:] == [{"n": 1, "p": 0.5}]
    assert "cut.npy cannot be read" in refusal(file(tmp_path, "cut.npy", (tmp_path / "part-1.npy").read_bytes()[:-1]))
    np.save(tmp_path / "y.npy", np.array([[1], [2, 3]], object))
    assert "--allow-pickle" in refusal(tmp_path / "y.npy")
    assert convert(tmp_path / "y.npy", "--allow-pickle")[0][:] == [[1], [2, 3]]


def test_an_image_folder(tmp_path):
    names = ["zebra/b.JPG", "zebra/a.png", "Ünï.code/deep/c.jpg", "10/x.png", "9/x.png"]
    for number, name in enumerate(names):
        file(tmp_path, name, picture(number * 50, "JPEG" if "b" in name else "PNG", "L"))
    for stray in (".DS_Store", "zebra/._a.png", "zebra/Thumbs.db", "9/notes.txt", "__MACOSX/9/x.png"):
        file(tmp_path, stray, "junk")
    dataset, notes = convert(tmp_path)
    assert dataset.classes == ["10", "9", "zebra", "Ünï.code"] and "skipped 5 stray files" in notes
    assert dataset.schema == {"image": Image((4, 3), "L"), "label": int}
    assert (tmp_path / names[0]).read_bytes() in chunk_files(dataset._provider.name)[0].read_bytes()
    (batch,) = Loader(dataset, 5, device="cpu")
    assert batch["label"].tolist() == [0, 1, 2, 2, 3] and batch["image"][:, 0, 0, 0].tolist() == [150, 200, 50, 0, 100]
    shuffled = [sample["label"] for sample in convert(tmp_path, "--shuffle")[0]]
    assert shuffled != sorted(shuffled) == [0, 1, 2, 2, 3]
    file(tmp_path, "ant/x.png", picture(0, mode="L"))
    assert main(["convert", str(tmp_path), dataset._provider.name, "--mode", "append"]) == 1
    assert "9/empty.jpg cannot be read" in refusal(file(tmp_path, "9/empty.jpg", b"").parent.parent)


def test_labels_are_those_of_torchvision(tmp_path):
    try:
        from torchvision.datasets import ImageFolder
    except ImportError:
        unavailable("torchvision is not installed")
    for number, name in enumerate(["b/2.png", "b/10.png", "b/a/1.png", "B/1.png", "a b/1.png"]):
        file(tmp_path / "train", name, picture(number))
    found, expected = convert(tmp_path / "train")[0], ImageFolder(tmp_path / "train")
    assert [(s["image"].tobytes(), s["label"]) for s in found] == [(i.tobytes(), label) for i, label in expected]
    assert "holds splits" in refusal(tmp_path, status=2)


def test_shards_of_webdataset(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "shard-%d.tar.gz"), maxcount=2, verbose=0) as shards:
        for i in range(23):
            sample = {
                "__key__": f"v1.2/{i:03}",
                "left.png": picture(i),
                "cls": i,
                "txt": "é",
                "npy": np.arange(i),
                "bin": b"\1",
            }
            shards.write({**sample, "json": {"w": i} if i else {}, **({"depth.png": picture(9)} if i == 22 else {})})
    samples = convert(tmp_path)[0][:]
    assert [sample.pop("left.png").getpixel((0, 0))[0] for sample in samples] == list(range(23))
    assert [sample.pop("depth.png") is None for sample in samples] == [True] * 22 + [False]
    for i in (0, 22):
        expected = {
            "__key__": f"v1.2/{i:03}",
            "cls": i,
            "txt": "é",
            "npy": np.arange(i),
            "bin": b"\1",
            "json": {"w": i or None},
        }
        assert_same(samples[i], expected)


def tar(folder, members):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return folder / "a.tar"


def test_odd_tar_files(tmp_path):
    said = refusal(tar(tmp_path, [("a.txt", b"x"), ("b.txt", b"y"), ("a.cls", b"1")]))
    assert "a.tar: the sample 'a' is split" in said and "'a.cls'" in said
    assert "comes twice" in refusal(tar(tmp_path, [("a.txt", b"x"), ("a.txt", b"y")]))
    assert "--text cls" in refusal(tar(tmp_path, [("a.cls", b"cat")]))
    path = tar(tmp_path, [("./a.txt", b"x"), ("./._a.txt", b""), ("README", b""), ("./a.cls", b"1\n"), ("b.txt", b"y")])
    dataset, notes = convert(path)
    assert dataset[:] == [{"__key__": "a", "txt": "x", "cls": 1}, {"__key__": "b", "txt": "y", "cls": None}]
    assert "skipped 2 stray files" in notes
    whole = path.read_bytes()
    for damaged in (
        whole[:1024],
        whole[:1100],
        whole[:2560],
        whole[:1030] + b"!" + whole[1031:],
        gzip.compress(whole)[:-30],
    ):
        assert "b.tar cannot be read" in refusal(file(tmp_path, "b.tar", damaged))


def test_no_pickle_is_loaded_unless_the_user_asks(tmp_path):
    class Marker:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path / 'ran')!r}, 'w').close()",)

    path = tar(tmp_path, [("a.pyd", pickle.dumps(Marker()))])
    assert "--allow-pickle" in refusal(path) and not (tmp_path / "ran").exists()
    assert convert(path, "--allow-pickle")[0][0]["pyd"] is None and (tmp_path / "ran").exists()


@pytest.mark.slow
def test_usage(tmp_path):
    path = file(tmp_path, "a.data", "a,b\n1,2\n")
    assert "--format" in refusal(path, status=2)
    assert "--merge cannot apply" in refusal(path, "--format", "csv", "--merge", "a=b", status=2)
    assert "does not exist" in refusal(tmp_path / "absent.csv")
    command = [
        sys.executable,
        "-m",
        "pyloader",
        "convert",
        path,
        tmp_path / "out",
        "--format=csv",
        "--compression=zstd",
    ]
    first, again = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert (
        first.returncode == 0 and "writing: 100%" in first.stderr and Dataset(tmp_path / "out")[:] == [{"a": 1, "b": 2}]
    )
    assert again.returncode == 1 and "holds a dataset already" in again.stderr and "Traceback" not in again.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_memory_does_not_follow_the_size_of_the_source(tmp_path, name):
    line = f'{{"id": 1, "text": "{"x" * 2000}"}}\n' if name == "a.jsonl" else f"1,{'x' * 2000}\n"
    path = file(tmp_path, name, "id,text\n" * (name == "a.csv") + line * 40_000)
    tracemalloc.start()
    try:
        assert len(convert(path, "--chunk-bytes=1MB")[0]) == 40_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
