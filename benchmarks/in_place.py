"""Image folders, manifests, tars and .npy files in place, beside the converted dataset; and how soon they open."""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import datasets
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import pyloader
from benchmarks.contenders import WORKER_COUNTS, WholeBatches
from benchmarks.harness import CORES, DATA, print_machine, print_table, side_by_side, warm
from benchmarks.own_code import FOLDER, store_images
from benchmarks.views import TOKENS, rate
from pyloader.cli import main as command
from pyloader.transforms import RandomResizedCrop

HERE = DATA / "in-place"
SHARDS = 12
# It uses only the public interface, so that it runs in the checkout of any release.
OPENING = """
import json, sys, time, pyloader
source, options, rows = json.loads(sys.argv[1])
start = time.perf_counter()
assert len(pyloader.Dataset(source, **options)) == rows
print(time.perf_counter() - start)
"""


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


def store_manifest() -> None:
    rows = (f"{os.path.relpath(path, HERE)},{label}\n" for path, label in datasets.ImageFolder(FOLDER).samples)
    (HERE / "photos.csv").write_text("path,label\n" + "".join(rows))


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
        "a manifest": (HERE / "photos.csv", "image"),
        "tars": (HERE / "tars", "jpg"),
    }[name]
    if name == "a manifest":
        source = pyloader.Dataset(source, files={"image": "{path}"})
    return rate(pyloader.Loader(source, 64, shuffle=True, transforms={field: RandomResizedCrop(224)}, device="cpu"), 3)


def read_tokens(name: str) -> float:
    if name == "DataLoader":
        rows = np.load(HERE / "tokens.npy", mmap_mode="c").view(np.ndarray)
        whole = WholeBatches(len(rows), lambda indices: torch.from_numpy(rows[indices]))
        return max(rate(whole.loader(TOKENS.batch_size, workers), 1) for workers in WORKER_COUNTS)
    source = HERE / ("tokens.npy" if name == ".npy" else "tokens")
    return rate(pyloader.Loader(source, TOKENS.batch_size, shuffle=True, device="cpu"), 1)


def store_files(folder: Path, rows: int) -> Path:
    """They are hard links, which spares the disk."""
    for label in range(rows // 1000):
        (own := folder / str(label)).mkdir()
        (own / "0.jpg").write_bytes(b"x")
        for number in range(1, 1000):
            (own / f"{number}.jpg").hardlink_to(own / "0.jpg")
    return folder


def store_tars(folder: Path, rows: int) -> Path:
    write_tar(folder / "0.tar", ((f"{n}.{end}", b"1") for n in range(rows // 100) for end in ("jpg", "cls")))
    for shard in range(1, 100):
        (folder / f"{shard}.tar").hardlink_to(folder / "0.tar")
    return folder


def store_rows(folder: Path, rows: int) -> Path:
    """Its images do not exist, since opening must not look at them."""
    with open(folder / "train.csv", "w") as file:
        file.write("id,label\n")
        file.writelines(f"image_{n:08},{n % 1000}\n" for n in range(rows))
    return folder / "train.csv"


# For each part: what stores it, the options of `Dataset`, and its sizes in millions of samples.
LARGE = {
    "files": (store_files, {}, [1]),
    "tars": (store_tars, {}, [1]),
    "manifests": (store_rows, {"files": {"image": "images/{id}.jpg"}}, [1, 10]),
}


def opening(part: str, rows: int, checkouts: list[Path]) -> Iterator[list[str]]:
    """For each checkout, the seconds that it takes with an empty cache, and then in another process."""
    store_it, options, _ = LARGE[part]
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        arguments = json.dumps([str(store_it(Path(folder).resolve(), rows)), options, rows])
        for checkout in checkouts:
            with tempfile.TemporaryDirectory(dir=HERE.resolve()) as cache:
                program, environment = (
                    [sys.executable, "-c", OPENING, arguments],
                    {**os.environ, "XDG_CACHE_HOME": cache},
                )
                seconds = [float(subprocess.check_output(program, cwd=checkout, env=environment)) for _ in range(2)]
            yield [f"{rows:,} in {part}", checkout.name, *(f"{one:.2f}" for one in seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["photos", "tokens", *LARGE])
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    parser.add_argument("--only", nargs="+", help="of the contenders for photos and tokens, only these")
    parser.add_argument("--thousands", type=int, default=1000, help="open so many thousand samples for each million")
    parser.add_argument("--against", type=Path, help="a built checkout of another release, to open files and tars too")
    options = parser.parse_args()
    print_machine("webdataset")
    HERE.mkdir(parents=True, exist_ok=True)
    for part, function, names in [
        ("photos", read_photos, ["converted", "a folder", "a manifest", "tars", "DataLoader", "webdataset"]),
        ("tokens", read_tokens, ["converted", ".npy", "DataLoader"]),
    ]:
        if part in options.parts:
            if not (HERE / "tokens").exists():
                store()
            store_manifest()
            warm(FOLDER), warm(HERE)
            names = [name for name in names if name in (options.only or names)]
            rates = side_by_side(f"{part} in place", function, names, options.rounds)
            print_table([part, "samples/s"], list(zip(names, rates, strict=True)))
    table = []
    for part in filter(LARGE.__contains__, options.parts):
        checkouts = [Path.cwd(), *[options.against] * bool(options.against and part != "manifests")]
        for millions in LARGE[part][2]:
            table += opening(part, millions * options.thousands * 1000, checkouts)
    if table:
        print_table(["seconds to open", "with", "the first time", "again"], table)


if __name__ == "__main__":
    main()
