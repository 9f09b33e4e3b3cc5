"""Reads some fields of all a dataset's rows, in pieces of a modest size, and each chunk once."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.loop_setup import read_ahead, reading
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


def _most_bytes(node: Node) -> float:
    if node.dtype:
        return node.dtype.size * float(np.prod(node.shape))
    inner = sum(map(_most_bytes, node.children))
    if node.kind in ("struct", "tuple", "null"):
        return inner
    return 8 if node.elements.kind == "null" else float("inf")
