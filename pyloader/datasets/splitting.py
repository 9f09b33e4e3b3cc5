"""Shares a dataset's rows out among the parts of a split. docs/format.md specifies it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.datasets.columns import Labels, labels, numbered
from pyloader.datasets.hashing import hashes
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.keyed_split import KeyedSplit
from pyloader.datasets.row_names import lists_overlap, shared_files
from pyloader.datasets.rows import Rows, Rule
from pyloader.errors import UsageError
from pyloader.sampling.epoch_sampler import MAX_SEED
from pyloader.schema.projection import Indices

_LABEL = 2**35
_ROWS, _GROUPS, _PHASES, _KEYED = range(4)


def quotas(weights: Sequence[Fraction], total: int) -> list[int]:
    """Shares `total` out by weight, rounding by largest remainder. The earlier one wins a tie."""
    whole = sum(weights)
    exact = [weight * total / whole for weight in weights]
    found = [math.floor(share) for share in exact]
    for number in sorted(range(len(exact)), key=lambda n: found[n] - exact[n])[: total - sum(found)]:
        found[number] += 1
    return found


def parts(
    dataset: DatasetImpl, fractions: Any, seed: int, stratify: Any, by: Any, exact: bool
) -> tuple[list[Rows], bool]:
    """The rows of each part, and whether the split is exact."""
    size, (weights, are_counts) = dataset.size, _weights(fractions, dataset.size)
    if not exact and sum(map(bool, weights)) > 1:
        _refuse_overlap(dataset, by)
        if by is None and lists_overlap(dataset):
            raise UsageError(
                "a file is in the lists of several of these rows, which start with different files, so a split could "
                "put it in two parts. Pass by, with a column that those rows share, such as their video or patient. To "
                "split these rows all the same, pass exact=True"
            )
        if are_counts and shared_files(dataset) is not None:
            raise UsageError(
                "several of these rows name one file, so a split by counts would put it in two parts. Pass fractions, "
                "which keep those rows together. To split these rows all the same, pass exact=True"
            )
    key, exact = _core.derive(integer("seed", seed, 0, MAX_SEED), _LABEL), bool(exact) or are_counts
    if exact and by is not None:
        raise UsageError("by keeps groups whole, so the sizes cannot be exact: pass fractions, and not exact=True")
    found: Sequence[Rows]
    if not exact:
        split = KeyedSplit(dataset, list(filter(None, weights)), _core.derive(key, _KEYED + _depth(dataset)), by)
        some = iter(split.plain() if stratify is None else split.stratified(stratify))
        found = [next(some) if weight else range(0) for weight in weights]
    elif stratify is None:
        found = _by_chunk(dataset.runs.counts, quotas(weights, size), key)
    else:
        found = _by_group(numbered(labels(dataset, stratify, "stratify")), weights, key)
    for number, weight in enumerate(weights):
        if weight and not len(found[number]):
            counts = "" if by is not None else ", counts of rows"
            seeds = "" if exact else ", or another seed"
            raise UsageError(
                f"part {number} of this split would be empty, with {float(weight / sum(weights)):g} of "
                f"{'the groups in ' * (by is not None)}{size} rows. Pass a larger fraction{counts}{seeds}"
                + ". Of just a few groups, choose some with filter"
                * (by is not None)
            )
    return list(found), exact


def _parts_overlapping_rows(dataset: DatasetImpl, by: Any) -> bool:
    """Whether rows that are known to share data have different values of `by`."""
    values = labels(dataset, by, "by", hashes, any_type=True).to_numpy()
    for source, rows, places in dataset.origins(np.arange(dataset.size, dtype=np.uint64)):
        if (groups := source.overlap_groups(rows)) is not None:
            one_of_each = np.empty(int(groups.max(initial=0)) + 1, np.uint64)
            one_of_each[groups] = values[places]
            if (one_of_each[groups] != values[places]).any():
                return True
    return False


def _refuse_overlap(dataset: DatasetImpl, by: Any) -> None:
    maker = dataset.overlap_from
    if maker == "pack":
        cause = (
            "pack cuts documents across rows, so a split of those rows would put one document in two parts. Split "
            "first, and pack each part, as in [pack(part, ...) for part in dataset.split(fractions)]"
        )
    elif maker == "windows" and (by is None or _parts_overlapping_rows(dataset, by)):
        cause = (
            "these windows overlap, so a split would put the same rows in two parts. Pass by, with the column that "
            "names their series; or part the rows by time first, with filter, and call windows on each part"
        )
    elif maker and by is None:
        cause = (
            f"these rows were drawn by {maker}, which repeats some, so a split would put one row in two parts. Split "
            f"first, and call {maker} on a part; or pass by, with a column of ids"
        )
    else:
        return
    raise UsageError(f"{cause}. To split these rows all the same, pass exact=True")


def _depth(dataset: DatasetImpl) -> int:
    """The most splits that a row has gone through. With their key, another would give all its rows to few parts."""
    return len(dataset.splits) + max(map(_depth, dataset.inputs), default=0)


def _weights(fractions: Any, size: int) -> tuple[list[Fraction], bool]:
    """The parts' weights, and whether they were given as counts of rows."""
    fractions = fractions.tolist() if hasattr(fractions, "tolist") else fractions
    if isinstance(fractions, str | dict) or not isinstance(fractions, Iterable):
        raise UsageError(f"split takes a list of fractions, such as [0.9, 0.1], not {fractions!r}")
    given = list(fractions)
    for fraction in given:
        if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) < math.inf:
            raise UsageError(f"split takes fractions from 0 to 1, or counts of rows, and got {fraction!r}")
    if all(isinstance(count, numbers.Integral) for count in given) and sum(given) == size > 0:
        return [Fraction(int(count)) for count in given], True
    if abs(sum(given) - 1) > 1e-6:
        raise UsageError(f"the fractions {given} add up to {sum(given)}, and not to 1 or, as counts, to {size} rows")
    return [Fraction(float(fraction)).limit_denominator(10**9) for fraction in given], False


def _shuffled(size: int, key: int) -> Indices:
    return _core.permute(size, key, np.arange(size, dtype=np.uint64))


def _by_chunk(chunks: Sequence[int], sizes: list[int], key: int) -> list[Rule]:
    """Each part in turn takes its share of what each chunk has left. Roundings carry on from chunk to chunk."""
    order, left, found = _shuffled(len(chunks), _core.derive(key, _GROUPS)).tolist(), list(chunks), []
    row_key = _core.derive(key, _ROWS)
    for number, size in enumerate(sizes):
        total, shares = max(1, sum(left)), [(0, 0, 0)] * len(chunks)  # Rows, those passed over, and those taken.
        rest = _core.derive(_core.derive(key, _PHASES), number) % total
        for chunk in order:
            taken, rest = divmod(left[chunk] * size + rest, total)
            shares[chunk] = chunks[chunk], chunks[chunk] - left[chunk], taken
            left[chunk] -= taken
        found.append(Rule("shares", (shares, row_key), [row_key, shares]))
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
