"""Files as people keep them open in one call, load natively, resume on other ranks, and name each prediction."""

import itertools
import json

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from pyloader import Dataset, Image, Loader
from pyloader import transforms as T

from pictures import encoded

COUNT = 23
NUMBERS = range(COUNT)


def photo(n):
    """A JPEG whose grey tells its number."""
    return encoded(PIL.Image.new("RGB", (20 + n, 24), (10 * n,) * 3))


def numbers_of(images):
    return (images.float().mean((1, 2, 3)) / 10).round().int().tolist()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


# Each gives its dataset, and for each field what the row of a number has.


def kaggle(folder):
    save(folder, {f"train_images/{n:04}.jpg": photo(n) for n in NUMBERS})
    save(folder, {"train.csv": "id,label\r\n" + "".join(f"{n:04},{n % 5}\r\n" for n in reversed(NUMBERS))})
    dataset = Dataset(folder / "train.csv", files={"image": "train_images/{id}.jpg"})
    return dataset, {"label": lambda n: n % 5, "__key__": "train_images/{:04}.jpg".format}


def voc(folder):
    for n in NUMBERS:
        mask = PIL.Image.new("P", (20 + n, 24), n)
        mask.putpalette(bytes(range(256)) * 3)
        save(folder, {f"images/2007_{n}.jpg": photo(n), f"masks/2007_{n}.png": encoded(mask, "PNG")})
    dataset = Dataset(folder, files={"image": "images/{key}.jpg", "mask": "masks/{key}.png"})
    return dataset, {"mask": lambda n: [[n] * 8] * 8, "__key__": "2007_{}".format}


def captions(folder):
    for n in NUMBERS:
        save(folder, {f"{n}.jpg": photo(n), f"{n}.txt": f"café {n}"})
    return Dataset(folder), {"txt": "café {}".format, "__key__": "{}.jpg".format}


def hugging_face(folder):
    lines = (json.dumps({"file_name": f"{n}.jpg", "text": f"photo {n}"}) for n in reversed(NUMBERS))
    save(folder, {f"train/{n}.jpg": photo(n) for n in NUMBERS} | {"train/metadata.jsonl": "\n".join(lines)})
    return Dataset(folder / "train"), {"text": "photo {}".format, "__key__": "{}.jpg".format}


def parquet(folder):
    """Its rows come from no files, and have their names in a column, as img2dataset writes them."""
    for part in range(2):
        rows = [{"image": photo(n), "key": f"{n:09}"} for n in NUMBERS[part::2]]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{part}.parquet", row_group_size=5)
    return Dataset(folder / "*.parquet", types={"image": Image()}), {"key": "{:09}".format}


@pytest.mark.parametrize("layout", [kaggle, voc, captions, hugging_face, parquet])
def test_it_trains_resumes_and_predicts(tmp_path, layout):
    dataset, fields = layout(tmp_path)
    steps = {"image": T.RandomResizedCrop(8)} | ({"mask": T.Mask(of="image")} if "mask" in fields else {})

    def ranks(world_size, batch_size, **options):
        options |= {"columns": ["image", *fields], "transforms": steps, "mask_key": "real", "device": "cpu"}
        return [Loader(dataset, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]

    def rows_of(batches):
        """The number that each real image shows, and its row's other fields."""
        for batch in batches:
            columns = (batch[name].tolist() if torch.is_tensor(batch[name]) else batch[name] for name in fields)
            yield from itertools.compress(zip(numbers_of(batch["image"]), *columns, strict=True), batch["real"])

    expected = [(n, *(value(n) for value in fields.values())) for n in NUMBERS]
    before, after = ranks(2, 3, shuffle=True), ranks(3, 2, shuffle=True)
    assert "python" not in before[0].describe()
    trained = [row for loader in before for row in rows_of(itertools.islice(loader, 2))]
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
        trained += rows_of(loader)
    assert sorted(trained) == expected != trained
    assert sorted(row for loader in ranks(2, 4) for row in rows_of(loader)) == expected
