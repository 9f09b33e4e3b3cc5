"""Folders as people leave them: with copies, leftovers and cards, and with images that are not laid out as classes."""

import gzip
import json
import re

import image_trees
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_trees import own_cache  # noqa: F401
from trees import content, numbers, put, readings, refused, tree

from pyloader import Dataset, Optional, UsageError, token_files  # noqa: F401  Advised calls name them.
from pyloader.cli import main
from pyloader.formats import hub_splits, patterns

from conversion import convert, refusal


def calls(message):
    return [eval(call) for call in re.findall(r"\b(?:Dataset|token_files)\(.*\)", message)]


def with_advised(root, message):
    """Opens a folder with the `files`, and any `types`, that an error gives."""
    arguments = re.search(r"files=\{.*?'\}(, types=\{.*?\})?", message)[0]
    return eval(f"Dataset({str(root)!r}, {arguments})")


@pytest.mark.parametrize(
    "stems, expected",
    [
        (["data", "data (1)"], [[0], [0, 1], [1]]),
        (["data", "Copy of data", "data.bak"], [[0], [0, 1, 2], [1], [2]]),
        (["en", "de", "en - Copy"], [[0, 1], [0, 1, 2], [2]]),
        (["data_0", "data_1", "data_small_0", "data_small_1"], [[0, 1], [0, 1, 2, 3], [2, 3]]),
        (["mnisttrain", "mnisttest"], [[0], [0, 1], [1]]),
        (["trn", "tst"], [[0], [0, 1], [1]]),
        (["trainval", "train"], [[0], [0, 1], [1]]),
    ],
)
def test_copies_and_versions_are_not_joined(tmp_path, stems, expected):
    assert readings(refused(tree(tmp_path / "a", *(f"{stem}.parquet" for stem in stems)))) == expected


@pytest.mark.parametrize("other", ["train (1)", "train_labels", "non_train"])
def test_a_split_takes_no_file_that_only_extends_its_name(tmp_path, other):
    root = tree(tmp_path / "a", "train.jsonl", f"{other}.jsonl", "test.jsonl")
    assert readings(refused(root, split="train")) == [[0], [0, 1], [1]]


def test_a_file_beside_its_compressed_copy(tmp_path):
    (tree(tmp_path / "a", "d.jsonl") / "d.jsonl.gz").write_bytes(gzip.compress(content("d.jsonl", 0)))
    assert readings(refused(tmp_path / "a")) == [[0], [0], [0, 0]]


@pytest.mark.parametrize(
    "stems",
    [
        ["en", "de"],
        ["ohio", "virginia", "west_virginia"],
        ["data", "data_1", "data-part2"],
        ["data-12345678", "data-1a2b3c4d", "data-abcdefab"],
        ["scan (1)", "scan (2)"],
        ["old_english", "gold", "contest"],
        ["x-00000-of-00002-0a1b2c3d4e5f6a7b", "x-00001-of-00002-9f8e7d6c5b4a3f2e"],
        ["part-00000-0a1b2c3d-abcd-c000.snappy", "part-00000-9f8e7d6c-12ef-c000.snappy"],
    ],
)
def test_files_that_are_joined(tmp_path, stems):
    root = tree(tmp_path, *(f"{stem}.parquet" for stem in stems))
    assert sorted(numbers(Dataset(root))) == list(range(len(stems)))


@pytest.mark.filterwarnings("error")
def test_leftovers_of_other_programs(tmp_path):
    root = tree(tmp_path / "a", "a.csv", "b.csv", "~$a.csv", "Makefile", "prep.R")
    assert numbers(Dataset(root)) == numbers(Dataset(root / "*.csv")) == [0, 1]
    root = tree(tmp_path / "b", "k=1/000000_0", "k=1/000000_0_copy_1", "_temporary/0/k=1/000000_0")
    assert numbers(Dataset(root / "**", partitioning="hive")) == numbers(Dataset(root, partitioning="hive")) == [0, 1]
    root = tree(tmp_path / "c", "k=1/a.parquet", "k=2/a.parquet", "backup/k=1/a.parquet")
    assert readings(refused(root, partitioning="hive")) == [[0, 1], [0, 1, 2], [2]]
    root = tree(tmp_path / "d", *(f"train-00000-of-00001-{digit * 16}.parquet" for digit in "a1"))
    assert "the same shard of two runs" in refused(root, split="train")
    assert "missing is 00001" in refused(tree(tmp_path / "e", "x_0_of_3.parquet", "x_2_of_3.parquet"))
    root = tree(tmp_path / "f", "data-00000-of-00001.arrow", f"cache-{'a' * 16}.arrow")
    assert "would repeat rows" in refused(root / "*.arrow")


def test_transactions_of_databricks(tmp_path):
    old, new = names = [f"part-00000-tid-{number}-a-c000.parquet" for number in (1, 2)]
    root = tree(tmp_path, *names, "_started_1", "_started_2")
    (root / "_committed_1").write_text(json.dumps({"added": [old], "removed": []}))
    assert f"{new} is left from" in refused(root)
    (root / "_committed_2").write_text(json.dumps({"added": [new], "removed": []}))
    assert numbers(Dataset(root)) == [0, 1]
    (root / "_committed_2").write_text(json.dumps({"added": [new], "removed": [old]}))
    assert f"{old} is left from" in refused(root) and f"{old} is left from" in refused(root / "*.parquet")
    (root / old).unlink()
    assert numbers(Dataset(root)) == [1]


@pytest.mark.parametrize("stems", [["trainval", "test"], ["data", "data_test"]])
def test_a_pattern_that_joins_splits_warns(tmp_path, stems):
    with pytest.warns(UserWarning, match="different splits"):
        Dataset(tree(tmp_path, *(f"{stem}.parquet" for stem in stems)) / "*.parquet")


@pytest.mark.parametrize("shape", ["split={}/a.parquet", "day=1/split={}/000000_0", "split={}/day=1/a.csv"])
def test_partitions_that_are_splits_are_joined_only_by_name(tmp_path, shape):
    root = tree(tmp_path / "a", shape.format("train"), shape.format("test"))
    said = refused(root, partitioning="hive")
    assert "several splits" in said and "split='train'" in said and readings(said) == [[0], [0, 1], [1]]
    with pytest.warns(UserWarning, match="different splits"):
        assert list(calls(said)[-1].column("split")) == ["test", "train"]
    assert "pyloader convert" in refusal(root, status=2)


def card(root, **splits):
    files = "".join(f"  - split: {split}\n    path: {path}\n" for split, path in splits.items())
    (root / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n# Text\n")
    return root


def test_the_card_of_a_clone(tmp_path):
    root = card(tree(tmp_path / "a", "a.jsonl", "b.jsonl", "logo.png"), train="b.jsonl", test="a.jsonl")
    assert "several splits. Pass split, as one of: test, train" in refused(root)
    assert [numbers(Dataset(root, split=split)) for split in ("train", "test")] == [[1], [0]]
    assert f"pyloader convert {root}/b.jsonl OUTPUT" in refusal(root, status=2)
    assert "1 of its 2 shards" in refused(card(tree(tmp_path / "b", "data/x-0-of-2.parquet"), train="data/x-*"))
    assert numbers(Dataset(card(tree(tmp_path / "c", "0.parquet"), train="gone/*"))) == [0]
    images = card(tree(tmp_path / "d", "train/cat/0.png", "test/cat/1.png"), train="train/**", test="test/**")
    assert numbers(Dataset(images, split="test")) == [1]
    (root / "README.md").write_text("---\nconfigs: [\n---\n")
    assert "README.md cannot be read" in refused(root)


def test_a_card_compares_each_file_only_with_the_patterns_near_it(tmp_path, monkeypatch):
    root = tree(tmp_path, *(f"data/{number}/0.jsonl" for number in range(30)))
    configs = [{"config_name": str(n), "data_files": f"data/{n}/*", "default": n == 1} for n in range(30)]
    (root / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    compared = []
    monkeypatch.setattr(hub_splits, "matches", lambda *pair: compared.append(pair) or patterns.matches(*pair))
    assert numbers(Dataset(root)) == [1] and len(compared) < 100


def test_advised_calls_keep_the_arguments(tmp_path):
    (root := tmp_path / "a").mkdir()
    for name in ("train", "val"):
        np.array([1, 0, 2, 0], "u2").tofile(root / f"{name}.bin")
    assert list(map(len, calls(refused(root, token_files, dtype=np.uint16, separator=0)))) == [2, 2, 4]
    root = tree(tmp_path / "b", "train.csv", "test.csv", "0.txt", "1.txt")
    said = refused(root, files={"t": "{id}.txt"}, types={"t": bytes}, columns=["t"])
    assert [one[0] for one in calls(said)] == [{"t": b"junk"}] * 3


def test_no_join_is_offered_that_must_fail(tmp_path):
    (tree(tmp_path / "a", "train.csv") / "test.csv").write_text("id\n1\n")
    assert readings(refused(tmp_path / "a")) == [[0], [1]]
    said = refused(tree(tmp_path / "b", "a/x.npy", "a/y.npy", "b/x.npy", "c/y.npy") / "*/*.npy")
    assert "with a pattern" in said and "files=" not in said and "merge=" not in said


def test_advice_reads_images_of_all_extensions(tmp_path):
    names = ["a.jpg", "b.JPG", "c.png"]
    pairs = [f"images/{name}" for name in names] + [f"masks/{name[0]}.png" for name in names]
    for number, files in enumerate([pairs, [*names, "labels.json"], [*names[:2], "more/c.png"]]):
        root = image_trees.tree(tmp_path / str(number), files)
        assert len(with_advised(root, refused(root))[:]) == 3


def test_advice_keeps_captions_when_one_has_lost_its_image(tmp_path):
    root = image_trees.tree(tmp_path / "a", {"a.jpg": None, "a.txt": "A", "gone.txt": "x"})
    assert [row["txt"] for row in with_advised(root, refused(root))] == ["A"]
    image_trees.tree(root, ["b.png"])
    assert [row["txt"] for row in with_advised(root, refused(root))] == ["A", None]


@pytest.mark.parametrize("above", ["archive", "archive/pets"])
def test_splits_further_down(tmp_path, above):
    names = [f"{above}/{split}/{label}/0.png" for split in ("train", "test") for label in ("cat", "dog")]
    root = tree(tmp_path / "a", *names)
    assert readings(refused(root).partition(". To take")[0]) == [[0, 1]]
    assert numbers(Dataset(root, split="test")) == [2, 3] and Dataset(root, split="test").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "shapes",
    [
        ["leftImg8bit/{split}/ulm/ulm_{n}_19_leftImg8bit.png", "gtFine/{split}/ulm/ulm_{n}_19_gtFine_labelIds.png"],
        ["HR/000{n}.png", "LR/000{n}x2.png"],
        ["images/2{n}_training.png", "1st_manual/2{n}_manual1.png"],
        ["{n}.png", "{n}_mask.png"],
        ["{n}_sat.jpg", "{n}_mask.png"],
    ],
)
def test_masks_are_neither_classes_nor_samples(tmp_path, shapes):
    names = {shape.format(split=split, n=n) for shape in shapes for split in ("train", "val") for n in range(3)}
    root = image_trees.tree(tmp_path / "a", names)
    assert [len(row) for row in with_advised(root, refused(root))] == [2] * 3


def test_no_classes_takes_each_image_of_a_flat_folder(tmp_path):
    names = [f"{n}{end}.png" for n in range(3) for end in ("", "_mask")]
    root = image_trees.tree(tmp_path / "a", names)
    (root / "notes.json").write_text("{}")
    images = Dataset(root, classes=[])
    assert list(images.column("__key__")) == names and list(images[0]) == ["image"]
    assert images.identity == "ec5b3ce635ec302f34c6814bdf45c0d0"  # The first release's, whose states it must resume.
    assert "a bare --classes" in refusal(root, "--format", "images", status=2)
    assert len(convert(root, "--classes")[0]) == len(names)
    assert main(["index", str(root), "--classes"]) == main(["verify", str(root), "--classes"]) == 0
    with pytest.raises(UsageError, match="classes lacks 'x'"):
        Dataset(image_trees.tree(tmp_path / "b", ["x/0.png"]), classes=[])


def test_parts_with_splits_whose_names_do_not_pair(tmp_path):
    names = [f"{part}/{split}/{part}{n}.png" for part in "xy" for split in ("train", "val") for n in range(2)]
    root = tree(tmp_path / "a", *names)
    assert len(with_advised(root, refused(root))) == 2


def test_one_subfolder_is_no_class_if_the_labels_lie_elsewhere(tmp_path):
    root = tree(tmp_path / "a", "images/0.png", "images/1.png")
    assert list(Dataset(root).schema) == ["image"]
    put(root, "val_annotations.txt")
    assert "has val_annotations.txt beside images/" in refused(root) and len(Dataset(root, classes=["images"])) == 2
    root = tree(tmp_path / "b", "archive/cat/0.png", "archive/dog/0.png")
    assert [one.classes for one in calls(refused(root))] == [["cat", "dog"]]


@pytest.mark.parametrize("names", [["0.png", "1.png"], ["a/0.png", "b/1.png"]])
def test_metadata_in_parquet(tmp_path, names):
    root = tree(tmp_path / "a", *names)
    pq.write_table(pa.table({"file_name": names[::-1], "tags": [["x"], []]}), root / "metadata.parquet")
    assert numbers(Dataset(root)) == [0, 1] and [row["tags"] for row in Dataset(root)] == [[], ["x"]]
    pq.write_table(pa.table({"file_name": names, "label": [5, 5]}), root / "metadata.parquet")
    if "/" in names[0]:
        assert with_advised(root / "metadata.parquet", refused(root)).column("label").tolist() == [5, 5]
    else:
        assert Dataset(root).column("label").tolist() == [5, 5]
