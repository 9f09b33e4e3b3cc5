"""Which folders are classes, and what lies beside them. Each is opened with no index, and with one that came before."""

import os
import random
import re
import shutil

import PIL.Image
import pytest
from image_trees import RELEASED_INDEX, advised, keys, own_cache, scans, tree  # noqa: F401

from pyloader import CorruptDataError, Dataset, Loader, StorageError, UsageError
from pyloader.cli import main
from pyloader.formats.class_folders import why_not_classes

from conversion import convert
from pictures import encoded


def each(folders, names="0.png 1.png 2.png"):
    return [f"{folder}/{name}" for folder in folders.split() for name in names.split()]


PAIRS = [
    each("images", "0.jpg") + each("masks", "0.png"),
    each("images masks"),
    each("imgs", "a.jpg b.jpg") + each("gt", "a_mask.png b_mask.png"),
    each("JPEGImages", "2007_1.jpg 2007_2.jpg 2008_1.jpg") + each("SegmentationClass SegmentationObject", "2007_2.png"),
    each("train_images train_masks"),
    each("ct masks"),
    each("rgb depth"),
    each("before", "0.jpg 1.jpg 2.jpg") + each("after"),
    each("day night", "oslo.png lima.png rome.png"),
]


@pytest.mark.parametrize("names", PAIRS, ids=lambda names: names[-1])
def test_images_and_what_belongs_to_them_are_refused_with_the_call_that_pairs_them(tmp_path, names):
    root, folders = tree(tmp_path / "data", names), sorted({name.split("/")[0] for name in names})
    with pytest.raises(UsageError, match="do not look like classes") as refusal:
        Dataset(root)
    paired = Dataset(root, files=advised(refusal, "files"))
    assert sorted(paired[0]) == folders and len(paired) == min(len(os.listdir(root / name)) for name in folders)
    classes = Dataset(root, classes=advised(refusal, "classes"))
    assert classes.classes == folders and keys(root, classes=folders) == sorted(names)
    with pytest.raises(UsageError, match="do not look like classes"):
        Dataset(root)


@pytest.mark.parametrize(
    "folders",
    [
        "train val unlabeled",
        "train_images test_images",
        "train2017 val2017",
        "trainA trainB testA testB",
        "seg_train seg_test seg_pred",
        "train test_photos",
        "train/cat train/dog spare/cat",
        "train",
    ],
)
def test_splits_are_refused_with_the_split_that_opens(tmp_path, folders):
    root = tree(tmp_path / "data", each(folders))
    with pytest.raises(UsageError, match="holds splits") as refusal:
        Dataset(root)
    split = advised(refusal, "split")
    assert "train" in split and len(Dataset(root, split=split)) == len(list((root / split).rglob("*.png")))


@pytest.mark.parametrize(
    "names",
    [
        each("cat dog"),
        each("cat dog", "image_0007.jpg image_0012.jpg image_0345.jpg"),
        each("cat dog", "a.png b.png c.png"),
        each("car plane train"),
        each("bullet_train freight_train"),
        each("beaker test_tube"),
        each("valid invalid"),
        each("mask no_mask"),
        each("cat_images dog_images"),
        each("a b c d e f g label mask", "arial.png courier.png times.png"),
        each("cat", "0.jpg 1.jpg 2.jpg") + each("dog", "3.png 4.png 5.png"),
        each("cat", "Image_1.jpg Image_2.jpg Image_3.jpg") + each("dog", "Image_1.png Image_2.jpg Image_3.jpg"),
        each("cat", "0.jpeg 1.jpeg 2.jpeg") + each("dog", "0.JPG 1.JPG 2.JPG"),
        each("NORMAL PNEUMONIA"),
        each("bakery train_interior train_station-platform"),
    ],
    ids=lambda names: names[-1],
)
def test_real_classes_open(tmp_path, names):
    dataset = Dataset(tree(tmp_path / "data", names))
    assert [dataset.classes[label] for label in dataset.column("label")] == sorted(name.split("/")[0] for name in names)


def test_a_count_of_six_digits_is_no_id():
    frames = [f"frame_{number}.jpg" for number in range(100_001)]
    assert not why_not_classes("data", {"fake": frames, "real": frames})
    assert why_not_classes("data", {"fake": frames[-3:], "real": frames[-3:]})


def test_classes_that_the_user_names(tmp_path):
    root = tree(tmp_path / "data", each("cat dog", "0.png"))
    named = Dataset(root, classes=["dog", "ant", "cat"])
    assert named.column("label").tolist() == [2, 0] and named.classes == ["dog", "ant", "cat"]
    assert named.identity == Dataset(root).identity and Dataset(root).column("label").tolist() == [0, 1]
    for classes, message in [
        (["cat"], "lacks 'dog'"),
        (["cat", "dog", "cat"], "twice"),
        (["dog"], "lacks 'cat'"),
        ([], "classes lacks 'cat'"),
    ]:
        with pytest.raises(UsageError, match=message):
            Dataset(root, classes=classes)
    with pytest.raises(UsageError, match="no images in subfolders"):
        Dataset(root / "cat", classes=["cat"])


def test_a_split_has_the_labels_of_all_splits(tmp_path):
    root = tree(tmp_path / "data", each("train/ant train/cat train/dog val/ant val/dog test/any", "0.png"))
    assert Dataset(root / "val").column("label").tolist() == [0, 1]
    val = Dataset(root, split="val")
    assert val.column("label").tolist() == [0, 2] and val.classes == Dataset(root, split="train").classes
    assert val.classes == ["ant", "cat", "dog"] and Dataset(root, split="test").classes == ["any"]
    tree(root, ["train/bee/0.png"])
    assert Dataset(root, split="val").column("label").tolist() == [0, 3]
    (root / "train/asp").symlink_to(tmp_path / "not mounted")
    assert Dataset(root, split="val").column("label").tolist() == [0, 4]


@pytest.mark.parametrize("stray", ["a.tar", "mean.npy", "metadata.parquet", "labels.csv", "cat/0.xml", "cat/9.txt"])
def test_strays_beside_and_inside_classes(tmp_path, stray):
    root = tree(tmp_path / "data", each("cat dog"))
    before = list(Dataset(root).schema)
    (root / stray).write_text("a,b\n1,2\n")
    assert keys(root) == each("cat dog") and list(Dataset(root).schema) == before


@pytest.mark.parametrize("other", ["9.txt", "0.xml", "more/labels.csv"])
def test_data_beside_images_that_have_no_classes_is_refused(tmp_path, other):
    root = tree(tmp_path / "data", {"0.png": None, "1.png": None, "README.txt": "", "more/LICENSE": ""})
    assert len(Dataset(root)) == 2
    tree(root, {other: "a,b\n1,2\n"})
    with pytest.raises(UsageError, match=rf"(?s)(?=.*{re.escape(os.path.basename(other))}).*files="):
        Dataset(root)


def test_loose_images_beside_a_subfolder_are_refused(tmp_path):
    root = tree(tmp_path / "data", ["more/0.png"])
    assert len(Dataset(root)) == 1
    tree(root, ["1.png", "2.png"])
    for _ in range(2):
        with pytest.raises(UsageError, match=r"both in subfolders and outside them, such as 1\.png") as refusal:
            Dataset(root)
    assert len(Dataset(root, files=advised(refusal, "files"))) == 3
    assert keys(root, classes=advised(refusal, "classes")) == ["more/0.png"]


def test_a_class_whose_link_resolves_later(tmp_path):
    root = tree(tmp_path / "data", each("ant dog", "0.png"))
    (root / "cat").symlink_to(target := tmp_path / "elsewhere")
    with pytest.raises(StorageError, match="cat: it is a link that leads nowhere"):
        Dataset(root)
    target.touch()
    assert Dataset(root).classes == ["ant", "dog"]
    target.unlink()
    assert Dataset(tree(target, ["0.png"]) and root).classes == ["ant", "cat", "dog"]
    shutil.rmtree(target)
    with pytest.raises(StorageError, match="cat: it is a link that leads nowhere"):
        Dataset(root)


def test_an_image_whose_link_leads_nowhere_is_a_bad_sample(tmp_path):
    root = tree(tmp_path / "data", each("cat dog", "0.png"))
    (root / "dog/1.png").symlink_to(tmp_path / "1.png"), (root / "dog/1.xml").symlink_to(tmp_path / "1.xml")
    with pytest.raises(CorruptDataError, match=r"dog/1\.png is missing"):
        Dataset(root)[2]
    assert Dataset(tree(tmp_path, ["1.png"]) / "data")[2]["label"] == 1


def test_a_folder_that_cannot_be_listed_is_refused(tmp_path, monkeypatch):
    root, scandir = tree(tmp_path / "data", each("ant cat/more dog", "0.png")), os.scandir
    assert len(Dataset(root)) == 3

    def denying(path):  # Permissions do not stop root.
        if str(path).rstrip("/").endswith("more"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    (root / "cat/more").chmod(0o700)
    with pytest.raises(StorageError, match="cat/more: Permission denied"):
        Dataset(root)


@pytest.mark.filterwarnings("ignore:.*the data has changed")
def test_an_index_that_the_first_release_saved(tmp_path, scans):  # noqa: F811
    def copy(name, *more):
        root = tree(tmp_path / name, each("cat dog", "0.png 1.png"))
        for file in RELEASED_INDEX.iterdir():  # They are stored with no dot, since copies of the checkout drop those.
            shutil.copy(file, root / f".{file.name}")
        return tree(root, dict.fromkeys(more, "a cat"))

    plain = Dataset(copy("plain"))
    assert plain.column("label").tolist() == [0, 0, 1, 1] and len(Dataset(tmp_path / "plain")) == 4 and not scans
    with pytest.warns(UserWarning, match="without the captions"):
        captioned = Dataset(copy("captioned", "cat/1.txt"))
    assert [sample["txt"] for sample in captioned] == [None, "a cat", None, None]
    Loader(captioned, 2).load_state_dict(Loader(plain, 2).state_dict())
    (copy("broken") / "bee").symlink_to(tmp_path / "not mounted")
    with pytest.raises(StorageError, match="leads nowhere"):
        Dataset(tmp_path / "broken")


def test_converting_follows_the_same_rules(tmp_path, capsys):
    root = tree(tmp_path / "data", {"images/0.png": None, "images/0.txt": "\ufeffé", "masks/0.png": None})
    command = ["convert", str(root), str(tmp_path / "out"), "--quiet"]
    assert main(command) == 2 and "do not look like classes" in capsys.readouterr().err
    assert main([*command, "--classes", "masks", "images"]) == 0
    assert [(sample["label"], sample["txt"]) for sample in Dataset(tmp_path / "out")] == [(1, "é"), (0, None)]


@pytest.mark.filterwarnings("ignore")
def test_no_result_depends_on_an_index(tmp_path, monkeypatch):
    def outcome(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        try:
            return [{**sample, "image": sample["image"].tobytes()} for sample in Dataset(root)]
        except Exception as error:
            return repr(error)

    monkeypatch.setattr("pyloader.formats.media_tree.settle", lambda status: None)
    draw, root = random.Random(0), tree(tmp_path / "data", ["cat/0.png", "dog/0.png"])
    names = [*each("cat dog", "1.png 0.txt 1.txt metadata.csv"), "masks/0.png", "2.png", "metadata.csv"]
    outcomes = [None]
    for step in range(40):
        was_refused = isinstance(outcomes[-1], str)
        name = draw.choice([name for name in names if not was_refused or (root / name).exists()])
        path, folder = root / name, (root / name).parent
        stamp = folder.exists() and folder.stat().st_mtime_ns
        if path.exists() and (was_refused or draw.random() < 0.5):
            path.unlink()
        else:
            text = f"file_name,n\n{'cat/' * (folder == root)}{draw.choice('0001')}.png,{step}\n"
            tree(root, {name: None if path.suffix == ".png" else text})
            os.utime(path, (step, step))  # These times stand in for the wait until the clock has moved on.
        if folder.stat().st_mtime_ns != stamp:
            os.utime(folder, (step, step))
        outcomes.append(outcome("kept"))
        assert outcomes[-1] == outcome(f"empty-{step}")
    assert 5 < sum(isinstance(one, list) for one in outcomes) < 38


@pytest.mark.parametrize(
    "mode, size, are_classes", [("L", 4, False), ("P", 4, False), ("RGB", 4, True), ("L", 5, True)]
)
def test_numbered_masks_under_neutral_names(tmp_path, mode, size, are_classes):
    photo, other = (encoded(PIL.Image.new(*how), "PNG") for how in [("RGB", (4, 4)), (mode, (size, size))])
    root = tree(tmp_path / "data", dict.fromkeys(each("a"), photo) | dict.fromkeys(each("b"), other))
    if are_classes:
        assert Dataset(root).classes == ["a", "b"]
        return
    with pytest.raises(UsageError, match="do not look like classes") as refusal:
        Dataset(root)
    assert [row["b"].mode for row in Dataset(root, files=advised(refusal, "files"))] == [mode] * 3
    assert len(Dataset(root, classes=advised(refusal, "classes"))) == 6


@pytest.mark.parametrize("name", ["images", "JPEGImages"])
def test_a_lone_folder_of_images_gives_no_label(tmp_path, name):
    root = tree(tmp_path / "data", each(f"train/cat train/dog test/{name}"))
    unlabelled, named = Dataset(root, split="test"), Dataset(root / "test", classes=[name])
    assert list(unlabelled[0]) == list(convert(root / "test")[0][0]) == ["image"] and len(unlabelled) == 3
    assert named.column("label").tolist() == [0] * 3
    Loader(unlabelled, 2).load_state_dict(Loader(named, 2).state_dict())


def test_numbered_classes_of_different_modes_and_counts(tmp_path):
    colour, grey = (encoded(PIL.Image.new(mode, (4, 4)), "PNG") for mode in ("RGB", "L"))
    ill, well = ([f"{name}/{n:02}.png" for n in range(count)] for name, count in [("ill", 9), ("well", 20)])
    root = tree(tmp_path / "data", dict.fromkeys(ill, colour) | dict.fromkeys(well, grey))
    assert Dataset(root).classes == ["ill", "well"]
