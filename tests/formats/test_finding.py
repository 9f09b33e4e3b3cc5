"""Every file below a source is read, or is known to be no data, or the error gives the calls that would read it."""

import glob
import os
import re

import numpy as np
import pyarrow.dataset
import pytest
from mock_stores import Store
from trees import content, numbers, put, readings, refused, tree

from pyloader import Dataset, Loader, StateError, StorageError, UsageError, token_files

from conversion import convert, refusal
from support import write

HUB = "hf://datasets/owner/name"
CLASSES = ["cat/0.png", "dog/1.png"]


def assert_state_needs(old, new, advice):
    state = Loader(old, 1).state_dict()
    with pytest.raises(StateError, match=re.escape(advice)):
        Loader(new, 1).load_state_dict(state)


@pytest.mark.parametrize("suffix", ["parquet", "npy", "tar", "csv", "jsonl", "bin"])
def test_splits_are_not_joined(tmp_path, suffix):
    root = tree(tmp_path / "a", *(f"{name}.{suffix}" for name in ("my_train_0", "my_train_1", "my_val_0")))
    said = refused(root, token_files if suffix == "bin" else Dataset)
    assert "several splits" in said and readings(said) == [[0, 1], [0, 1, 2], [2]]
    if suffix != "bin":
        sources = re.findall(r"pyloader convert '?(.*?)'? OUTPUT", refusal(root, status=2))
        assert [numbers(convert(source)[0]) for source in sources[:2]] == [[0, 1], [2]]


@pytest.mark.parametrize(
    "names, expected",
    [
        (["a.parquet", "more/b.parquet", "more/c.parquet"], [[0], [0, 1, 2], [1, 2]]),
        (["a.parquet", "a.tar"], [[0], [1]]),
        (["a.parquet", "notes/b.parquet"], [[0], [0, 1], [1]]),
        (["a.parquet", "license_plates/1.png"], [[0], [1]]),
        (["train.parquet", "unlabeled.parquet"], [[0], [0, 1], [1]]),
        (["trainset.npy", "testset.npy", "evalset.tar"], [[0], [0, 1], [1], [2]]),
        (["train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"], [[0], [0, 1], [1]]),
        (["dev/train.parquet", "dev/test.parquet"], [[0], [0, 1], [1]]),
        (["y=1/a.npy", "y=2/a.npy"], [[0], [0, 1], [1]]),
        (["y=1/a.tar", "y=2/a.tar"], [[0], [0, 1], [1]]),
        (["y=1/a.parquet", "y=2/a.parquet"], [[0, 1]]),
        (["a.parquet", "y=2/a.parquet"], [[0], [0, 1], [1]]),
        (["a.parquet", "000000_0", "000001_0"], [[0], [1, 2]]),
        (["a.parquet", "b.parquet", "_c.parquet", "d.wav"], [[0, 1]]),
        (["a.parquet", "b.parquet.tmp"], [[0]]),
        (["a.parquet", "figures/1.png"], [[0], [1]]),
        (["a.bin", "b.bin"], [[0, 1]]),
        (["x-00000-of-00003.parquet", "x-00002-of-00003.parquet"], [[0, 1]]),
    ],
)
def test_each_call_in_a_refusal_works(tmp_path, names, expected):
    said = refused(tree(tmp_path / "run[1]", *names))
    assert readings(said) == expected, said


@pytest.mark.filterwarnings("error")
def test_files_that_are_no_data(tmp_path):
    notes = ["README.md", "LICENSE", "_SUCCESS", ".a.parquet.crc", "a.parquet.md5", "SHA256SUMS", "dataset_info.json"]
    notes += ["make.py", "Thumbs.db", "__MACOSX/a.parquet", "_temporary/0/a.parquet", "docs/index.md", "up -> .."]
    root = tree(tmp_path / "a", "notes.parquet", "readme.parquet", *notes)
    assert numbers(Dataset(root)) == numbers(convert(root)[0]) == [0, 1]


@pytest.mark.parametrize(
    "names, split, expected",
    [
        (["train/a", "eval/a"], "test", "no split 'test'. Its splits are: eval, train"),
        (["train/a", "eval/a"], "eval", [1]),
        (["val/a", "dev/a"], "validation", "several that may be meant: val, dev"),
        (["wiki-train-00000-of-00001", "wiki-test-00000-of-00001"], "train", [0]),
        (["c4-validation.00000-of-00001", "c4-train.00000-of-00001"], "val", [0]),
        (["wiki-train-00000-of-00001", "book-train-00000-of-00001"], "train", "split='wiki-train'"),
        (["wiki-train-00000-of-00001", "book-train-00000-of-00001"], "wiki-train", [0]),
        (["train/a", "train_extra/a"], "train", [0]),
        (["training/a", "train-1"], "train", [1]),
        (["train/a", "train-1"], "train", "train-1.parquet"),
        (["train/a", "train/more/a"], "train", "more/a.parquet"),
        (["split=train/a", "split=test/a"], "test", [1]),
    ],
)
def test_the_spellings_of_a_split(tmp_path, names, split, expected):
    root = tree(tmp_path, *(f"{name}.parquet" for name in names))
    if isinstance(expected, list):
        assert numbers(Dataset(root, split=split)) == expected
    else:
        assert expected in refused(root, split=split)


@pytest.mark.parametrize(
    "stray", ["a.tar", "mean.npy", "metadata.parquet", "labels.csv", "cat/a.parquet", "more/a.wav"]
)
def test_strays_beside_class_folders(tmp_path, stray):
    root = tree(tmp_path / "a", *CLASSES, stray)
    assert numbers(Dataset(root)) == numbers(Dataset(root)) == numbers(convert(root)[0]) == [0, 1]
    if stray == "metadata.parquet":
        assert_state_needs(root / stray, root, f"Dataset({str(root / stray)!r})")


def test_datasets_with_an_index_in_subfolders(tmp_path):
    for number, split in enumerate(("train", "test")):
        write(tmp_path / split, [{"id": number}])
        put(tmp_path / split, "labels.csv")
    assert readings(refused(tmp_path)) == [[0], [1]] and numbers(Dataset(tmp_path, split="test")) == [1]
    assert "our own format" in refusal(tmp_path / "train", status=2)
    assert "Name its folder" in refused(tmp_path / "train/manifest.json")


def test_a_plot_among_tables_makes_no_class(tmp_path):
    names = [f"{folder}/{name}" for folder in ("en", "fr") for name in ("0.parquet", "1.parquet", "plot.png")]
    assert readings(refused(tree(tmp_path, *names))) == [[0, 1], [0, 1, 3, 4], [3, 4]]


def test_an_index_does_not_hide_what_arrives_later(tmp_path):
    assert numbers(Dataset(tree(tmp_path, "0.png", "_1.png"))) == [0, 1]
    put(tmp_path, "labels.csv")
    assert "labels.csv', files={'image': '{COLUMN}.png'})" in refused(tmp_path)


def test_refusals_name_files(tmp_path):
    kaggle = tree(tmp_path / "k", "train.csv", "sample_submission.csv", "train_images/0.png", "test_images/8.png")
    assert "train.csv', files={'image': 'train_images/{COLUMN}.png'})" in refused(kaggle)
    assert "files=" in refused(kaggle, split="train")
    rows = Dataset(kaggle, split="train", files={"image": "train_images/{id}.png"})
    assert list(rows.schema) == ["id", "x", "image"] and "several" in refused(kaggle, files={"image": "{id}.png"})
    pairs = tree(tmp_path / "v", "images/a.png", "images/b.png", "labels/a.txt", "labels/b.txt")
    paired = eval(re.search(r"one sample: (.*)", refused(pairs))[1])
    assert [(row["images"].size, row["labels"]) for row in paired] == [((1, 1), "junk")] * 2


@pytest.mark.parametrize(
    "names",
    [
        ["event-date=a/000000_0", "event-date=b/000000_0"],
        ["day=1/a.parq", "day=2/part.c000", "day=3/a.parquet", "day=3/_SUCCESS"],
        ["day=1/more/a.parquet", "day=2/a.parquet"],
        ["day=1/more/a.parquet"],
        ["table/day=1/hour%20utc=2/a.parquet", "table/day=2/x/hour%20utc=3/a.parquet"],
        ["split=1/stage=train/a.parquet", "split=2/stage=test/a.parquet", "top.parquet"],
    ],
)
def test_partitions_are_read_as_pyarrow_reads_them(tmp_path, names):
    expected = pyarrow.dataset.dataset(tree(tmp_path, *names), partitioning="hive").to_table().sort_by("id")
    assert sorted(Dataset(tmp_path, partitioning="hive"), key=lambda row: row["id"]) == expected.to_pylist()
    assert 'partitioning="hive"' in refused(tmp_path)


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/0.commit", "metadata/v1.metadata.json"])
def test_tables_with_a_log_are_refused(tmp_path, log):
    root = tree(tmp_path / "a", "data/day=1/a.parquet", log)
    for source in (root, root / "data", root / "data/day=1", root / "**/*.parquet"):
        assert f"{root} is a" in refused(source, partitioning="hive")
    assert "rows that were removed" in refusal(root, status=2)
    assert numbers(Dataset([root / "data/day=1/a.parquet"])) == [0]


def test_runs_of_shards(tmp_path):
    assert numbers(Dataset(tree(tmp_path / "a", "x-001-of-002.npy", "x-002-of-002.npy"))) == [0, 1]
    root = tree(tmp_path / "b", "train-00000-of-00003.parquet", "train-00001-of-00003.parquet")
    assert "missing is 00002" in refused(root) and "missing is 00002" in refused(root, split="train")
    with pytest.warns(UserWarning, match="2 of its 3 shards"):
        Dataset(root / "*.parquet")
    assert "two runs" in refused(tree(root, "train-00002-of-00003.parquet", "train-00000-of-00001.parquet"))


def test_what_cannot_be_reached(tmp_path, monkeypatch):
    root = tree(tmp_path / "a", "0.parquet", "1.parquet -> gone")
    for source in (root, root / "*.parquet"):
        assert "1.parquet does not exist, or is not a regular file. It is a link to gone" in refused(source)
    root = tree(tmp_path / "b", "day=1/a.parquet", "day=2 -> gone")
    for source in (root, root / "*/*.parquet"):
        assert "day=2: No such file or directory. It is a link to gone" in refused(source, partitioning="hive")

    def scandir(path, real=os.scandir):  # No permission stops a test that runs as root.
        if "day=2" in str(path):
            raise PermissionError(13, "Permission denied")
        return real(path)

    root = tree(tmp_path / "c", "day=1/a.parquet", "day=2/a.parquet")
    monkeypatch.setattr(os, "scandir", scandir)
    for source in (root, root / "**/*.parquet"):
        with pytest.raises(StorageError, match="day=2: Permission denied"):
            Dataset(source, partitioning="hive")


def test_links_give_no_row_twice(tmp_path):
    root = tree(
        tmp_path / "a", "v1/0.parquet", "v2/1.parquet", "latest -> v2", "v1/up -> ..", "v1/z.parquet -> 0.parquet"
    )
    assert numbers(Dataset(root / "**/*.parquet")) == numbers(Dataset(root / "*/*.parquet")) == [0, 1]
    assert numbers(Dataset(root / "**/latest/*.parquet")) == [1] and numbers(Dataset(root / "v1")) == [0]
    assert_state_needs(sorted(map(str, root.glob("v1/*.parquet"))), root / "v1", "give a list")
    cache = tree(tmp_path / "b", "blobs/0", "data/a.parquet -> ../blobs/0", "data/b.parquet -> ../blobs/0")
    assert numbers(Dataset(cache / "data")) == [0, 0]


def test_patterns_match_what_glob_does(tmp_path, monkeypatch):
    names = ["a.parquet", ".b.parquet", "x/c.parquet", "x/y/_d.parquet", ".z/e.parquet", "x/y/f1.parquet"]
    tree(tmp_path / "run1", *["z.parquet"] * 9, "a.parquet")
    monkeypatch.chdir(tree(tmp_path / "run[1]", *names))
    for pattern in ("*.parquet", "**", "**/*.parquet", "*/*/*", ".*.parquet", ".z/*", "x/**/[cf]*", "?/y/f?.parquet"):
        expected = [names.index(name) for name in glob.glob(pattern, recursive=True) if name in names]
        assert sorted(numbers(Dataset(pattern))) == sorted(expected), pattern


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.filterwarnings("ignore:.*copied into")
def test_npy_fields_in_shards(tmp_path, order):
    (root := tmp_path / "a").mkdir()
    images = np.arange(12).reshape(6, 2)
    for shard in range(2):
        np.save(root / f"image_{shard}", np.array(images[3 * shard :][:3], order=order))
        np.save(root / f"label_{shard}", np.arange(3) + 3 * shard)
    for dataset in (Dataset(root), convert(root)[0]):
        assert [(row["image"].tolist(), row["label"]) for row in dataset] == list(
            zip(images.tolist(), range(6), strict=True)
        )
    earlier = Dataset(root, merge={"image_0": ["image_0"]})
    assert len(earlier) == 3 and list(earlier.schema) == ["image_0", "image_1", "label_0", "label_1"]
    assert_state_needs(earlier, root, "merge={'image_0': ['image_0']}")
    (root / "label_1.npy").unlink()
    assert "do not tell how they belong together" in refused(root)


def test_npy_files_that_are_samples(tmp_path):
    root = tree(tmp_path, *(f"case_00{number}{end}.npy" for number in range(3) for end in ("", "_seg")))
    said = refused(root)
    by_files = eval(re.search(r"one sample: (.*)", said)[1])
    assert [(row["case"][0], row["case_seg"][0]) for row in by_files] == [(0, 1), (2, 3), (4, 5)]
    merge = eval(re.search(r"merge=(.*)", said)[1])
    assert Dataset(root, merge=merge)[:] == [{"case": 2 * n, "case_seg": 2 * n + 1} for n in range(3)]
    for odd in ({"a": ["absent"]}, {"a": ["case_000", "case_001"]}, {"case_000": ["case_001"]}):
        with pytest.raises(UsageError, match="merge"):
            Dataset(root, merge=odd)
    both = tree(tmp_path / "c", "x_train.npy", "y_train.npy", "x_val.npy", "y_val.npy")
    assert Dataset(both, split="val")[:] == [{"x_val": 2, "y_val": 3}]
    with pytest.warns(UserWarning, match="different splits"):
        assert Dataset(both / "*.npy")[:] == [{"x": 0, "y": 1}, {"x": 2, "y": 3}]
    assert list(Dataset(tree(tmp_path / "b", "x1.npy", "x2.npy", "y.npy")).schema) == ["x1", "x2", "y"]


def test_the_separator_of_llm_c(tmp_path):
    head = np.array([20240520, 1, 5, *[0] * 253], "<i4").tobytes()
    (path := tmp_path / "a.bin").write_bytes(head + np.array([9, 1, 2, 9, 3], "<u2").tobytes())
    new, old = token_files(path, separator=9), token_files(path, separator=9, separator_at="end")
    assert [[row["tokens"].tolist() for row in one] for one in (new, old)] == [
        [[9, 1, 2], [9, 3]],
        [[9], [1, 2, 9], [3]],
    ]
    assert_state_needs(old, new, 'separator_at="end"')
    assert "needs a separator" in refused(path, token_files, separator_at="start")
    assert "middle" in refused(path, token_files, separator=9, separator_at="middle")


@pytest.mark.parametrize(
    "names, source, expected",
    [
        (["README.md"], "", "no data to read, only README.md"),
        (["a.pdb", "b.pdb"], "", "2 other files (a.pdb, b.pdb): of no known format"),
        (["a.zip"], "a.zip", "must be unpacked"),
        (["a.bin"], "a.bin", "token_files("),
        (["a.png"], "*.png", "files={'image': '{key}.*'}"),
        (["index.json", "shard.00000.mds"], "", "pyloader convert"),
    ],
)
def test_a_source_that_is_not_understood(tmp_path, names, source, expected):
    said = refused(tree(tmp_path, *names) / source)
    assert expected in said and "manifest.json" not in said
    if "files=" in said:
        assert len(eval(re.search(r"Dataset\(.*", said)[0])[:]) == len(names)


@pytest.mark.slow
def test_at_a_url(tmp_path):
    import fsspec

    for number, name in enumerate(["a/train.parquet", "a/test.parquet", "b/0.parquet", "b/x/1.parquet", "c/0.parquet"]):
        fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/{name}", content(name, number))
    url = f"memory://{tmp_path.name}"
    assert readings(refused(f"{url}/a")) == [[0], [0, 1], [1]] and readings(refused(f"{url}/b")) == [[2], [2, 3], [3]]
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/c/_delta_log/0.json", b"{}")
    assert "Delta table" in refused(f"{url}/c")


@pytest.mark.slow
def test_the_hub_goes_by_its_card():
    names = ["en/a.parquet", "en/b.parquet", "x-1.parquet", "x-2.parquet", "y.parquet", "logo.png"]
    with Store({name: content(name, number) for number, name in enumerate(names)}).running() as store:
        options = {"storage_options": {"endpoint": store.url}}
        english = [{"split": "train", "path": "en/a.parquet"}, {"split": "test", "path": "en/b*"}]
        files = {"en": english, "x": "x-*", "y": ["y.parquet"], "all": "**/*.parquet"}
        store.card = {"configs": [{"config_name": name, "data_files": own} for name, own in files.items()]}
        assert readings(refused(HUB, **options), **options) == [[0], [0, 1, 2, 3, 4], [1], [2, 3], [4]]
        store.card["configs"][1]["default"] = True
        assert numbers(Dataset(HUB, **options)) == [2, 3]
        assert "several splits" in refused(f"{HUB}/en", **options)
        assert numbers(Dataset(f"{HUB}/en", split="test", **options)) == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["train.parquet", "test.parquet", "logo.png"],
        ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "old/train.parquet"],
        ["train/a.parquet", "train/b/c.parquet", "eval/a.parquet"],
        ["a.parquet", "more/b.parquet", "c.tar"],
    ],
)
def test_the_hub_picks_files_as_its_library_does(tmp_path, names):
    theirs = pytest.importorskip("datasets.data_files")
    root = str(tree(tmp_path, *names))
    picked = theirs.DataFilesDict.from_patterns(theirs.get_data_patterns(root), root, allowed_extensions=[".parquet"])
    with Store({name: (tmp_path / name).read_bytes() for name in names}).running() as store:
        options = {"storage_options": {"endpoint": store.url}}
        for split, paths in picked.items():
            expected = sorted(names.index(os.path.relpath(path, root)) for path in paths)
            assert sorted(numbers(Dataset(HUB, split=str(split), **options))) == expected
        assert len(picked) == 1 or "several splits" in refused(HUB, **options)
