"""Image folders, tars and .npy files where they lie, beside the converted dataset; and how soon large ones open."""

from __future__ import annotations

import argparse
import io
import shutil
import tarfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import datasets
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import pyloader
from benchmarks.contenders import WORKER_COUNTS, WholeBatches
from benchmarks.harness import CORES, DATA, isolated, print_machine, print_table, side_by_side, warm
from benchmarks.own_code import FOLDER, store_images
from benchmarks.views import TOKENS, rate
from pyloader.cli import main as command
from pyloader.formats.opening import open_source
from pyloader.formats.options import OpenOptions
from pyloader.transforms import RandomResizedCrop

HERE = DATA / "in-place"
SHARDS, MILLION = 12, 1_000_000


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))


def store() -> None:
    store_images()
    samples = list(enumerate(datasets.ImageFolder(FOLDER).samples))
    for shard in range(SHARDS):
        own = (
            ((f"{n}.jpg", Path(path).read_bytes()), (f"{n}.cls", b"%d" % label))
            for n, (path, label) in samples[shard::SHARDS]
        )
        write_tar(HERE / "tars" / f"{shard:02}.tar", (member for pair in own for member in pair))
    np.save(HERE / "tokens.npy", np.stack(list(TOKENS.samples(TOKENS.size))))
    for source, name in ((FOLDER, "photos"), (HERE / "tokens.npy", "tokens")):
        command(["convert", str(source), str(HERE / name), "--quiet", "--mode", "overwrite"])


class Counted:
    """A loader, with something whose `len` is its samples."""

    def __init__(self, loader: Any, samples: int) -> None:
        self.loader, self.dataset = loader, range(samples)

    def __iter__(self) -> Any:
        return iter(self.loader)


def peer(name: str, on_tensors: bool) -> Any:
    import webdataset

    crop = v2.Compose([v2.RandomResizedCrop(224), v2.PILToTensor()])
    options = {"num_workers": CORES, "persistent_workers": True}
    if name == "DataLoader":
        reading = {"loader": lambda path: decode_image(path, ImageReadMode.RGB)} if on_tensors else {}
        return torch.utils.data.DataLoader(datasets.ImageFolder(FOLDER, crop, **reading), 64, True, **options)
    decoder = webdataset.handle_extension(
        "jpg", lambda data: decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    )
    samples = webdataset.WebDataset(f"{HERE}/tars/{{00..{SHARDS - 1}}}.tar", shardshuffle=SHARDS).shuffle(256)
    batches = samples.decode(decoder if on_tensors else "pil").to_tuple("jpg", "cls").map_tuple(crop, int).batched(64)
    return Counted(torch.utils.data.DataLoader(batches, None, **options), len(datasets.ImageFolder(FOLDER)))


def read_photos(name: str) -> float:
    if name in ("DataLoader", "webdataset"):
        return max(rate(peer(name, on_tensors), 1) for on_tensors in (False, True))
    source, field = {
        "converted": (HERE / "photos", "image"),
        "a folder": (FOLDER, "image"),
        "tars": (HERE / "tars", "jpg"),
    }[name]
    return rate(pyloader.Loader(source, 64, shuffle=True, transforms={field: RandomResizedCrop(224)}, device="cpu"), 3)


def read_tokens(name: str) -> float:
    if name == "DataLoader":
        rows = np.load(HERE / "tokens.npy", mmap_mode="c").view(np.ndarray)
        whole = WholeBatches(len(rows), lambda indices: torch.from_numpy(rows[indices]))
        return max(rate(whole.loader(TOKENS.batch_size, workers), 1) for workers in WORKER_COUNTS)
    source = HERE / ("tokens.npy" if name == ".npy" else "tokens")
    return rate(pyloader.Loader(source, TOKENS.batch_size, shuffle=True, device="cpu"), 1)


def store_millions() -> None:
    """The files are hard links, which spares the disk."""
    for label in range(1000):
        (folder := HERE / "million files" / str(label)).mkdir(parents=True)
        (folder / "0.jpg").write_bytes(b"x")
        for number in range(1, MILLION // 1000):
            (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")
    members = ((f"{n}.{end}", b"1") for n in range(MILLION // 100) for end in ("jpg", "cls"))
    write_tar(first := HERE / "million in tars" / "0.tar", members)
    for shard in range(1, 100):
        first.with_name(f"{shard}.tar").hardlink_to(first)


def opening(name: str, anew: bool) -> float:
    start = time.perf_counter()
    rows = (
        sum(open_source(HERE / name, OpenOptions(indexes_anew=True)).chunk_rows)
        if anew
        else len(pyloader.Dataset(HERE / name))
    )
    assert rows == MILLION
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["photos", "tokens", "opening"])
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    print_machine("webdataset")
    if not (HERE / "tokens").exists():
        store()
    warm(FOLDER), warm(HERE)
    for part, function, names in [
        ("photos", read_photos, ["converted", "a folder", "tars", "DataLoader", "webdataset"]),
        ("tokens", read_tokens, ["converted", ".npy", "DataLoader"]),
    ]:
        if part in options.parts:
            print_table(
                [part, "samples/s"],
                list(zip(names, side_by_side(f"{part} in place", function, names, options.rounds), strict=True)),
            )
    if "opening" in options.parts:
        names = ["million files", "million in tars"]
        try:
            store_millions()
            rows = [[name, *(f"{isolated(opening, name, anew):.2f}" for anew in (True, False))] for name in names]
        finally:
            for name in names:
                shutil.rmtree(HERE / name, ignore_errors=True)
        print_table(["seconds", "the first time", "again"], rows)


if __name__ == "__main__":
    main()
