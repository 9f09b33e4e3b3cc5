"""Folders of videos and of audio. Opening decodes nothing, so most files here hold only their own names."""

import re

import pytest
from image_trees import keys, own_cache, scans, tree  # noqa: F401

from pyloader import Audio, Dataset, DatasetNotFoundError, Loader, UsageError, Video
from pyloader.cli import main
from pyloader.transforms import DecodeAudio, UniformFrames

import recordings


def folder(root, names, **contents):
    files = {name: None if name.endswith(".png") else name for name in names.split()}
    return tree(root / "data", files | contents)


def advised(root, **options):
    """The datasets that the calls in a refusal open."""
    with pytest.raises((UsageError, DatasetNotFoundError)) as refusal:
        Dataset(root, **options)
    return [eval(call) for call in re.findall(r": (Dataset\(.*[}'\]]\))", str(refusal.value))]


@pytest.mark.parametrize(
    "kind, make, names, step, shape",
    [
        (Video(), recordings.video, ["b/0.mp4", "a/0.MKV"], UniformFrames(2), (2, 3, 48, 64)),
        (Audio(), recordings.audio, ["b/0.wav", "a/0.flac"], DecodeAudio(1000), (3000,)),
    ],
)
def test_classes_are_decoded_converted_and_indexed(tmp_path, monkeypatch, scans, kind, make, names, step, shape):  # noqa: F811
    root, field = folder(tmp_path, "a/0.json logo.png"), kind.type_name
    (root / "b").mkdir()
    second, first = (make(root / name).read_bytes() for name in names)
    assert main(["convert", str(root), str(tmp_path / "ours")]) == main(["index", str(root)]) == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    for dataset in (Dataset(root), Dataset(tmp_path / "ours")):
        assert dataset.schema.root.fields[field] == kind and dataset.classes == ["a", "b"]
        assert dataset[:] == [{field: first, "label": 0}, {field: second, "label": 1}]
    assert len(scans) == 1
    monkeypatch.undo()
    (batch,) = Loader(tmp_path / "ours", 2, transforms={field: step}, device="cpu")
    assert [row.shape for row in batch[field]] == [shape] * 2


def test_a_folder_is_decoded_where_it_lies(tmp_path):
    recordings.audio(folder(tmp_path, "README.md") / "0.wav")
    (batch,) = Loader(tmp_path / "data", 1, transforms={"audio": DecodeAudio(1000)}, device="cpu")
    assert batch["audio"][0].shape == (3000,)


@pytest.mark.parametrize(
    "names, options, fields, read",
    [
        ("0.wav 1.mp3 README.md", {}, "audio", "0.wav 1.mp3"),
        ("0.mp4 0.txt", {}, "video txt", "0.mp4"),
        ("clips/0.mp4", {}, "video", "clips/0.mp4"),
        ("train/a/0.avi train/b/0.avi val/b/1.avi val.csv", {"split": "train"}, "video label", "a/0.avi b/0.avi"),
        ("train/a/0.avi train/b/0.avi train.csv", {"split": "train"}, "video label", "a/0.avi b/0.avi"),
        ("all/train/0.wav all/test/1.wav", {"split": "test"}, "audio", "1.wav"),
        ("train_clips/0.wav test_clips/1.wav", {"split": "test"}, "audio", "1.wav"),
        ("0.wav x.json", {"classes": []}, "audio", "0.wav"),
        ("0.wav 0.mp4 0.png", {"types": {"video": Video()}}, "video", "0.mp4"),
        ("a/0.png b/0.png a/0.mp4 a/1.mp4 b/0.mp4", {}, "image label", "a/0.png b/0.png"),
        ("a/0.png b/0.png a/1.mp4 b/0.mp4", {"classes": ["a", "b"]}, "image label", "a/0.png b/0.png"),
        ("a/0.png b/0.png a/1.mp4 b/0.mp4", {"types": {"video": Video()}}, "video label", "a/1.mp4 b/0.mp4"),
    ],
)
def test_layouts(tmp_path, names, options, fields, read):
    root = folder(tmp_path, names)
    assert list(Dataset(root, **options).schema) == fields.split()
    assert [row["__key__"] for row in Dataset(root, columns=["__key__"], **options)] == read.split()


def test_a_stray_video_does_not_change_a_folder_of_images(tmp_path):
    identity = Dataset(folder(tmp_path, "a/0.png b/0.png")).identity
    assert Dataset(folder(tmp_path, "a/0.mp4 a/1.mp4 b/0.wav 0.mp4")).identity == identity


def test_metadata(tmp_path):
    root = folder(tmp_path, "0.wav 1.wav", **{"metadata.csv": "file_name,said\n1.wav,no\n0.wav,yes\n"})
    assert main(["convert", str(root), str(tmp_path / "ours")]) == 0
    rows = [{"audio": b"0.wav", "said": "yes"}, {"audio": b"1.wav", "said": "no"}]
    assert Dataset(root)[:] == Dataset(tmp_path / "ours")[:] == rows


@pytest.mark.parametrize(
    "names, readings",
    [
        ("a/0.mp4 b/0.mp4 a/0.wav", ["video label", "audio label"]),
        ("a/0.wav b/0.wav a/cover.png", ["image", "audio label"]),
        ("0.mp4 0.wav", ["video", "audio", "mp4 wav"]),
    ],
)
def test_a_mixture_is_refused_with_calls_that_work(tmp_path, names, readings):
    assert [" ".join(one.schema) for one in advised(folder(tmp_path, names))] == readings


def test_commands_pick_from_a_mixture(tmp_path):
    root, output = str(folder(tmp_path, "a/0.mp4 b/0.mp4 a/0.wav")), str(tmp_path / "ours")
    assert main(["convert", root, output]) == main(["index", root]) == 2
    assert main(["convert", root, output, "--format", "videos"]) == main(["index", root, "--only", "video"]) == 0
    assert main(["inspect", root, "--types", "video=video"]) == 0 and len(Dataset(output)) == 2


def test_a_table_beside_recordings_is_not_passed_over(tmp_path):
    root = folder(tmp_path, "a/0.wav b/1.wav", **{"rows.csv": "COLUMN\n0\n"})
    *_, by_rows, by_classes = advised(root)
    assert by_rows[0]["audio"] == b"a/0.wav" and by_classes.classes == ["a", "b"]
    inner = folder(tmp_path / "split", "all/a/0.wav all/a/1.wav", **{"all/train.csv": "n\n7\n"})
    assert Dataset(inner, split="train")[:] == [{"n": 7}]


def test_splits_are_not_classes(tmp_path):
    with pytest.raises(UsageError, match="holds splits, and not classes"):
        Dataset(folder(tmp_path, "train/a/0.mp4 test/a/0.mp4"))


def test_files_that_templates_name_stay_bytes(tmp_path):
    names = "0.wav 1.flac 2.mp3 3.aiff"
    rows = folder(tmp_path, names, **{"rows.csv": "\n".join(["path", *names.split()])}) / "rows.csv"
    keyed = folder(tmp_path / "keyed", names)
    for dataset in (Dataset(rows, files={"audio": "{path}"}), Dataset(keyed, files={"audio": "{key}.*"})):
        assert dataset.lengths("audio").tolist() == [5, 6, 5, 6] and dataset[3]["audio"] == b"3.aiff"
    assert Dataset(folder(tmp_path / "both", "0.png 0.mp4"), files={"x": "{key}.*"})[0]["x"].format == "PNG"
