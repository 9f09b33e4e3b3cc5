"""A job makes batches with the user's code, in the same way on a thread and in a worker process."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pyloader import _core
from pyloader._util import randomness
from pyloader.errors import add_note
from pyloader.execution import collation

__reads_by_index__ = True  # So `mix` and `weighted` refuse to be indexed by code that this module calls.

Collate = Callable[[Any], Any]
WHOLE_BATCH = -1  # In place of a row.
STOPPED = "the dataset or collate_fn raised StopIteration in the middle of an epoch"
_SLOWEST = 10


class BatchIndices(NamedTuple):
    """The rows of one batch: a task for a job."""

    indices: Any
    variants: Sequence[int] = ()  # For a pack: which arrangement of its documents each row comes from.
    real: int = 0  # How many are not fillers.
    keys: Sequence[int] = ()  # Empty unless the draws are keyed.
    request: Any = None  # An `IteratorRequest`, for an iterable, which has no indices.
    turn: _core.RowSharing | None = None  # Its place in the queue, if a thread makes it ahead.

    def batch_key(self) -> int | None:
        return randomness.batch_key(self.keys) if self.keys else None

    def describe(self, row: int) -> str:
        """Names one of its rows, or all of them, in an error."""
        return describe(row, self.indices if row == WHOLE_BATCH or self.request else list(self.indices)[row])


class Slowest:
    """The samples that took longest, each once."""

    def __init__(self) -> None:
        self.samples: list[tuple[Any, float]] = []  # Index and seconds, slowest first.
        self.threshold = 0.0  # A faster sample would not be among them.

    def add(self, samples: Iterable[tuple[Any, float]]) -> None:
        by_name = {repr(sample[0]): sample for sample in sorted([*self.samples, *samples], key=lambda one: one[1])}
        self.samples = sorted(by_name.values(), key=lambda one: -one[1])[:_SLOWEST]
        self.threshold = self.samples[-1][1] if len(self.samples) == _SLOWEST else 0.0


class WorkerContext:
    """Calls the user's code: it keys the random draws, times each sample, and names the sample in an error.

    This base class serves the user's own process, where only `rng()` is keyed. Any number of threads may share it.
    """

    def __init__(self, slowest: Slowest) -> None:
        self.slowest = slowest
        self.source_seconds = self.gather_seconds = 0.0
        self._progress: Any = [WHOLE_BATCH]
        self._key: Callable[[int], None] = randomness.key_rng

    def run(self, row: int, index: Any, key: int | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the user's code for one row, or for the whole batch. `index` is what errors and statistics call it."""
        self._progress[0] = row
        if key is not None:
            self._key(key)
        start = time.perf_counter()
        try:
            result = function(*arguments)
        except Exception as error:
            self.name_sample(error, describe(row, index))
            raise
        seconds = time.perf_counter() - start
        self._progress[0] = WHOLE_BATCH
        self.source_seconds += seconds
        if seconds > self.slowest.threshold and row != WHOLE_BATCH:
            self.slowest.add([(index, seconds)])
        return result

    def run_for_batch(self, task: BatchIndices, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.run(WHOLE_BATCH, task.indices, task.batch_key(), function, *arguments)

    def name_sample(self, error: Exception, name: str) -> None:
        add_note(error, f"This was raised for {name}.")

    def store_early(self, sample: Any, row: int, rows: int) -> Any:
        """Lets a worker copy a sample into its batch at once. Returns what stands for the sample until `collate`."""
        return sample

    def collate(self, samples: Sequence[Any], *, stored_early: bool = False) -> Any:
        return collation.collate(samples)


def describe(row: int, index: Any) -> str:
    """Names a sample in an error. For `WHOLE_BATCH`, `index` has all the indices."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if index is None:
        return "a sample of the iterable"
    text = repr(index)
    return f"{'the batch of samples' if row == WHOLE_BATCH else 'sample'} {text[:1000]}{'...' * (len(text) > 1000)}"


class EarlierError(Exception):
    """Stands for an error that a row raised earlier, perhaps in another worker. Its argument describes that one."""


class Job(abc.ABC):
    dataset: Any
    _collate: Collate | None = None  # The user's.
    shares_rows = False  # Whether it has `sample`, so that several workers can make one batch.

    def code(self) -> dict[str, Any]:
        """The user's objects that it calls, by names that do not depend on how it is run."""
        return {"dataset": self.dataset, "collate_fn": self._collate}

    @abc.abstractmethod
    def make(self, task: BatchIndices, context: WorkerContext, made: Mapping[int, Any]) -> tuple[Any, Any]:
        """A batch, and the details for its report. `made` has what `sample` gave already, or an `EarlierError`."""

    def sample(self, task: BatchIndices, row: int, context: WorkerContext) -> Any:
        raise NotImplementedError

    def cancel(self) -> None:  # noqa: B027
        """Lets the batches that are being made end early, with an error."""

    def make_in_process(self, task: BatchIndices, context: WorkerContext) -> tuple[Any, Any]:
        """Makes a whole batch on this thread, and leaves its `rng()` unkeyed."""
        try:
            return self.make(task, context, {})
        except StopIteration as error:
            raise RuntimeError(STOPPED) from error
        finally:
            randomness.key_rng(None)
