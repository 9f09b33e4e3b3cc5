"""Image folders, tars and .npy files: in place, converted, and through their own libraries."""

import gzip
import importlib
import io
import json
import os
import pickle
import shutil
import subprocess

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from shards import picture, plain, shards, write_tar

from pyloader import CorruptDataError, Dataset, DatasetNotFoundError, Loader, SchemaError, StateError, UsageError, save
from pyloader import transforms as T
from pyloader.cli import main
from pyloader.datasets.native import impl_of
from pyloader.formats import index, media_folder, patterns

from pictures import first_batch, gap
from support import assert_same, python_command, unavailable


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "cache_root", lambda: tmp_path / "cache")


@pytest.fixture
def scans(monkeypatch):
    seen, scan = [], index._scanned
    monkeypatch.setattr(index, "_scanned", lambda data: seen.append(data.name) or scan(data))
    return seen


def library(name):
    if not importlib.util.find_spec(name):
        unavailable(f"this test compares with {name}")
    return importlib.import_module(name)


def converted(source, *flags):
    output = source.parent / f"converted-{len(os.listdir(source.parent))}"
    assert main(["convert", str(source), str(output), "--quiet", *flags]) == 0
    return Dataset(output)


@pytest.fixture
def folder(tmp_path):
    names = ["cat/1.png", "cat/10.PNG", "cat/2.jpg", "cat/more/é a.png", "dog/\udcff.png", "dog/b.jpeg", "Ant/x.bmp"]
    for number, name in enumerate(names):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, {"jpg": "JPEG", "peg": "JPEG", "bmp": "BMP"}.get(name[-3:], "PNG")))
    (tmp_path / "photos/cat/.DS_Store").touch()
    (tmp_path / "photos/README.txt").touch()
    return tmp_path / "photos"


def test_an_image_folder(folder, scans):
    theirs, ours = library("torchvision").datasets.ImageFolder(folder), Dataset(folder)
    expected = [{"image": image, "label": label} for image, label in theirs]
    stored = converted(folder)
    assert plain(ours) == plain(stored) == plain(expected) and ours.classes == stored.classes
    assert impl_of(ours).traits.row_bytes == sum(os.path.getsize(path) for path, _ in theirs.samples) / 7
    steps = {"image": T.RandomResizedCrop(5)}
    assert_same(first_batch(folder, steps, 7, shuffle=True), first_batch(stored, steps, 7, shuffle=True))
    assert plain(save(pickle.loads(pickle.dumps(ours)), folder.parent / "saved")) == plain(ours) and len(scans) == 1


def test_a_changed_folder_is_never_read_wrongly(folder, scans):
    before = Dataset(folder)
    state = Loader(before, 2).state_dict()
    (folder / "cat/1.png").write_bytes(picture(99))
    assert plain(Dataset(folder))[1] == plain([{"image": PIL.Image.open(folder / "cat/1.png"), "label": 1}])[0]
    (folder / "notes.md").touch()
    assert Dataset(folder).identity == before.identity and len(scans) == 1
    (folder / "cat/2.jpg").rename(folder / "dog/2.jpg")
    with pytest.raises(CorruptDataError, match=r"cat/2.jpg is missing"):
        before[3]
    assert Dataset(folder).column("label").tolist() == [0, 1, 1, 1, 2, 2, 2] and len(scans) == 2
    with pytest.raises(StateError):
        Loader(folder, 2).load_state_dict(state)


@pytest.mark.parametrize("kind", ["folder", "tars"])
def test_a_saved_index_serves_a_copy_that_is_read_only(folder, tmp_path, scans, kind, capsys):
    source = folder if kind == "folder" else shards(tmp_path / "shards")
    assert main(["index", str(source)]) == 0 and "samples" in capsys.readouterr().out
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    copy.chmod(0o555)
    assert plain(Dataset(copy)) == plain(Dataset(source)) and Dataset(copy).identity == Dataset(source).identity
    assert len(scans) == 1 and not [path for path in copy.glob(".pyloader*") if path.is_dir()]
    copy.chmod(0o755)
    (copy / "cat/new.png").write_bytes(picture(1)) if kind == "folder" else shards(copy, label=lambda n: 9 - n % 10)
    with pytest.warns(UserWarning, match="is not used: the data has changed"):
        assert plain(Dataset(copy)) == plain(converted(copy))


@pytest.mark.parametrize("damaged", ["manifest.json", "*.arrow"])
def test_a_damaged_cache_is_made_again(folder, tmp_path, damaged):
    expected = plain(Dataset(folder))
    (path,) = (tmp_path / "cache").rglob(damaged)
    path.write_bytes(path.read_bytes()[::-1])
    assert plain(Dataset(folder)) == expected


def test_an_index_leads_nowhere_else(folder, monkeypatch):
    (folder.parent / "secret.png").write_bytes(picture(0))
    monkeypatch.setattr(media_folder._LinkReader, "_file", lambda *_: b"F../secret.png")
    with pytest.raises(CorruptDataError, match="entry in the index is damaged"):
        Dataset(folder)[0]


@pytest.mark.slow
def test_the_processes_of_a_machine_scan_once(tmp_path):
    script = """
        import time, pyloader.formats.index as index
        scan = index._scanned
        index._scanned = lambda data: print("scanned") or time.sleep(1) or scan(data)
        import pyloader; print(len(pyloader.Dataset(sys.argv[1])))
    """
    command, environment = (
        python_command(script, shards(tmp_path / "shards")),
        {**os.environ, "XDG_CACHE_HOME": str(tmp_path)},
    )
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) for _ in range(3)]
    assert sorted(word for one in processes for word in one.communicate()[0].split()) == ["30"] * 3 + ["scanned"]


def test_tars(tmp_path):
    def members(n):
        np.save(array := io.BytesIO(), np.arange(n))
        yield from {"png": picture(n), "cls": b"%d" % n, "txt": f"é{n}".encode(), "npy": array.getvalue()}.items()
        yield from {"json": json.dumps({"a": [n], "b": {"c": 0.5}}).encode(), "flac": bytes(n * 300)}.items()
        yield "depth.png.gz", gzip.compress(picture(n + 1))

    source = shards(tmp_path / "shards", members=members)
    pattern = f"{source}/{{000..002}}.tar"
    theirs = library("webdataset").WebDataset(pattern, shardshuffle=False).decode("pil")
    expected = [{key: value for key, value in sample.items() if key == "__key__" or key[0] != "_"} for sample in theirs]
    files = sorted(source.iterdir())
    for ours in (pattern, source, source / "*.tar", files):
        assert plain(Dataset(ours)) == plain(expected)
    stored, steps = converted(source), {"png": T.RandomCrop(3), "depth.png.gz": T.CenterCrop(2)}
    assert plain(stored) == plain(expected) and list(stored.schema) == list(Dataset(source).schema)
    assert_same(first_batch(source, steps, 30, shuffle=True), first_batch(stored, steps, 30, shuffle=True))
    assert Dataset(source, columns=["flac", "cls"])[4] == {"cls": 4, "flac": bytes(1200)}
    assert Dataset(source).lengths("flac").tolist() == [n * 300 for n in range(30)] and main(["verify", pattern]) == 0
    with pytest.raises(DatasetNotFoundError, match=r"003\.tar"):
        Dataset(f"{source}/{{000..003}}.tar")


def test_a_tar_that_is_replaced_with_its_size_and_time(tmp_path, scans):
    source = shards(tmp_path / "shards")
    before, status = Dataset(source), (source / "000.tar").stat()
    os.utime(source / "001.tar")
    assert Dataset(source).identity == before.identity and len(scans) == 1
    shards(source, 1, members=lambda n: {"png": picture(n + 1), "cls": b"7"}.items())
    os.utime(source / "000.tar", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(CorruptDataError, match=r"000.tar has changed"):
        before[0]
    assert (source / "000.tar").stat().st_size == status.st_size and Dataset(source)[0]["cls"] == 7


def test_images_of_several_types_and_bad_samples(tmp_path, capsys):
    kinds = [{"jpg": picture(0, "JPEG")}, {"PNG": picture(1)}, {}, {"jpg": b"<html>gone</html>"}, {"PNG": picture(4)}]
    write_tar(
        source := tmp_path / "a.tar",
        {f"{n}.{end}": data for n, own in enumerate(kinds) for end, data in {**own, "cls": b"%d" % n}.items()},
    )
    dataset = Dataset(source, merge={"image": ["jpg", "png"]})
    loader = Loader(dataset, 5, transforms={"image": T.Resize((4, 4))}, on_error="skip", mask_key="real", device="cpu")
    (batch,) = loader
    assert batch["cls"][batch["real"]].tolist() == [0, 1, 4] and "has no image" in loader.skipped[0].reason
    assert main(["convert", str(source), str(tmp_path / "refused"), "--merge", "image=jpg,png"]) == 1
    stored = converted(source, "--merge", "image=jpg,png", "--on-error", "skip")
    assert plain(stored) == plain(dataset.select([0, 1, 4])) and "skipped 2 bad samples" in capsys.readouterr().err
    assert gap(first_batch(stored, {"image": T.Resize((4, 4))})["image"], batch["image"][batch["real"]]) == 0


def test_tars_that_cannot_be_read_in_place(tmp_path):
    whole = (shards(tmp_path / "shards") / "000.tar").read_bytes()
    write_tar(tmp_path / "pickled.tar", {"a.pkl": pickle.dumps(1)})
    write_tar(tmp_path / "empty.tar", {})
    for name, content, error, message in [
        ("a.tar.gz", gzip.compress(whole), UsageError, "compressed.*convert"),
        ("cut.tar", whole[:3000], CorruptDataError, "cannot be read"),
        ("none.tar", b"", CorruptDataError, "cannot be read"),
        ("pickled.tar", None, SchemaError, "pickle"),
        ("empty.tar", None, DatasetNotFoundError, ""),
    ]:
        None if content is None else (tmp_path / name).write_bytes(content)
        with pytest.raises(error, match=f"{name}.*{message}"):
            Dataset(tmp_path / name)


NUMBERS = np.arange(60).reshape(5, 4, 3)
MAPPED = [NUMBERS.astype("f2"), NUMBERS[:, 0, 0], NUMBERS > 30, NUMBERS.astype("c8")[:, 0], NUMBERS[:0]]
COPIED = [np.asfortranarray(NUMBERS), NUMBERS.astype(">i4"), np.array(["a", "bc"]), np.ones(3, "i2,f4")]


@pytest.mark.parametrize("array", MAPPED + COPIED, ids=lambda array: f"{array.dtype}{array.shape}")
@pytest.mark.filterwarnings("ignore:.*copied into")
def test_npy(tmp_path, scans, array):
    np.save(path := tmp_path / "a.npy", array)
    ours, stored = Dataset(path), converted(path)
    assert_same(list(pickle.loads(pickle.dumps(ours))), list(stored))
    assert len(scans) == any(array is one for one in COPIED) and (ours.schema == stored.schema or not len(array))
    assert array.dtype.names or np.array_equal(np.array(list(ours)).reshape(array.shape), array)


@pytest.mark.parametrize("names", [("part-2", "part-10"), ("x", "y")])
def test_several_npy_files(tmp_path, names):
    (source := tmp_path / "arrays").mkdir()
    np.save(source / names[0], NUMBERS), np.save(source / names[1], -NUMBERS)
    assert_same(first_batch(Dataset(source), {}, shuffle=True), first_batch(converted(source), {}, shuffle=True))
    np.save(source / names[0], np.array([{}]))
    with pytest.raises(SchemaError, match="pickle"):
        Dataset(source)


@pytest.mark.parametrize("form", ["parquet", "feather"])
def test_partitions(tmp_path, form):
    table = pa.table({"id": range(12), "day": [1, 2, 10] * 4, "city": ["a/b", None] * 6})
    pyarrow.dataset.write_dataset(
        table, source := tmp_path / "events", format=form, partitioning=["day", "city"], partitioning_flavor="hive"
    )
    ours = Dataset(source, partitioning="hive")
    assert list(ours) == list(converted(source)) and sorted(ours, key=lambda row: row["id"]) == table.to_pylist()
    assert (
        ours.column("day").tolist() == [1] * 4 + [2] * 4 + [10] * 4
        and len(ours.filter(pyarrow.dataset.field("day") == 2)) == 4
    )
    assert Dataset(source, partitioning="hive", columns=["day"])[11] == {"day": 10}
    with pytest.raises(DatasetNotFoundError, match='partitioning="hive"'):
        Dataset(source)
    (source / "day=10").rename(source / "day=11")
    assert Dataset(source, partitioning="hive").identity != ours.identity


@pytest.mark.parametrize(
    "names, split, chosen",
    [
        (["train/a", "val/a"], "validation", [1]),
        (["data/train-00000-of-00002", "data/train-00001-of-00002", "data/train_sft-00000-of-00001"], "train", [0, 1]),
        (["data/train-00000-of-00001", "data/train_sft-00000-of-00001"], "train_sft", [1]),
        (["my_test_1", "contest", "train"], "test", [0]),
        (["a/train", "b/train"], "train", "several folders"),
        (["train", "test"], "dev", "no split 'dev'.*test, train"),
    ],
)
def test_splits(tmp_path, names, split, chosen):
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"{name}.parquet")
    if isinstance(chosen, list):
        assert Dataset(tmp_path, split=split).column("id").tolist() == chosen
    else:
        with pytest.raises((UsageError, DatasetNotFoundError), match=chosen):
            Dataset(tmp_path, split=split)


def test_options_that_cannot_apply(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "both/train"), shutil.copytree(folder, tmp_path / "both/test")
    (tmp_path / "sets").mkdir()
    tars = shards(tmp_path / "sets/train")
    with pytest.raises(DatasetNotFoundError, match="split='train'"):
        Dataset(tars.parent)
    np.save(tmp_path / "both/test/mean.npy", NUMBERS)
    assert len(Dataset(tmp_path / "both", split="test")) == 7
    for source, options in [
        (tmp_path / "both", {}),
        (folder, {"merge": {"a": ["b"]}}),
        (folder, {"cache_bytes": 9}),
        (tars / "*.tar", {"partitioning": "hive"}),
        (tars, {"merge": {"a": ["b"]}}),
        (pa.table({"a": [1]}), {"split": "train"}),
    ]:
        with pytest.raises(UsageError):
            Dataset(source, **options)


def test_braces_expand_as_in_a_shell():
    for pattern in ("a{08..11}b", "{9..11}{x,,y}", "{3..1}", "{000..002}", "{a}{0..0}", "{a..c}{x,{1..5..2}}", "{a"):
        assert (
            patterns.expand_braces(pattern)
            == subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()
        )
    for pattern in ("{0..99999999999}", "{a,{0..99999}{0..99999}}"):
        with pytest.raises(UsageError, match="at most"):
            patterns.expand_braces(pattern)


@pytest.mark.parametrize(
    "name, lines", [("a.csv", ["id,text", "0,a", "9,b,c", "1,c"]), ("a.jsonl", ['{"id": 0}', '{"id', '{"id": 1}'])]
)
def test_converting_skips_bad_lines_if_asked(tmp_path, capsys, name, lines):
    (source := tmp_path / name).write_text("\n".join(lines + lines[-1:] * 20))
    assert main(["convert", str(source), str(tmp_path / "refused")]) == 1
    assert converted(source, "--on-error", "skip").column("id").tolist() == [0] + [1] * 21
    assert f"skipped 1 bad sample: {source}, line" in capsys.readouterr().err


def test_converting_shuffles_any_format(tmp_path):
    ids = converted(shards(tmp_path / "shards"), "--shuffle", "--compression", "lz4").column("__key__").tolist()
    assert ids != sorted(ids) == [f"{n:04}" for n in range(30)] and not list(tmp_path.glob(".pyloader-*"))
