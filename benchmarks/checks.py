"""Whether an epoch delivered the right data: each sample once, shuffled, and with its own content."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import PIL.Image

from benchmarks.workloads import WORKLOADS


def _rows(workload: str, batch: Any) -> Iterator[tuple[int, Any]]:
    """Each sample's number and content, from any contender's form of a batch."""
    if workload == "tokens":
        rows = np.asarray(batch["tokens"] if isinstance(batch, dict) else batch)
        return zip(rows[:, 0].tolist(), rows, strict=True)
    numbers = np.asarray(batch["id" if workload == "records" else "y"]).tolist()
    if workload == "arrays":
        return zip(numbers, np.asarray(batch["x"]), strict=True)
    if workload == "jpeg":
        images = batch["image"]
        return zip(numbers, np.asarray(images.as_array() if hasattr(images, "as_array") else images), strict=False)
    if "offsets" in batch or "lengths" in batch:
        ends = np.asarray(batch["offsets"])[1:] if "offsets" in batch else np.asarray(batch["lengths"]).cumsum()
        lists = [part.tolist() for part in np.split(np.asarray(batch["ids"]), ends[:-1])]
    else:
        lists = batch["ids"].tolist()
    scores = np.asarray(batch["score"], np.float32).tolist()  # Hugging Face's numpy format narrows floats.
    return zip(numbers, zip(scores, lists, batch["name"], strict=True), strict=True)


def _fits(workload: str, found: Any, sample: Any) -> bool:
    if workload == "records":
        return bool(found == (float(np.float32(sample["score"])), sample["ids"].tolist(), sample["name"]))
    if workload != "jpeg":
        return np.array_equal(found.reshape(-1), (sample if workload == "tokens" else sample["x"]).reshape(-1))
    return sorted(found.shape) == [3, 224, 224] and found.dtype == np.uint8


def _colour(pixels: np.ndarray) -> np.ndarray:
    return (pixels if pixels.shape[0] == 3 else np.moveaxis(pixels, -1, 0))[:, ::16, ::16].mean((1, 2))


def check_epoch(workload: str, batches: Iterable[Any]) -> None:
    size, numbers, colours = WORKLOADS[workload].size, [], {}
    expected = list(WORKLOADS[workload].samples(2 if workload == "jpeg" else size))
    for batch in batches:
        for number, found in _rows(workload, batch):
            if not _fits(workload, found, expected[number % len(expected)]):
                raise AssertionError(f"sample {number} has the wrong content")
            numbers.append(number)
            colours |= {number: _colour(found)} if workload == "jpeg" else {}
    if sorted(numbers) != list(range(size)) or numbers == sorted(numbers):
        raise AssertionError("the epoch did not hold each sample once, shuffled")
    if colours:  # Crops are random, but on average each has the colour of its own photograph, and not the other's.
        whole = [_colour(np.asarray(PIL.Image.open(io.BytesIO(sample["image"])))) for sample in expected]
        for parity in range(2):
            mean = np.mean([colours[number] for number in range(parity, size, 2)], 0)
            if not np.linalg.norm(mean - whole[parity]) < np.linalg.norm(mean - whole[1 - parity]) / 2:
                raise AssertionError("the crops are not of their samples' photographs")
