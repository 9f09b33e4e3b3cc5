"""A source of every kind, each with the options that decide its batches, and a digest of what a loader gives."""

import functools
import hashlib
import io
import itertools
import pathlib

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from earlier_chunks import as_format_1
from shards import picture
from torch.utils.data import ConcatDataset, Subset

import pyloader
from pyloader import Budget, Dataset, Ragged
from pyloader import transforms as T

STORED = pathlib.Path(__file__).with_name("compatibility") / "states-1"
COUNT = 48


def stored(name="plain"):
    return Dataset(STORED / name)


def hugging_face(form=None):
    library = pytest.importorskip("datasets")
    columns = {"pair": [[i, i + 1] for i in range(COUNT)], "x": [i / 4 for i in range(COUNT)]}
    features = library.Features({"pair": library.Sequence(library.Value("int64")), "x": library.Value("float32")})
    return library.Dataset.from_dict(columns, features).with_format(form)


def table():
    colours = [["red", "green", None][i % 3] for i in range(COUNT)]
    return pa.table({"colour": colours, "x": [None if i % 5 == 0 else i / 2 for i in range(COUNT)]})


@functools.cache
def annotated(folder):
    """Images with masks and boxes. A state names a dataset's bytes, so these stay as they were when it was pinned."""
    with as_format_1(), pyloader.Writer(folder / "annotated", durable=False) as writer:
        for i in range(20):
            image = PIL.Image.open(io.BytesIO(picture(i)))
            mask = np.random.default_rng(i).integers(0, 5, (image.height, image.width), np.uint8)
            writer.write({"image": image, "mask": mask, "boxes": np.float32([[1, 1, 5, 5]] * (1 + i % 2))})
    return Dataset(folder / "annotated")


class Own(torch.utils.data.Dataset):
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        image = PIL.Image.open(io.BytesIO(picture(index)))
        return {"id": index, "noise": int(pyloader.rng().integers(1000)), "list": [index] * (index % 4), "image": image}


class Batched(torch.utils.data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        return [(np.full((40, 40), index, np.float32), str(index)) for index in indices]


class Doubled(Dataset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)["id"]


def noisy(sample):
    return {"id": sample["id"], "noise": int(pyloader.rng().integers(1000))}


def jitter(value):
    return value + int(pyloader.rng().integers(100))


def invert(image):
    return 255 - image


def noisy_batch(batch):
    return {**batch, "noise": int(pyloader.rng().integers(1000))}


def torchvisions():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    return [v2.RandomCrop(4), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def named_mix(first, second):
    return pyloader.mix({"first": first, "second": second}, {"first": 1, "second": 2}, length=30)


def on(source, **options):
    return {"source": source, **options}


def images(*steps):
    return on(stored("images"), transforms={"image": list(steps)})


CROP, FLIP = T.RandomCrop(4), T.RandomHorizontalFlip()
SCATTERED = [i * 5 % COUNT for i in range(30)]

# Each gives a Loader's arguments. It may write into the folder.
NATIVE = {
    "our format": lambda _: on(stored()),
    "zstd": lambda _: on(stored("zstd")),
    "zstd in windows": lambda _: on(stored("zstd"), order="windowed", lanes=2),
    "a path": lambda _: on(STORED / "plain", columns=["id"], index_key="index"),
    "one rank of three": lambda _: on(stored(), rank=2, world_size=3, batch_size=5, pad_last=True, mask_key="real"),
    "unshuffled": lambda _: on(stored(), shuffle=False, batch_size=7, drop_last=True),
    "Parquet": lambda _: on(STORED / "parquet"),
    "a list of Parquet files": lambda _: on(sorted(map(str, STORED.glob("parquet/*")))),
    "a list of tars": lambda _: on(sorted(STORED.glob("tars/*.tar")), columns=["__key__", "cls"]),
    "a list of .npy files": lambda _: on([STORED / "rows.npy"]),
    "token file": lambda _: on(pyloader.token_files(STORED / "tokens.bin", dtype="uint16", separator=0)),
    "table": lambda _: on(table()),
    "table with steps": lambda _: on(
        table(), transforms={"colour": T.Lookup(["red", "green", None]), "x": T.FillNull(-1, mask_key="known")}
    ),
    "Hugging Face": lambda _: on(hugging_face()),
    "select": lambda _: on(stored("zstd").select(SCATTERED)),
    "filter": lambda _: on(stored("parquet").filter(pc.field("label") != 1)),
    "split": lambda _: on(stored().split([0.75, 0.25])[0]),
    "concat": lambda _: on(pyloader.concat([stored(), stored("zstd")])),
    "Subset": lambda _: on(Subset(stored("parquet"), SCATTERED), columns=["id", "label"]),
    "ConcatDataset": lambda _: on(ConcatDataset([stored(), Subset(stored("zstd"), range(9))]), columns=["id"]),
    "weighted": lambda _: on(pyloader.weighted(stored(), by="label")),
    "mix": lambda _: on(named_mix(stored(), stored("zstd"))),
    "pack": lambda _: on(pyloader.pack(stored("zstd"), "tokens", 5, separator=0)),
    "whole pack": lambda _: on(pyloader.pack(stored(), "tokens", 7, split=False)),
    "budget": lambda _: on(
        stored(), batch_size=Budget("tokens", 16), transforms={"tokens": [T.Cast(torch.int32), T.Pad(0, mask_key="on")]}
    ),
    "function": lambda _: on(stored(), transforms={"id": jitter}, batch_transforms=noisy_batch),
    "images of any size": lambda _: images(),
    "padded images": lambda _: images(T.Pad(0, size_key="size")),
    "augmentation": lambda _: images(
        T.RandomResizedCrop(5), FLIP, T.RandAugment(), T.Normalize([0.5] * 3, [0.25] * 3), T.RandomErasing(1)
    ),
    "views": lambda _: images(FLIP, T.Views([[CROP], [T.RandomCrop(3), invert]])),
    "steps around a function": lambda _: images(FLIP, invert, CROP, T.Normalize([0.5] * 3, [0.25] * 3)),
    "torchvision": lambda _: images(*torchvisions()),
    "masks and boxes": lambda folder: on(
        annotated(folder), transforms={"image": [CROP, FLIP], "mask": T.Mask("image"), "boxes": T.Boxes("image")}
    ),
}
PER_SAMPLE = {
    "own dataset": lambda _: on(Own(), transforms={"image": [CROP, FLIP], "list": T.Pad(-1, mask_key="on")}),
    "own dataset with bad rows": lambda _: on(Own((3, 17)), columns=["id", "noise"], on_error="skip", mask_key="real"),
    "__getitems__": lambda _: on(Batched()),
    "a list": lambda _: on([(i, f"{i}.txt") for i in range(COUNT)]),
    "map": lambda _: on(stored("zstd").map(noisy), index_key="index"),
    "map of a mix": lambda _: on(named_mix(stored(), stored("zstd")).map(noisy)),
    "subclass": lambda _: on(Doubled(STORED / "plain")),
    "collate_fn": lambda _: on(stored(), collate_fn=list),
    "Hugging Face with a format": lambda _: on(hugging_face("torch")),
}
SOURCES = NATIVE | PER_SAMPLE


def loader_of(name, folder, **options):
    defaults = {"batch_size": 4, "shuffle": True, "seed": 3, "device": "cpu"}
    return pyloader.Loader(**{**defaults, **SOURCES[name](folder), **options})


def described(value):
    """All that a program can tell about a batch or a state, as plain values."""
    if isinstance(value, dict):
        return ["dict", [(key, described(one)) for key, one in value.items()]]
    if isinstance(value, list | tuple):
        return [type(value).__name__, list(map(described, value))]
    if isinstance(value, Ragged):
        return ["Ragged", described(value.values), described(value.offsets)]
    if isinstance(value, torch.Tensor):
        numbers = value.double().mul(1000).round().long() if value.is_floating_point() else value
        return [str(value.dtype), list(value.shape), numbers.tolist()]
    return [type(value).__name__, value.tolist() if isinstance(value, np.ndarray) else value]


def record(loader):
    """Each batch of an epoch and of the start of the next, with the state after it."""
    batches = itertools.chain(loader, itertools.islice(itertools.chain.from_iterable([loader]), 2))
    return [(described(batch), described(loader.state_dict())) for batch in batches]


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
