"""Reads some fields of all a dataset's rows, in pieces of a modest size, and each chunk once."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader._util.cores import usable_cores
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.loop_setup import read_ahead, reading
from pyloader.schema.fields import Field
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.projection import Indices, copier
from pyloader.schema.types import Type

_PIECE_BYTES = 16 << 20
_MOST_ROWS = 1 << 16
_OPEN_CHUNKS = 2


def goes_by_chunk(dataset: DatasetImpl) -> bool:
    """Whether a scan leaves the rows' own order, in which it would load each chunk many times."""
    traits = dataset.traits
    return bool(traits.loaded_bytes) and traits.leaps == ("stored",) and not dataset.redrawn_by


_TASK_ROWS, _MOST_THREADS = 64, 32


def scan(dataset: DatasetImpl, kind: Type) -> Generator[tuple[Indices, pa.Array], None, None]:
    """Rows, with their indices, as our chunks hold them. `kind` is the dataset's type, or a part of it."""
    rows = min(_MOST_ROWS, int(_PIECE_BYTES // max(1, min(dataset.traits.row_bytes, _most_bytes(lay_out(kind))))))
    narrow = dataset if kind == dataset.schema.root else dataset.narrowed(kind)
    copy = copier(narrow.schema.root, kind)
    with contextlib.closing(in_steps(narrow, rows)) as steps:
        yield from ((places, copy(narrow.source, indices)) for places, indices in steps)


def in_steps(
    dataset: DatasetImpl, rows: int, plan: _core.Plan | None = None
) -> Generator[tuple[Indices, Indices], None, None]:
    """Up to so many rows at a time, which are read ahead: their places in the dataset, and their source's indices."""
    by_chunk, traits = goes_by_chunk(dataset), dataset.traits
    rows = max(1, min(rows, dataset.size // max(1, traits.chunks)) if traits.loaded_bytes else rows)
    schedule = _core.Schedule(dataset.recipe(), shuffle=by_chunk, lanes=int(by_chunk), batch_size=rows)
    with (
        reading(dataset, _OPEN_CHUNKS, "windowed" if by_chunk else "stored") as allowed,
        contextlib.closing(
            _core.Lookahead(dataset.source, schedule, read_ahead(dataset, allowed, plan, True, is_scan=True))
        ) as lookahead,
    ):
        for step in range(schedule.steps):
            lookahead.wait_for(step)
            indices = schedule.rows(step)
            yield indices if by_chunk else np.arange(step * rows, step * rows + len(indices), dtype=np.uint64), indices
            lookahead.advance()


def decoded_numbers(
    dataset: DatasetImpl, name: str, decoder: _core.RowDecoder, dtype: Any, skips: bool
) -> NDArray[Any]:
    """The few numbers that a decoder gives for each row. With `skips`, a bad row has zeros, and is no error."""
    plan = _core.Plan(lay_out(dataset.schema.root), dataset.size if skips else None)
    plan.add(Field(name, _core.Form.decoded, [], True, decoder=decoder))
    reader, found = _core.Reader(dataset.source, plan, None), np.empty(0, dtype)

    def read(indices: Indices) -> NDArray[Any]:
        (numbers,), skipped = reader.read(indices.tolist(), (), len(indices), (), False)
        return np.where(np.isin(indices, [index for index, _ in skipped]), 0, numbers.T).T

    with concurrent.futures.ThreadPoolExecutor(min(_MOST_THREADS, 4 * usable_cores())) as pool:
        for _, indices in in_steps(dataset, _TASK_ROWS * _MOST_THREADS, plan):
            numbers = np.concatenate(
                list(pool.map(read, np.split(indices, range(_TASK_ROWS, len(indices), _TASK_ROWS))))
            )
            found = found if len(found) else np.empty((dataset.size, *numbers.shape[1:]), dtype)
            found[indices] = numbers
    return found


def _most_bytes(node: Node) -> float:
    if node.dtype:
        return node.dtype.size * float(np.prod(node.shape))
    inner = sum(map(_most_bytes, node.children))
    if node.kind in ("struct", "tuple", "null"):
        return inner
    return 8 if node.elements.kind == "null" else float("inf")
