"""The samples that the benchmarks read and write."""

from __future__ import annotations

import importlib.resources
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

_PICTURES = ["astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png", "motorcycle_left.png"]
_PICTURES += ["retina.jpg", "rocket.jpg"]


@dataclass(frozen=True)
class Workload:
    size: int
    batch_size: int
    samples: Callable[[int], Iterator[Any]]


def _tokens(size: int) -> Iterator[Any]:
    random = np.random.default_rng(0)
    for number in range(size):
        row = random.integers(0, 50_000, 1024, dtype=np.int32)
        row[0] = number
        yield row


def _records(size: int) -> Iterator[Any]:
    random = np.random.default_rng(0)
    for number in range(size):
        ids = random.integers(0, 2**40, random.integers(1, 33))
        yield {"id": number, "score": random.random(), "ids": ids, "name": f"record-{number}"}


def _arrays(size: int) -> Iterator[Any]:
    random = np.random.default_rng(0)
    for number in range(size):
        yield {"x": random.integers(0, 256, (3, 224, 224), dtype=np.uint8), "y": number}


def photographs(size: int, *, varied: bool = False) -> Iterator[Any]:
    """Different views of the two photographs that scikit-learn ships; if `varied`, also of eight of scikit-image's."""
    from sklearn.datasets import load_sample_images

    random, photos = np.random.default_rng(0), [PIL.Image.fromarray(pixels) for pixels in load_sample_images().images]
    if varied:
        folder = importlib.resources.files("skimage") / "data"
        photos += [
            PIL.ImageOps.fit(PIL.Image.open(f"{folder}/{name}").convert("RGB"), (640, 427)) for name in _PICTURES
        ]
    for number in range(size):
        width = random.uniform(500, 569)
        left, top = random.uniform(0, 640 - width), random.uniform(0, 427 - width * 0.75)
        view = photos[number % len(photos)].resize((500, 375), box=(left, top, left + width, top + width * 0.75))
        view.save(file := io.BytesIO(), "JPEG", quality=90)
        yield {"image": file.getvalue(), "y": number}


WORKLOADS = {
    "tokens": Workload(100_000, 64, _tokens),
    "records": Workload(200_000, 256, _records),
    "arrays": Workload(6_000, 64, _arrays),
    "jpeg": Workload(3_000, 64, photographs),
}
