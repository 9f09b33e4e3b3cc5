"""Shares a dataset's rows out among the parts of a split. docs/format.md specifies it."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pyloader import _core
from pyloader.base.arguments import integer
from pyloader.datasets.columns import Labels, group_numbers
from pyloader.datasets.native import NativeDataset
from pyloader.datasets.rows import Rows, Shares
from pyloader.errors import UsageError
from pyloader.order.epochs import MAX_SEED
from pyloader.schema.projection import Indices

_LABEL = 2**35
_ROWS, _GROUPS, _PHASES = range(3)


def quotas(weights: Sequence[Fraction], total: int) -> list[int]:
    """By largest remainder; the earlier one wins a tie."""
    whole = sum(weights)
    exact = [weight * total / whole for weight in weights]
    found = [math.floor(share) for share in exact]
    for number in sorted(range(len(exact)), key=lambda n: found[n] - exact[n])[: total - sum(found)]:
        found[number] += 1
    return found


def parts(dataset: NativeDataset, chunks: Sequence[int], fractions: Any, seed: int, stratify: Any) -> Sequence[Rows]:
    weights, key = _weights(fractions, len(dataset)), _core.derive(integer("seed", seed, 0, MAX_SEED), _LABEL)
    found: Sequence[Rows]
    if stratify is None:
        found = _by_chunk(chunks, quotas(weights, len(dataset)), key)
    else:
        found = _by_group(group_numbers(dataset, stratify, "stratify"), weights, key)
    if empty := [number for number, weight in enumerate(weights) if weight and not len(found[number])]:
        warnings.warn(f"part {empty[0]} of this split is empty: there are only {len(dataset)} rows", stacklevel=3)
    return found


def _weights(fractions: Any, size: int) -> list[Fraction]:
    fractions = fractions.tolist() if hasattr(fractions, "tolist") else fractions
    if isinstance(fractions, str | dict) or not isinstance(fractions, Iterable):
        raise UsageError(f"split takes a list of fractions, such as [0.9, 0.1], not {fractions!r}")
    given = list(fractions)
    for fraction in given:
        if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) < math.inf:
            raise UsageError(f"split takes fractions from 0 to 1, or counts of rows, and got {fraction!r}")
    if all(isinstance(count, numbers.Integral) for count in given) and sum(given) == size > 0:
        return [Fraction(int(count)) for count in given]
    if abs(sum(given) - 1) > 1e-6:
        raise UsageError(f"the fractions {given} add up to {sum(given)}, and not to 1 or, as counts, to {size} rows")
    return [Fraction(float(fraction)).limit_denominator(10**9) for fraction in given]


def _shuffled(size: int, key: int) -> Indices:
    return _core.permute(size, key, np.arange(size, dtype=np.uint64))


def _by_chunk(chunks: Sequence[int], sizes: list[int], key: int) -> list[Shares]:
    """Each part in turn takes its share of what each chunk has left. Roundings carry on from chunk to chunk."""
    order, left, found = _shuffled(len(chunks), _core.derive(key, _GROUPS)).tolist(), list(chunks), []
    for number, size in enumerate(sizes):
        total, shares = max(1, sum(left)), [(0, 0, 0)] * len(chunks)
        rest = _core.derive(_core.derive(key, _PHASES), number) % total
        for chunk in order:
            taken, rest = divmod(left[chunk] * size + rest, total)
            shares[chunk] = chunks[chunk], chunks[chunk] - left[chunk], taken
            left[chunk] -= taken
        found.append(Shares(_core.derive(key, _ROWS), shares))
    return found


def _by_group(groups: Labels, weights: list[Fraction], key: int) -> list[Indices]:
    """Each part gets its share of a group, rounded down. The rows left over go to the parts that are owed the most."""
    scale = math.lcm(*(weight.denominator for weight in weights))
    units, counts = [int(weight * scale) for weight in weights], np.bincount(groups).tolist()
    whole, owed, taken = sum(units), [0] * len(units), np.zeros((len(counts), len(units)), np.int64)
    for group in _shuffled(len(counts), _core.derive(key, _GROUPS)).tolist():
        shares = [divmod(counts[group] * unit, whole) for unit in units]
        owed = [debt + rest for debt, (_, rest) in zip(owed, shares, strict=True)]
        taken[group] = floors = [floor for floor, _ in shares]
        lacking = sorted((n for n, (_, rest) in enumerate(shares) if rest), key=lambda n: -owed[n])
        for number in lacking[: counts[group] - sum(floors)]:
            taken[group, number] += 1
            owed[number] -= whole
    rows = _shuffled(len(groups), _core.derive(key, _ROWS)).view(np.int64)
    part, in_turn = (np.empty(len(rows), np.min_scalar_type(len(units))) for _ in range(2))
    numbers = np.tile(np.arange(len(units), dtype=part.dtype), len(counts))
    in_turn[np.argsort(groups[rows], kind="stable")] = np.repeat(numbers, taken.ravel())
    part[rows] = in_turn
    return [np.flatnonzero(part == number).view(np.uint64) for number in range(len(units))]
