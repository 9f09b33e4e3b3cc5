"""Captions and metadata files as fields of an image folder."""

import json
import pickle
import re

import PIL.Image
import PIL.ImageOps
import pytest
from image_trees import advised, own_cache, scans, tree  # noqa: F401
from shards import plain

from pyloader import CorruptDataError, Dataset, Loader, UsageError
from pyloader.cli import main
from pyloader.transforms import CenterCrop, Decode

from conversion import convert
from pictures import PHOTOS, encoded, load, opened, pixels


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def fields(dataset):
    return [{name: value for name, value in sample.items() if name != "image"} for sample in dataset]


@pytest.mark.parametrize("folders", [("", ""), ("cat/", "dog/more/")])
def test_captions_are_a_field_and_change_no_row(tmp_path, folders):
    a, b = folders
    root = tree(tmp_path / "data", [f"{a}0.jpg", f"{a}1.v2.png", f"{b}2.png", f"{b}3.png"])
    before = Dataset(root)
    tree(root, {f"{a}0.txt": "\ufeffé\n", f"{a}1.v2.TXT": "", f"{b}3.png.txt": "three"})
    after = pickle.loads(pickle.dumps(Dataset(root)))
    assert [sample.pop("txt") for sample in list(after)] == ["é\n", "", None, "three"]
    assert plain(Dataset(root, columns=list(before.schema))) == plain(before) and after.identity == before.identity
    (batch,) = Loader(after, 4, transforms={"image": CenterCrop(4)}, device="cpu")
    assert batch["txt"] == ["é\n", "", None, "three"]
    assert main(["convert", str(root), str(tmp_path / "out"), "--quiet"]) == 0
    assert plain(Dataset(tmp_path / "out")) == plain(after)


@pytest.mark.filterwarnings("ignore:.*is not used")
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_caption_is_never_stale(tmp_path, scans, is_saved):  # noqa: F811
    root = tree(tmp_path / "data", {"0.png": None, "0.txt": "old", "1.png": None})
    assert not is_saved or main(["index", str(root)]) == 0
    assert fields(Dataset(root)) == [{"txt": "old"}, {"txt": None}]
    (root / "0.txt").write_text("new")
    assert fields(Dataset(root)) == [{"txt": "new"}, {"txt": None}] and len(scans) == 1
    (root / "0.txt").rename(root / "1.txt")
    assert fields(Dataset(root)) == [{"txt": None}, {"txt": "new"}]
    (root / "1.txt").unlink()
    assert fields(Dataset(root)) == [{}, {}]


def test_a_caption_that_is_not_utf_8_is_a_bad_sample(tmp_path):
    root = tree(tmp_path / "data", {"0.png": None, "0.txt": "café", "1.png": None, "1.txt": "café".encode("latin-1")})
    with pytest.raises(CorruptDataError, match=r"1\.txt"):
        Dataset(root)[1]
    (batch,) = Loader(root, 2, transforms={"image": CenterCrop(4)}, on_error="skip", mask_key="real", device="cpu")
    assert batch["real"].tolist() == [True, False] and len(list(Dataset(root, columns=["image"]))) == 2


ROWS = [
    {"file_name": "b/2.png", "text": 'say "é", twice', "score": 0.5},
    {"file_name": "./a/0.png", "text": "zero", "score": 1.5},
    {"file_name": "a/1.png", "text": "one", "score": 2.5},
]
CSV = 'file_name,text,score\r\nb/2.png,"say ""é"", twice",0.5\r\n./a/0.png,zero,1.5\r\na/1.png,one,2.5\r\n'
NESTED = lines({"file_name": "1.png", "objects": {"box": [[1, 2]]}}, {"file_name": "0.png", "objects": {"box": []}})


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": lines(*ROWS)},
        {"metadata.csv": CSV},
        {"a/metadata.jsonl": NESTED, "b/metadata.jsonl": lines({"file_name": "2.png", "objects": {"box": [[3, 4]]}})},
    ],
    ids=lambda files: next(iter(files)),
)
def test_metadata_gives_the_rows_of_hugging_face(tmp_path, monkeypatch, files):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    root = tree(tmp_path / "data", ["a/0.png", "a/1.png", "b/2.png"])
    before = Dataset(root)
    tree(root, files)
    theirs = datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir=str(tmp_path / "theirs"))["train"]
    in_order = sorted(theirs, key=lambda sample: sample["image"].filename)
    assert plain(Dataset(root)) == plain(
        {**one, "label": label} for one, label in zip(in_order, [0, 0, 1], strict=True)
    )
    assert Dataset(root).identity == before.identity


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_metadata_as_people_save_it(tmp_path, name, encoding):
    text = (
        "file_name,text\nimages\\0.png,café\n" if "csv" in name else '{"file_name": "images\\\\0.png", "text": "café"}'
    )
    root = tree(tmp_path / "data", {"images/0.png": None, "images/1.png": None, name: text.encode(encoding)})
    assert fields(Dataset(root)) == [{"text": "café"}, {"text": None}]


@pytest.mark.filterwarnings("ignore:.*is not used")
@pytest.mark.parametrize("is_saved", [False, True])
def test_metadata_is_never_stale(tmp_path, scans, is_saved):  # noqa: F811
    root = tree(tmp_path / "data", {"0.png": None, "metadata.csv": "file_name,n\n0.png,1\n"})
    assert not is_saved or main(["index", str(root)]) == 0
    assert fields(Dataset(root)) == [{"n": 1}]
    (root / "metadata.csv").touch()
    assert fields(Dataset(root)) == [{"n": 1}] and len(scans) == 1
    (root / "metadata.csv").write_text("file_name,n\n0.png,2\n")
    assert fields(Dataset(root)) == [{"n": 2}]
    (root / "metadata.csv").unlink()
    assert fields(Dataset(root)) == [{}]
    tree(root, {"metadata.jsonl": lines({"file_name": "0.png", "m": 3})})
    assert fields(Dataset(root)) == [{"m": 3}]


@pytest.mark.parametrize(
    "rows, message",
    [
        ([{"file_name": "0.png"}, {"file_name": "gone.png"}], "names 'gone.png', which is no image"),
        ([{"file_name": "../0.png"}], "which is no image"),
        ([{"file_name": "0.png", "text": "a"}, {"file_name": "0.png", "text": "b"}], "a second row"),
        ([{"file_name": "0.png", "mask_file_name": "1.png"}], "several images for a row"),
        ([{"input_file_name": "0.png", "output_file_name": "1.png"}], "several images for a row"),
        ([{"file_names": ["0.png", "1.png"]}], "several images for a row"),
    ],
)
def test_metadata_that_does_not_fit_is_refused_with_calls_that_work(tmp_path, rows, message):
    root = tree(tmp_path / "data", {"0.png": None, "1.png": None, "metadata.jsonl": lines(*rows)})
    for _ in range(2):
        with pytest.raises(UsageError, match=rf"metadata\.jsonl .*{re.escape(message)}") as refusal:
            Dataset(root)
        assert len(Dataset(root, columns=advised(refusal, "columns"))) == 2
    files = advised(refusal, "files")
    own_rows = Dataset(root / "metadata.jsonl", files=files)
    assert len(own_rows) == len(rows) and len(files) == sum("file_name" in column for column in rows[0])


@pytest.mark.parametrize(
    "files, message",
    [
        ({"metadata.jsonl": '{"file_name": "0.png"}\n{"file'}, "line 2"),
        ({"metadata.jsonl": "7\n"}, "line 1: this is not an object"),
        ({"metadata.csv": "name,n\n0.png,1\n"}, "has no column file_name"),
        ({"metadata.csv": "file_name,txt\n0.png,a\n", "0.txt": "b"}, "has a column 'txt'"),
        ({"metadata.csv": "file_name\n0.png\n", "metadata.jsonl": ""}, "has both"),
    ],
)
def test_metadata_that_cannot_be_used(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        Dataset(tree(tmp_path / "data", {"0.png": None, **files}))


def test_other_file_names_and_other_metadata_stay_what_they_are(tmp_path):
    row = {"file_name": "cat/0.png", "original_file_name": "IMG_7.png"}
    root = tree(tmp_path / "data", {"cat/0.png": None, "dog/0.png": None, "metadata.jsonl": lines(row)})
    assert Dataset(root)[0]["original_file_name"] == "IMG_7.png"
    for stray in ({"metadata.jsonl": lines({"camera": "old"})}, {"metadata.jsonl": "{", "metadata.csv": "1,2\n3,4\n"}):
        assert fields(Dataset(tree(root, stray))) == [{"label": 0}, {"label": 1}]


def test_labels_in_the_metadata(tmp_path):
    def labelled(name, **labels):
        rows = [{"file_name": f"{folder}/0.png", "label": label} for folder, label in labels.items()]
        return tree(tmp_path / name, {**{row["file_name"]: None for row in rows}, "metadata.jsonl": lines(*rows)})

    assert fields(Dataset(labelled("one folder", images="cat"))) == [{"label": "cat"}]
    agreeing = Dataset(labelled("agreeing", cat="cat", dog="dog"))
    assert fields(agreeing) == [{"label": 0}, {"label": 1}] and agreeing.classes == ["cat", "dog"]
    root = labelled("differing", a=1, b=0)
    for columns in (None, ["image", "label"]):
        with pytest.raises(UsageError, match="the label 1, which is not its subfolder's") as refusal:
            Dataset(root, columns=columns)
    assert Dataset(root / "metadata.jsonl", files=advised(refusal, "files")).column("label").tolist() == [1, 0]
    assert Dataset(root, classes=advised(refusal, "classes")).column("label").tolist() == [0, 1]
    tree(root, {"metadata.jsonl": lines({"file_name": "gone.png", "label": 1})})
    with pytest.raises(UsageError, match="which is no image"):
        Dataset(root, columns=["image", "label"])


def test_metadata_of_splits(tmp_path):
    own = {f"{split}/metadata.csv": f"file_name,text\n0.png,{split}\n" for split in ("train", "test")}
    root = tree(tmp_path / "data", {"train/0.png": None, "test/0.png": None, "metadata.csv": "camera\nold\n", **own})
    assert fields(Dataset(root, split="test")) == [{"text": "test"}]
    tree(root, {"metadata.csv": "file_name,n\ntrain/0.png,1\ntest/0.png,2\n"})
    with pytest.raises(UsageError, match="describes all splits") as refusal:
        Dataset(root, split="test")
    assert Dataset(root / "metadata.csv", files=advised(refusal, "files"))[1]["n"] == 2


@pytest.mark.parametrize("metadata", ["file_name,n\na/0.jpg,1\n", "camera\nold\n", "raw_file_name\nx.cr2\n", ""])
def test_images_follow_their_exif_in_the_layout_of_hugging_face(tmp_path, metadata):
    (exif := PIL.Image.Exif())[0x0112] = 6
    photo = encoded(PHOTOS[0].resize((12, 8)), exif=exif)
    files = {"a/0.jpg": photo, "a/0.txt": "A", "b/1.jpg": photo} | ({"metadata.csv": metadata} if metadata else {})
    root, stored = tree(tmp_path / "data", files), opened(photo)
    expected = PIL.ImageOps.exif_transpose(stored) if metadata.startswith("file_name") else stored
    whole, converted = pickle.loads(pickle.dumps(Dataset(root))), convert(root)[0]
    assert fields(converted) == fields(whole)
    for dataset in (whole, Dataset(root, columns=["image", "__key__"]), converted):
        assert dataset[1]["image"].tobytes() == expected.tobytes() and load(dataset)[1].equal(pixels(expected))
        assert load(dataset, Decode(exif=False))[1].equal(pixels(stored))


def test_converting_decodes_no_png_to_find_its_exif(tmp_path, monkeypatch):
    (exif := PIL.Image.Exif())[0x0112] = 6
    photo, decoded = PHOTOS[0].resize((12, 8)), []
    files = {"0.png": encoded(photo, "PNG"), "1.png": encoded(photo, "PNG", exif=exif)}
    root = tree(tmp_path / "data", files | {"metadata.csv": "file_name,n\n0.png,1\n"})
    with monkeypatch.context() as patch:
        patch.setattr("PIL.PngImagePlugin.PngImageFile.load_prepare", lambda image: decoded.append(image))
        converted = convert(root)[0]
    assert not decoded and [sample["image"].size for sample in converted] == [(12, 8), (8, 12)]
