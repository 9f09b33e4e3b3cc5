"""One rank reads an `IterableDataset` for all, since the ranks' own copies of it need not agree."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from pyloader._util.arguments import has_state
from pyloader.accumulation.rows import count_rows
from pyloader.accumulation.split import split_batch
from pyloader.errors import StateError, UsageError
from pyloader.execution.loop import NewLoop
from pyloader.integrations.accelerate import announcing, partners_of
from pyloader.integrations.real_rows import RealRows
from pyloader.loaders.data_loader import DataLoader, StatelessDataLoader
from pyloader.loaders.data_loader_state import MIDDLE
from pyloader.loaders.prefetch import prefetch


class _Share(NamedTuple):
    batch: Any
    is_filler: bool
    is_last: bool


class Dispatcher(DataLoader[Any]):
    """A `DataLoader` whose batches rank 0 reads and sends to the others. Its state serves any number of ranks."""

    _is_midway = False  # At the latest batch.
    _real: RealRows | None = None  # No rows, if that batch is a filler.
    _state: dict[str, Any] | Exception | None = None  # The reader's, before it read a step ahead.

    def __init__(self, dataset: Any, accelerator: Any, **options: Any) -> None:
        super().__init__(dataset, **options)
        options |= {"device": None, "keep_on_host": (), "pin_memory": False}
        self._reader: DataLoader[Any] = DataLoader(dataset, **options)
        self._accelerator, self._partners = accelerator, partners_of(accelerator)
        self._shares: int = accelerator.num_processes // self._partners
        self._batches_a_step = 1 if accelerator.split_batches else self._shares

    def __len__(self) -> int:
        whole, rest = divmod(len(self._reader), self._batches_a_step)
        return whole + (rest > 0 and not self.drop_last)

    def in_step(self, start: NewLoop) -> Iterator[Any]:
        return announcing(self._accelerator, start, real_rows=lambda _: self._real, is_last=lambda: not self._is_midway)

    def _new_loop(self) -> Iterator[Any]:
        batches = self._received()
        if self._target is None:
            return batches
        return iter(prefetch(batches, self._target.resolve(), depth=0, keep_on_host=self.keep_on_host, copy=False))

    def _received(self) -> Iterator[Any]:
        ranks = self._accelerator.num_processes
        steps = self._steps() if self._accelerator.is_main_process else None
        received: list[Any] = [None]
        while True:
            dist.scatter_object_list(received, next(steps, [None] * ranks) if steps else None, src=0)
            if (share := received[0]) is None:
                return
            self._real, self._is_midway = RealRows([], 1) if share.is_filler else None, not share.is_last
            yield share.batch
            if share.is_last:
                return

    def _steps(self) -> Iterator[list[Any]]:
        """Yields a list for each step, with the `_Share` of each rank."""
        loop, size = iter(self._reader), self._batches_a_step

        def read() -> list[Any]:
            batches = list(itertools.islice(loop, size))
            return [] if len(batches) < size and self.drop_last else batches

        self._state, batches = None, read()
        while batches:
            state = self._reader_state() if has_state(self.dataset) else None
            following = read()
            self._state = state if following else None
            real = self._spread(batches)
            numbers = (rank // self._partners for rank in range(self._accelerator.num_processes))
            yield [_Share(real[number % len(real)], number >= len(real), not following) for number in numbers]
            batches = read() if self._reader._loaded else following  # A state may have been loaded meanwhile.

    def _spread(self, batches: list[Any]) -> list[Any]:
        """Cuts too few batches into more, so that a rank needs a filler only if there are fewer rows than ranks."""
        if len(batches) == self._shares or self.batch_size is None:
            return batches
        try:
            pieces = [1] * len(batches)
            rows = list(map(count_rows, batches))
            for _ in range(self._shares - len(batches)):
                pieces[max(range(len(batches)), key=lambda number: rows[number] / pieces[number])] += 1
            return [piece for batch, count in zip(batches, pieces, strict=True) for piece in split_batch(batch, count)]
        except UsageError:
            if self._accelerator.split_batches:
                raise
            return batches

    def _reader_state(self) -> dict[str, Any] | Exception:
        try:
            return self._reader.state_dict()
        except StateError as error:  # It matters only if a state is asked for.
            return error

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._state, Exception):
            raise self._state
        state = copy.deepcopy(self._state or self._reader.state_dict())
        return state | {"world_size": 1} | ({"phase": MIDDLE} if self._is_midway else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise StateError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
        if state.get("phase") == MIDDLE and state.get("world_size") != 1:
            raise StateError(
                "this state was saved while each rank read the stream for itself, and here rank 0 reads for all. To "
                "finish that epoch, give the Accelerator DataLoaderConfiguration(dispatch_batches=False)"
            )
        if self._accelerator.is_main_process:
            if state.get("rank"):
                raise StateError(f"rank 0 reads this stream for all, so it needs its own state, not {state['rank']}'s")
            self._reader.load_state_dict({**state, "world_size": self._accelerator.num_processes})
        self._state, self._is_midway = None, False

    def stats(self) -> dict[str, Any]:
        return self._reader.stats()

    def close(self) -> None:
        self._reader.close()


class StatelessDispatcher(StatelessDataLoader[Any], Dispatcher):  # type: ignore[misc]
    pass
