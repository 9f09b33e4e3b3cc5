"""Batches that Python collates: of another library's dataset, of a mapped one, or by a `collate_fn`."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from pyloader import _core
from pyloader.batch import collation
from pyloader.batch.jobs import WHOLE_BATCH, Desk, Failed, Hand, Job
from pyloader.batch.plan import Request
from pyloader.batch.sample_steps import SampleSteps, add_key
from pyloader.batch.skipping import SkippedRows
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import is_native, reads_batches

Collate = Callable[[Any], Any]


class SampleBatches(Job):
    """The batches of a map-style dataset, as torch makes them. With no `collate_fn`, they are joined by its rules."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, *, batched: bool = True) -> None:
        """`batched` is false if `__getitems__` is not to be used."""
        self.dataset, self._collate = dataset, collate_fn
        self._batched = batched and reads_batches(dataset)
        self._places = collate_fn is None and not self._batched
        self.shares_rows = self._places and collation.has_torchs_rules()

    def code(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self._collate}

    def sample(self, hand: Hand, row: int, desk: Desk) -> Any:
        index = hand.indices[row]
        sample = desk.run(row, index, hand.keys[row] if hand.keys else None, operator.getitem, self.dataset, index)
        return desk.place(sample, row, len(hand.indices)) if self._places else sample

    def make(self, hand: Hand, desk: Desk, made: Mapping[int, Any]) -> tuple[Any, Any]:
        if self._batched:
            samples = self._run_for_batch(hand, desk, self.dataset.__getitems__, hand.indices)
        else:
            hand = hand._replace(indices=list(hand.indices))
            rows = range(len(hand.indices))
            samples = [_unless_failed(made[row]) if row in made else self.sample(hand, row, desk) for row in rows]
        return self._join(samples, hand, desk), ()

    def _join(self, samples: Any, hand: Hand, desk: Desk) -> Any:
        if self._collate:
            key = hand.key(WHOLE_BATCH)
            return desk.run(WHOLE_BATCH, hand.indices, key and _core.derive(key, 0), self._collate, samples)
        try:
            return desk.collate(samples, placed=self._places)
        except Exception as error:
            desk.blame(error, WHOLE_BATCH, hand.indices)
            raise

    def _run_for_batch(self, hand: Hand, desk: Desk, function: Callable[..., Any], *arguments: Any) -> Any:
        return desk.run(WHOLE_BATCH, hand.indices, hand.key(WHOLE_BATCH), function, *arguments)


def _unless_failed(made: Any) -> Any:
    if type(made) is Failed:
        raise made
    return made


class _Unread(Exception):
    """A sample that may be skipped. An error in the options or in a transform may not."""


class RequestedBatches(SampleBatches):
    """With what a `Loader` adds: columns, transforms, indices, masks and fillers."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, request: Request, steps: SampleSteps) -> None:
        self._request, self._steps = request, steps
        self._is_native = is_native(dataset)
        self._maps_native = isinstance(dataset, Mapped) and is_native(dataset.source)
        super().__init__(dataset, collate_fn)

    def code(self) -> dict[str, Any]:
        return {**super().code(), "transforms": self._steps.transforms}

    def sample(self, hand: Hand, row: int, desk: Desk) -> tuple[Any, Any] | str:
        """The sample, and what is joined apart. Or why it is skipped."""
        index = hand.indices[row]
        try:
            sample, apart = desk.run(row, index, hand.keys[row], self._read, index, hand.variants[row])
        except _Unread as unread:
            return str(unread)
        return desk.place(sample, row, len(hand.indices)) if self._places else sample, apart

    def _read(self, index: int, variant: int) -> tuple[Any, Any]:
        dataset = self.dataset
        try:
            if self._maps_native:
                sample = dataset.apply(dataset.source._read([index], [variant])[0])
            elif self._batched:
                sample = self._read_all([index], [variant])[0]
            else:
                sample = dataset[index]
        except Exception as error:
            if self._request.max_skipped is None:
                raise
            raise _Unread(f"sample {index}: {error!r}") from None
        return self._steps.of_sample(sample, index) if self._steps else (sample, None)

    def _read_all(self, indices: Sequence[int], variants: Sequence[int]) -> list[Any]:
        return list(self.dataset._read(indices, variants) if self._is_native else self.dataset.__getitems__(indices))

    def make(self, hand: Hand, desk: Desk, made: Mapping[int, Any]) -> tuple[Any, SkippedRows]:
        request, count = self._request, len(hand.indices)
        mask: list[Any] = [row < hand.real for row in range(count)]
        skipped: SkippedRows = []
        if request.max_skipped is not None:
            fillers = _core.Fillers(hand.indices, hand.variants, hand.real, self._index_range(), request.max_skipped)
            hand, rows = self._with_fillers(hand, desk, made, fillers)
            mask, skipped = fillers.mask, fillers.skipped
        elif self._batched:
            rows = self._at_once(hand, desk)
        else:
            rows = [_unless_failed(made[row]) if row in made else self.sample(hand, row, desk) for row in range(count)]
        batch = self._join([sample for sample, _ in rows], hand, desk)
        batch = self._steps.join(batch, [apart for _, apart in rows], hand.indices, desk)
        if request.index_key is not None:
            add_key(batch, request.index_key, torch.tensor(hand.indices))
        if request.mask_key is not None:
            add_key(batch, request.mask_key, torch.tensor(mask, dtype=torch.bool))
        return batch, skipped

    def _index_range(self) -> int:
        rows = self.dataset.source if self._maps_native else self.dataset
        return rows._index_range if is_native(rows) else len(rows)

    def _at_once(self, hand: Hand, desk: Desk) -> list[Any]:
        if self._is_native:
            start = time.perf_counter()
            samples = self._read_all(hand.indices, hand.variants)
            desk.gather_seconds += time.perf_counter() - start
        else:
            samples = self._run_for_batch(hand, desk, self._read_all, hand.indices, hand.variants)
        if not self._steps:
            return [(sample, None) for sample in samples]
        rows = enumerate(zip(samples, hand.indices, strict=True))
        return [desk.run(row, i, hand.keys[row], self._steps.of_sample, sample, i) for row, (sample, i) in rows]

    def _with_fillers(
        self, hand: Hand, desk: Desk, made: Mapping[int, Any], fillers: _core.Fillers
    ) -> tuple[Hand, list[Any]]:
        now = hand._replace(indices=list(hand.indices), variants=list(hand.variants))
        rows: list[Any] = []
        while (row := len(rows)) < len(hand.indices):
            now.indices[row], now.variants[row] = fillers.row(row)  # type: ignore[index]
            is_made = row in made and now.indices[row] == hand.indices[row]
            result = _unless_failed(made[row]) if is_made else self.sample(now, row, desk)
            if isinstance(result, str):
                fillers.replace(row, result.encode(errors="backslashreplace"))
            else:
                rows.append(result)
        return now, rows


def numbers_and_lists(samples: list[Any]) -> dict[str, Any]:
    """Collates dicts that hold another library's objects: a field of numbers as a tensor, and any other as a list."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: default_collate(values) if all(isinstance(value, int | float) for value in values) else values
        for key, values in columns.items()
    }
