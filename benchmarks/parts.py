"""Windows of a series, patches of volumes and aspect buckets, beside DataLoader; and the opening of many windows."""

from __future__ import annotations

import argparse
import io
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms.v2 import functional

import pyloader
from benchmarks.contenders import WORKER_COUNTS, WholeBatches
from benchmarks.harness import DATA, isolated, print_machine, print_table, side_by_side, stored_once
from benchmarks.views import rate
from benchmarks.workloads import photographs
from pyloader.transforms import FitBucket, RandomPatch

HERE = DATA / "parts"
ROWS, PAST, FUTURE = 500_000, 96, 24
VOLUMES, SIDE, PATCH, PATCHES = 16, 256, 96, 512
PHOTOS, SIZES = 1536, [(192, 320), (224, 288), (256, 256), (288, 224), (320, 192)]


def best_of_workers(dataset: Any, **options: Any) -> float:
    loaders = (DataLoader(dataset, num_workers=n, persistent_workers=n > 0, **options) for n in WORKER_COUNTS)
    return max(rate(loader, 0) for loader in loaders)


def store_series(folder: Path) -> None:
    np.save(folder / "series.npy", np.random.default_rng(0).random((ROWS, 8), np.float32))


class Slices(torch.utils.data.Dataset):
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values) - PAST - FUTURE + 1

    def __getitem__(self, i: int) -> Any:
        return {"past": self.values[i : i + PAST], "future": self.values[i + PAST : i + PAST + FUTURE]}


def read_series(name: str) -> float:
    values = np.load(HERE / "series" / "series.npy")
    if name == "DataLoader":
        return best_of_workers(Slices(values), batch_size=256, shuffle=True)
    if name == "whole batches":
        runs = np.lib.stride_tricks.sliding_window_view(values, (PAST + FUTURE, 8))[:, 0]
        whole = WholeBatches(len(runs), lambda indices: torch.from_numpy(runs[indices]).split([PAST, FUTURE], 1))
        return max(rate(whole.loader(256, workers), 0) for workers in WORKER_COUNTS)
    table = pa.table({"y": pa.FixedSizeListArray.from_arrays(values.ravel(), 8)})
    samples = pyloader.windows(table, {"past": ("y", range(-PAST, 0)), "future": ("y", range(FUTURE))})
    loader = pyloader.Loader(samples, 256, shuffle=True, device="cpu")
    batch = next(iter(loader))
    start = int(np.flatnonzero((values == batch["future"][0, 0].numpy()).all(1))[0]) - PAST
    assert all(np.array_equal(batch[field][0], part) for field, part in Slices(values)[start].items())
    return rate(loader, 2)


def store_patches(folder: Path) -> None:
    for number in range(VOLUMES):
        np.save(folder / f"{number}.npy", np.random.default_rng(number).random((SIDE,) * 3, np.float32))


class Patches(torch.utils.data.Dataset):
    """The maps stay open, and collation makes the only copy."""

    def __init__(self) -> None:
        self.volumes = [torch.from_numpy(np.load(HERE / "patches" / f"{n}.npy", "c")) for n in range(VOLUMES)]

    def __len__(self) -> int:
        return PATCHES

    def __getitem__(self, i: int) -> Any:
        starts = (random.randint(0, SIDE - PATCH) for _ in range(3))
        return {"volume": self.volumes[i % VOLUMES][tuple(slice(start, start + PATCH) for start in starts)]}


class Reopened(Patches):
    """Maps a file for each sample, as a dataset of more files than a process may map has to."""

    def __getitem__(self, i: int) -> Any:
        self.volumes[i % VOLUMES] = torch.from_numpy(np.load(HERE / "patches" / f"{i % VOLUMES}.npy", "c"))
        return super().__getitem__(i)


def read_patches(name: str) -> float:
    if name != "pyloader":
        return best_of_workers(Patches() if name == "DataLoader" else Reopened(), batch_size=16, shuffle=True)
    volumes = pyloader.repeat(pyloader.Dataset(HERE / "patches", files={"volume": "{key}.npy"}), PATCHES)
    loader = pyloader.Loader(volumes, 16, shuffle=True, transforms={"volume": RandomPatch((PATCH,) * 3)}, device="cpu")
    assert next(iter(loader))["volume"].shape == (16, PATCH, PATCH, PATCH)
    return rate(loader, 2)


def store_buckets(folder: Path) -> None:
    """The photographs of `jpeg`, stretched to aspect ratios from 1:2 to 2:1 with as many pixels."""
    ratios = 2 ** np.random.default_rng(0).uniform(-1, 1, PHOTOS)
    for sample, ratio in zip(photographs(PHOTOS), ratios, strict=True):
        image = PIL.Image.open(io.BytesIO(sample["image"]))
        width = math.sqrt(image.width * image.height * ratio)
        image.resize((round(width), round(width / ratio))).save(folder / f"{sample['y']}.jpg", quality=90)


class BucketSampler:
    def __init__(self) -> None:
        self.members: dict[tuple[int, int], list[Any]] = {size: [] for size in SIZES}
        for path in (HERE / "buckets").glob("*.jpg"):
            width, height = PIL.Image.open(path).size
            nearest = min(SIZES, key=lambda size: abs(math.log(size[0] * width / size[1] / height)))
            self.members[nearest].append((str(path), nearest))

    def __iter__(self) -> Iterator[list[Any]]:
        shuffled = [random.sample(members, len(members)) for members in self.members.values()]
        batches = [members[start : start + 32] for members in shuffled for start in range(0, len(members), 32)]
        return iter(random.sample(batches, len(batches)))


class Fitted(torch.utils.data.Dataset):
    def __init__(self, on_tensors: bool) -> None:
        self.on_tensors = on_tensors

    def __len__(self) -> int:
        return PHOTOS

    def __getitem__(self, member: Any) -> Any:
        path, (height, width) = member
        image = decode_jpeg(read_file(path)) if self.on_tensors else PIL.Image.open(path)
        sides = functional.get_size(image)
        scaled = [round(side * max(height / sides[0], width / sides[1])) for side in sides]
        top, left = random.randint(0, scaled[0] - height), random.randint(0, scaled[1] - width)
        image = functional.crop(functional.resize(image, scaled), top, left, height, width)
        return {"image": image if self.on_tensors else functional.pil_to_tensor(image)}


def read_buckets(name: str) -> float:
    if name == "DataLoader":
        return max(best_of_workers(Fitted(on_tensors), batch_sampler=BucketSampler()) for on_tensors in (False, True))
    photos = pyloader.Dataset(HERE / "buckets", files={"image": "{key}.jpg"})
    buckets = pyloader.Buckets(32, image="image", sizes=SIZES)
    loader = pyloader.Loader(photos, buckets, shuffle=True, transforms={"image": FitBucket()}, device="cpu")
    assert {tuple(batch["image"].shape[2:]) for batch in loader} == set(SIZES)
    return rate(loader, 3)


def store_long_table(path: Path, rows: int, series: int) -> None:
    schema = pa.schema({"store": pa.int32(), "day": pa.int32(), "sales": pa.float32()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, 1_000_000):
            store, day = np.divmod(np.arange(start, start + 1_000_000, dtype="int32"), rows // series)
            writer.write_table(pa.table([store, day, (day % 7).astype("float32")], schema))


def _megabytes(key: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1024


def open_windows(path: str) -> list[float]:
    """The seconds that it takes, and the megabytes that it adds at most and in the end."""
    dataset = pyloader.Dataset(path)
    before, start = _megabytes("VmRSS"), time.perf_counter()
    samples = pyloader.windows(dataset, {"past": ("sales", range(-PAST, 0))}, by="store", time="day")
    assert len(samples)
    return [time.perf_counter() - start, _megabytes("VmHWM") - before, _megabytes("VmRSS") - before]


def opening() -> Iterator[list[str]]:
    for rows, series in [(10_000_000, 1000), (100_000_000, 1000), (100_000_000, 500_000)]:
        store_long_table(path := HERE / "long.parquet", rows, series)
        seconds, most, kept = isolated(open_windows, str(path))
        yield [f"{rows:,}", f"{series:,}", f"{seconds:.1f}", f"{most:.0f}", f"{kept:.0f}"]
        path.unlink()


WORKLOADS = {
    "series": (store_series, read_series, ["DataLoader", "whole batches", "pyloader"]),
    "patches": (store_patches, read_patches, ["DataLoader", "a map for each sample", "pyloader"]),
    "buckets": (store_buckets, read_buckets, ["DataLoader", "pyloader"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, "opening"])
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    print_machine("torchvision")
    HERE.mkdir(parents=True, exist_ok=True)
    for workload in filter(WORKLOADS.__contains__, options.parts):
        store, read, names = WORKLOADS[workload]
        stored_once(HERE / workload, store)
        rates = side_by_side(workload, read, names, options.rounds)
        print_table([workload, "samples/s"], list(zip(names, rates, strict=True)))
    if "opening" in options.parts:
        print_table(["rows", "series", "seconds", "MB at most", "MB kept"], list(opening()))


if __name__ == "__main__":
    main()
