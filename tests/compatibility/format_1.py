"""The samples in the folder format-1, and how it was written. That folder is what users have: never write it again."""

import datetime
import decimal
import json
import pathlib
import uuid

import numpy as np
import PIL.Image
import torch

import pyloader

FOLDER = pathlib.Path(__file__).with_name("format-1")
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
COUNT = 24


def sample(i):
    return {
        "id": i,
        "numbers": (i / 3, i % 2 == 0, complex(i, -1), 2**63 - 1 - i),
        "scalars": {name: np.dtype(name).type(i) for name in DTYPES.split()},
        "text": "é\0😀"[: i % 4],
        "bytes": bytes(range(i % 3)),
        "fixed": np.full((2, 2), i, np.int16),
        "bits": np.arange(3) < i % 4,
        "ragged": np.full((i % 3, 2), i, np.float32),
        "any": np.full((1, 2, 1)[: 1 + i % 3], i, np.uint8),
        "tensor": torch.full((2,), i, dtype=torch.bfloat16),
        "tokens": [i] * (i % 5),
        "nested": [{"words": ["a"] * (i % 2)}] * (i % 3),
        "map": pyloader.Dict({f"k{i}": 0.5}),
        "optional": None if i % 2 else f"s{i}",
        "nothing": None,
        "image": PIL.Image.new("RGB", (2, 1), (i, 0, 255)),
        "encoded": (
            datetime.datetime(2024, 2, 29, i, tzinfo=datetime.timezone.utc),
            datetime.date(2024, 1, 1 + i),
            datetime.time(i),
            datetime.timedelta(i, microseconds=1),
            decimal.Decimal(i) / 8,
            uuid.UUID(int=i),
            pathlib.Path(f"a/{i}"),
            np.datetime64(i, "ns"),
            np.array(["a", str(i)]),
        ),
    }


def loaders(batch_size, **options):
    """By name. The plain dataset's last chunk was appended."""
    plain, zstd, lz4 = (pyloader.Dataset(FOLDER / name) for name in ("plain", "zstd", "lz4"))
    sources = {
        "full": (plain, {}),
        "windowed": (zstd, {"lanes": 2}),
        "mix": (pyloader.mix([plain, plain], [1, 3], length=30), {}),
        "pack": (pyloader.pack(lz4, "tokens", 4, separator=-1), {"lanes": 2}),
    }
    options |= {"shuffle": True, "index_key": "index", "device": "cpu"}
    return {name: pyloader.Loader(source, batch_size, **own, **options) for name, (source, own) in sources.items()}


def trace(batches):
    return [[i, t] for batch in batches for i, t in zip(batch["index"].tolist(), batch["tokens"].tolist(), strict=True)]


if __name__ == "__main__":
    for mode, numbers in (("create", range(16)), ("append", range(16, COUNT))):
        with pyloader.Writer(FOLDER / "plain", mode=mode) as writer:
            for i in numbers:
                writer.write(sample(i))
    for compression in ("zstd", "lz4"):
        with pyloader.Writer(FOLDER / compression, compression=compression, chunk_bytes=200) as writer:
            for i in range(COUNT):
                writer.write({"id": i, "tokens": sample(i)["tokens"]})
    resumes = {}
    for name, loader in loaders(5, seed=7).items():
        loader.set_epoch(2)
        next(loop := iter(loader))
        resumes[name] = {"state": loader.state_dict(), "rest": trace(loop), "next epoch": trace(loader)}
    (FOLDER / "resumes.json").write_text(
        "{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in resumes.items()) + "\n}\n"
    )
