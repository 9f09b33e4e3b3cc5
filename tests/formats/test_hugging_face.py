import pickle

import datasets
import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import CorruptDataError, Dataset, Loader, Ragged, StateError, UsageError, pack
from pyloader.cli import main
from pyloader.transforms import CenterCrop

from support import assert_same, ids_of


@pytest.fixture
def rows():
    return datasets.Dataset.from_dict({"id": range(2500), "tokens": [[i] * (i % 4) for i in range(2500)]})


def forbid_python(monkeypatch):
    monkeypatch.setattr(datasets.Dataset, "_getitem", None)


def test_its_rows_come_in_its_order(rows, tmp_path, monkeypatch):
    rows.map(lambda row: {"text": str(row["id"])}).save_to_disk(tmp_path, num_shards=2)
    stored = datasets.load_from_disk(tmp_path)
    views = [
        stored,
        stored.shuffle(seed=1).select(range(100, 900, 3)),
        stored.select(range(990, 1300)),
        stored.select([5, 5, 0]),
        stored.filter(lambda row: row["id"] % 7 == 1).sort("text").rename_column("text", "name"),
        datasets.concatenate_datasets([stored.shuffle(seed=2), stored]),
    ]
    expected = [list(view) for view in views]
    forbid_python(monkeypatch)
    for view, samples in zip(views, expected, strict=True):
        batches = list(loader := Loader(view, 64, device="cpu"))
        assert ids_of(batches) == [sample["id"] for sample in samples] and loader.dataset is view
        assert [row for batch in batches for row in batch["tokens"].tolist()] == [s["tokens"] for s in samples]
        assert pickle.loads(pickle.dumps(Dataset(view)))[:] == samples
    assert Dataset(tmp_path)[:] == expected[0]  # Though filter has left its cache in the folder.


def test_states(rows, tmp_path):
    rows.shuffle(seed=1).save_to_disk(tmp_path)
    loader, moved = (
        Loader(one, 100, shuffle=True) for one in (rows.shuffle(seed=1), datasets.load_from_disk(tmp_path))
    )
    taken = next(iter(loader))
    for state in (loader.state_dict(), {**loader.state_dict(), "dataset": ""}):
        moved.load_state_dict(state)
        assert sorted(ids_of([taken, *moved])) == list(range(2500))
    with pytest.raises(StateError):
        Loader(rows.shuffle(seed=2), 100, shuffle=True).load_state_dict(loader.state_dict())


def test_images_as_bytes_and_as_paths(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
    for number, one in enumerate(pixels):
        PIL.Image.fromarray(one).save(tmp_path / f"{number}.png")
    images = [str(tmp_path / f"{n}.png") if n % 2 else PIL.Image.fromarray(pixels[n]) for n in range(6)]
    features = {
        "image": datasets.Image(),
        "views": datasets.List(datasets.Image()),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((8, 3), "uint8"),
    }
    columns = {"image": images, "views": [[one] for one in images], "label": [0, 1] * 3, "grid": pixels[:, 0]}
    source = datasets.Dataset.from_dict(columns, datasets.Features(features))
    source.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").to_parquet(tmp_path / "a.parquet")
    assert main(["convert", str(tmp_path / "a.parquet"), str(tmp_path / "ours"), "--quiet"]) == 0
    forbid_python(monkeypatch)
    for one in (source, tmp_path / "saved", tmp_path / "a.parquet", tmp_path / "ours"):
        (batch,) = Loader(one, 6, transforms={"image": CenterCrop(8)}, device="cpu")
        assert batch["image"].permute(0, 2, 3, 1).tolist() == pixels.tolist()
        assert batch["grid"].tolist() == pixels[:, 0].tolist() and Dataset(one).classes == ["cat", "dog"]
        assert [np.array(sample["views"][0]).tolist() for sample in Dataset(one)] == pixels.tolist()
    (tmp_path / "3.png").unlink()
    with pytest.raises(CorruptDataError, match=r"sample 3, field image.*3.png is missing"):
        list(Loader(source, 6))


def test_what_stays_with_the_library(rows):
    transformed = rows.with_transform(lambda batch: {"id": [-i for i in batch["id"]]})
    assert ids_of(Loader(transformed, 3))[:3] == [0, -1, -2]
    with pytest.raises(UsageError, match="has a transform"):
        Dataset(transformed)
    formatted = rows.select([1, 5]).with_format("torch", columns=["tokens"])
    assert torch.equal(next(iter(Loader(formatted, 2, device="cpu")))["tokens"], torch.tensor([[1], [5]]))
    (batch,) = Loader(Dataset(formatted), 2)
    assert list(batch) == ["tokens"] and isinstance(batch["tokens"], Ragged)
    assert next(iter(Loader(rows, 2, collate_fn=list))) == [rows[0], rows[1]]
    with pytest.raises(UsageError, match="train"):
        Loader(datasets.DatasetDict(train=rows), 2)
    packed = [pack(one, "tokens", 8)[:] for one in (rows.shuffle(0), rows.shuffle(0).flatten_indices())]
    assert_same(*packed)
