"""The samples that the benchmarks read and write."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image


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


def _photographs(size: int) -> Iterator[Any]:
    """Different views of the two photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images

    random, photos = np.random.default_rng(0), [PIL.Image.fromarray(pixels) for pixels in load_sample_images().images]
    for number in range(size):
        width = random.uniform(500, 569)
        left, top = random.uniform(0, 640 - width), random.uniform(0, 427 - width * 0.75)
        view = photos[number % 2].resize((500, 375), box=(left, top, left + width, top + width * 0.75))
        view.save(file := io.BytesIO(), "JPEG", quality=90)
        yield {"image": file.getvalue(), "y": number}


WORKLOADS = {
    "tokens": Workload(100_000, 64, _tokens),
    "records": Workload(200_000, 256, _records),
    "arrays": Workload(6_000, 64, _arrays),
    "jpeg": Workload(3_000, 64, _photographs),
}
