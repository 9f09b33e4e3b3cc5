"""Splits a batch into pieces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from pyloader._util.arguments import integer
from pyloader.accumulation.rows import Rows
from pyloader.errors import UsageError

Weight = Callable[[Any], Any]


def split_batch(
    batch: Any,
    n: int | None = None,
    *,
    max_rows: int | None = None,
    max_weight: float | None = None,
    weight: Weight | None = None,
    shared: Iterable[str | int] = (),
    dims: Mapping[Any, int] | None = None,
    per_sample: Iterable[str | int] = (),
    counts: Mapping[Any, Any] | None = None,
    trim: Mapping[Any, Any] | None = None,
) -> list[Any]:
    """Cuts a batch into runs of rows, none of them empty, each with the batch's structure. Tensors share memory.

    Numbers, strings, None, 0-d tensors and tuples of numbers go whole to every micro-batch. A field whose size
    disagrees, or that could be read in two ways, is an error.

    Args:
        n: How many micro-batches. Their sizes differ by one at most, and there are fewer if there are fewer rows.
        max_rows: Instead of `n`: gives the fewest even micro-batches of at most this many rows.
        max_weight: Instead of `n`: the most weight in a micro-batch. A row that has more by itself is an error.
        weight: For `max_weight`: a function of a micro-batch, which must be a sum over its rows.
        shared: Paths that go whole to each micro-batch.
        dims: For a path, the axis along which its rows lie. On a list, it says that each entry has all the rows.
        per_sample: Paths of lists that have one entry a row, where that is ambiguous.
        counts: For a path indexed by image or patch, how many each row owns: numbers, the path of a field that has
            them, or a function of the batch.
        trim: Maps the path of a mask to the fields that are padded like it. A micro-batch has copies of them that are
            only as wide as its own longest row. A dict instead of the list of fields gives each one's padded axis,
            which is otherwise 1.
    """
    if weight is not None and max_weight is None:
        raise UsageError("weight only matters to split_batch together with max_weight")
    rows = Rows(batch, shared=shared, dims=dims, per_sample=per_sample, counts=counts, trim=trim)
    return [rows.piece(*span) for span in spans(rows, n, max_rows, max_weight, weight)]


def spans(
    rows: Rows, n: int | None, max_rows: int | None, max_weight: float | None, weight: Weight | None
) -> list[tuple[int, int]]:
    if (n is None) == (max_rows is None and max_weight is None):
        raise UsageError("say how to split: either by n, or by max_rows, max_weight or both")
    most_rows = rows.count if max_rows is None else integer("max_rows", max_rows, 1)
    if max_weight is not None:
        weights = weigh([rows.piece(i, i + 1) for i in range(rows.count)], weight) if weight else [1.0] * rows.count
        return list(itertools.pairwise(_within_budget(weights, max_weight, most_rows)))
    count = -(-rows.count // max(most_rows, 1)) if n is None else min(integer("n", n, 1), rows.count)
    each, extra = divmod(rows.count, max(count, 1))
    return list(itertools.pairwise(piece * each + min(piece, extra) for piece in range(count + 1)))


def _within_budget(weights: list[float], budget: float, most_rows: int) -> list[int]:
    starts: list[int] = []
    total = 0.0
    for row, weight in enumerate(weights):
        if not weight <= budget:
            raise UsageError(f"row {row} alone has the weight {weight:g}, and max_weight is {budget}")
        if not starts or total + weight > budget or row - starts[-1] == most_rows:
            starts.append(row)
            total = 0.0
        total += weight
    return [*starts, len(weights)]


def weigh(pieces: Sequence[Any], weight: Weight) -> list[float]:
    """The weight of each piece. Weights that are on a device are fetched in one copy."""
    found = [weight(piece) for piece in pieces]
    try:
        if found and all(isinstance(value, torch.Tensor) for value in found):
            found = torch.stack([value.reshape(()) for value in found]).tolist()
        numbers = list(map(float, found))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"weight must return one number for a piece: {error}") from error
    if not all(0 <= number < math.inf for number in numbers):
        raise UsageError(f"weight must return a finite number of 0 or more, and gave {numbers}")
    return numbers
