"""The rows of `tokens` and `records`, as functions of their numbers: quick to make in bulk, and to check singly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ROW_BYTES = {"tokens": 4096, "records": 178}  # On average, with their offsets.


def _noise(numbers: np.ndarray, count: int) -> np.ndarray:
    """`count` random words for each number."""
    words = numbers.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(1, count + 1, dtype=np.uint64)
    for _ in range(3):
        words *= np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(29)
    return words


def columns(workload: str, numbers: np.ndarray) -> dict[str, Any]:
    if workload == "tokens":
        rows = (_noise(numbers, 256).view(np.uint16) * np.uint32(50_000) >> np.uint32(16)).view(np.int32)
        rows[:, 0] = numbers
        return {"tokens": rows}
    noise = (_noise(numbers, 34) >> np.uint64(24)).view(np.int64)
    lengths = noise[:, 32] % 32 + 1
    ids = noise[:, :32][np.arange(32) < lengths[:, None]]
    return {
        "id": numbers,
        "score": noise[:, 33] / 2**40,
        "ids": pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), ids),
        "name": pc.binary_join_element_wise("record", pa.array(numbers).cast(pa.string()), "-"),
    }


def pieces(workload: str, rows: int) -> Iterator[dict[str, Any]]:
    step = (1 << 20) // ROW_BYTES[workload]
    return (columns(workload, np.arange(start, min(start + step, rows))) for start in range(0, rows, step))


def samples(workload: str, rows: int) -> Iterator[dict[str, Any]]:
    for piece in pieces(workload, rows):
        if workload == "records":
            lists = np.split(piece["ids"].values.to_numpy(), piece["ids"].offsets.to_numpy()[1:-1])
            piece = {key: lists if key == "ids" else column.tolist() for key, column in piece.items()}
        yield from (dict(zip(piece, row, strict=True)) for row in zip(*piece.values(), strict=True))


def _tokens(batch: Any) -> np.ndarray:
    return (batch["tokens"] if isinstance(batch, dict) else batch).numpy()


def numbers_in(workload: str, batch: Any) -> np.ndarray:
    return (_tokens(batch)[:, 0] if workload == "tokens" else batch["id"].numpy()).astype(np.int64)


def check_content(workload: str, batch: Any) -> None:
    numbers = numbers_in(workload, batch)
    expected = columns(workload, numbers)
    if workload == "tokens":
        pairs = [(_tokens(batch), expected["tokens"])]
    else:
        ids, lengths = (
            (batch["ids"], batch["lengths"]) if "lengths" in batch else (batch["ids"].values, batch["ids"].lengths)
        )
        pairs = [(ids, expected["ids"].values), (lengths, expected["ids"].value_lengths())]
        pairs += [(batch["score"], expected["score"]), (batch["name"], expected["name"].to_pylist())]
    if not all(np.array_equal(np.asarray(found), np.asarray(wanted)) for found, wanted in pairs):
        raise AssertionError(f"the batch that begins with sample {numbers[0]} has the wrong content")


def check_numbers(numbers: np.ndarray, rows: int) -> None:
    ordered = np.sort(numbers)
    if ordered[0] < 0 or ordered[-1] >= rows or (ordered[1:] == ordered[:-1]).any():
        raise AssertionError("a sample came twice, or is not in the data")
    if np.array_equal(numbers, ordered):
        raise AssertionError("the samples were not shuffled")
