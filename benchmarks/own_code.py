"""People's own datasets, unchanged: torch's DataLoader beside ours and beside Loader."""

from __future__ import annotations

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import datasets, transforms
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import pyloader
from benchmarks.harness import CORES, DATA, in_turns, isolated, print_machine, print_table, record, warm
from benchmarks.workloads import photographs

FOLDER = DATA / "image-folder"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
EPOCHS = 3
STEP_SECONDS, STEPS = 0.025, 100


def images(on_tensors: bool) -> Any:
    if on_tensors:
        steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
        return datasets.ImageFolder(
            FOLDER,
            v2.Compose([*steps, v2.Normalize(MEAN, STD)]),
            loader=lambda path: decode_image(path, ImageReadMode.RGB),
        )
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(FOLDER, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))


class Small(torch.utils.data.Dataset):
    """As torchvision's CIFAR10 is read."""

    def __init__(self, on_tensors: bool) -> None:
        self.pixels, self.on_tensors = (
            np.random.default_rng(0).integers(0, 256, (12_800, 32, 32, 3), np.uint8),
            on_tensors,
        )
        steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        self.steps = transforms.Compose(
            [*steps, transforms.ConvertImageDtype(torch.float32) if on_tensors else transforms.ToTensor()]
        )
        self.tensors = torch.from_numpy(self.pixels).permute(0, 3, 1, 2).contiguous()

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> Any:
        return self.steps(self.tensors[index] if self.on_tensors else PIL.Image.fromarray(self.pixels[index])), index


class Large(torch.utils.data.Dataset):
    """Patches from random places of a volume."""

    def __init__(self, on_tensors: bool) -> None:
        self.volume, self.on_tensors = np.random.default_rng(0).random((256, 256, 256), np.float32), on_tensors

    def __len__(self) -> int:
        return 640

    def __getitem__(self, index: int) -> Any:
        patch = self.volume[tuple(slice(at := random.randrange(160), at + 96) for _ in range(3))].copy()
        return torch.from_numpy(patch) if self.on_tensors else patch, index


class Uneven(torch.utils.data.Dataset):
    """One sample in ten costs 20 times as much as the others."""

    def __init__(self, _: bool) -> None:
        self.costs = np.where(np.random.default_rng(0).random(1280) < 0.1, 20, 1).tolist()

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> Any:
        spin(self.costs[index] * 0.0005)
        return torch.zeros(3, 64, 64), index


def spin(seconds: float) -> None:
    end = time.thread_time() + seconds  # By this clock, time off the core or without the GIL is extra.
    while time.thread_time() < end:
        sum(range(100))


WORKLOADS: dict[str, tuple[Callable[[bool], Any], int]] = {
    "own-images": (images, 64),
    "own-small": (Small, 128),
    "own-large": (Large, 16),
    "uneven": (Uneven, 8),
}
CONTENDERS: dict[str, Callable[..., Any]] = {
    "torch": torch.utils.data.DataLoader,
    "pyloader.DataLoader": pyloader.DataLoader,
    "Loader": lambda *arguments, **options: pyloader.Loader(*arguments, device="cpu", **options),
}


def open_loader(workload: str, contender: str, on_tensors: bool, workers: int) -> Any:
    dataset, batch_size = WORKLOADS[workload]
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    return CONTENDERS[contender](dataset(on_tensors), batch_size, **options)


def measure(epochs: int, *setting: Any) -> list[float]:
    """The seconds to the first batch, and the median of samples a second."""
    loader, rates, first = open_loader(*setting), [], 0.0
    for _ in range(1 + epochs):
        start, count = time.perf_counter(), 0
        for values, _ in loader:
            first = first or time.perf_counter() - start
            count += len(values)
        if count != len(loader.dataset):
            raise AssertionError(f"{setting} gave {count} samples")
        rates.append(count / (time.perf_counter() - start))
    return [first, statistics.median(rates[1:])]


def best_setting(workload: str, contender: str) -> tuple[bool, int]:
    """Whether the dataset works on tensors, and the number of workers."""
    settings = itertools.product([False] if workload == "uneven" else [False, True], [0, CORES])
    return max(settings, key=lambda setting: measure(1, workload, contender, *setting)[1])


def beside_python(*setting: Any) -> float:
    """The seconds that a step takes, which needs 25 ms of the GIL."""
    batches = itertools.chain.from_iterable(itertools.repeat(open_loader(*setting)))
    for count in (10, STEPS):
        start = time.perf_counter()
        for _ in itertools.islice(batches, count):
            spin(STEP_SECONDS)
    return (time.perf_counter() - start) / STEPS


def store_images() -> None:
    for sample in () if (FOLDER / "done").exists() else photographs(1536, varied=True):
        (place := FOLDER / str(sample["y"] % 12)).mkdir(parents=True, exist_ok=True)
        (place / f"{sample['y']}.jpg").write_bytes(sample["image"])
    (FOLDER / "done").touch()
    warm(FOLDER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "busy"])
    parser.add_argument(
        "--rounds", type=int, default=3, help="each contender's best setting is measured so often, in turns"
    )
    options = parser.parse_args()
    print_machine("torchvision")
    speeds, firsts = [], []
    for workload in filter(WORKLOADS.__contains__, options.workloads):
        store_images()
        best = {name: isolated(best_setting, workload, name) for name in CONTENDERS}
        found = in_turns(measure, {name: (EPOCHS, workload, name, *best[name]) for name in CONTENDERS}, options.rounds)
        first, rate = ({name: found[name][n] for name in CONTENDERS} for n in (0, 1))
        record(workload, rate)
        speeds.append([workload, *(f"{rate[name]:,.0f} ({rate[name] / rate['torch']:.2f}x)" for name in CONTENDERS)])
        firsts.append([workload, *(f"{first[name] * 1000:.0f}" for name in CONTENDERS)])
        print(*speeds[-1], *firsts[-1][1:], "on tensors, and workers:", best, flush=True)
    if speeds:
        print_table(["samples/s", *CONTENDERS], speeds)
        print_table(["first batch, ms", *CONTENDERS], firsts)
    if "busy" in options.workloads:
        rows = []
        for workload in ("own-small", "own-large"):
            settings = {name: (workload, name, False, max(1, CORES - 1)) for name in CONTENDERS}
            found = in_turns(beside_python, settings, options.rounds)
            rows.append([workload, *(f"{seconds * 1000:.2f}" for seconds in found.values())])
        print_table(["a 25 ms step takes, ms", *CONTENDERS], rows)


if __name__ == "__main__":
    main()
