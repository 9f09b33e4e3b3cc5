"""Hugging Face's Audio and Video, in its datasets and in their files."""

import datasets
import pytest
import torch

from pyloader import Audio, Budget, Dataset, Loader
from pyloader.transforms import DecodeAudio, Pad, UniformFrames

import recordings


def theirs(feature, values):
    rows = datasets.Dataset.from_dict({"id": range(len(values)), "x": values})
    return rows.cast_column("x", feature)


def stored(path):
    return {"bytes": path.read_bytes(), "path": path.name}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "feature, make, name, step",
    [
        (datasets.Audio(), recordings.audio, "a.flac", DecodeAudio(1000)),
        (datasets.Video(), recordings.video, "a.mp4", UniformFrames(2)),
    ],
)
def test_steps_decode_them_natively(tmp_path, feature, make, name, step):
    file = make(tmp_path / name)
    rows = theirs(feature, [stored(file)] * 2)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "arrow")
    theirs(feature, [None, stored(file)]).to_parquet(tmp_path / "null.parquet")
    linked = theirs(feature, [{"bytes": None, "path": str(file)}, stored(file)])
    expected = recordings.decoded(file, step)[0]
    for source in (rows, linked, tmp_path / "a.parquet", tmp_path / "arrow", tmp_path / "null.parquet"):
        loader = Loader(source, 2, transforms={"x": step}, on_error="skip", device="cpu")
        (batch,) = loader
        assert torch.equal(batch["x"][0], expected) and len(loader.skipped) == ("null" in str(source)[-12:])


def test_a_budget_counts_their_seconds(tmp_path):
    rows = theirs(datasets.Audio(), [stored(recordings.audio(tmp_path / "a.wav", seconds=1))] * 4)
    rows.to_parquet(tmp_path / "a.parquet")
    for source in (rows, tmp_path / "a.parquet"):
        loader = Loader(source, Budget("x", 2), transforms={"x": [DecodeAudio(1000), Pad(0)]}, device="cpu")
        assert [batch["x"].shape for batch in loader] == [(2, 1000)] * 2


@pytest.mark.parametrize("kind", [datasets.Audio, datasets.Video])
def test_without_such_a_step_the_library_decodes_them(kind, monkeypatch):
    monkeypatch.setattr(kind, "decode_example", lambda _, value, token_per_repo_id=None: range(len(value["bytes"])))
    rows = theirs(kind(), [{"bytes": b"abc", "path": None}] * 2)
    for steps in (None, {"id": abs}):
        (batch,) = Loader(rows, 2, transforms=steps, device="cpu")
        assert (batch["id"].tolist(), batch["x"]) == ([0, 1], [range(3)] * 2)


def test_files_keep_their_fields_and_their_identity(tmp_path):
    rows = theirs(datasets.Audio(), [value := {"bytes": b"abc", "path": "a.wav"}])
    rows.save_to_disk(tmp_path)
    assert (Dataset(tmp_path)[0]["x"], Dataset(tmp_path).identity) == (value, "6c7d88e5fbf5290610d05422fec12288")
    assert (Dataset(rows)[0]["x"], Dataset(rows).schema.root.fields["x"]) == (b"abc", Audio())
