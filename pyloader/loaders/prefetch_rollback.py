"""Undoes what `prefetch` has read ahead, so that a source is left as a plain loop would have left it."""

from __future__ import annotations

import abc
import copy
import itertools
import pickle
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from pyloader import _core
from pyloader._util import generators
from pyloader._util.arguments import has_state
from pyloader._util.tree import Tree
from pyloader.execution.jobs.hugging_face_streams import is_hugging_face_stream
from pyloader.loaders.data_loader import DataLoader as OurDataLoader
from pyloader.loaders.loader import Loader
from pyloader.sampling.epoch_sampler import EpochSampler


class Position(NamedTuple):
    items: int  # Those that this loop had pulled.
    state: Any


History = tuple[Position, ...]  # The latest positions of a loop, in order.


class Rollback(abc.ABC):
    """For the part of a source that may keep its place between loops."""

    @abc.abstractmethod
    def read(self, source_state: Any) -> Any:
        """Is called after each item, with a copy of the whole source's state if that has one."""

    @abc.abstractmethod
    def apply(self, handed: History, pulled: Position) -> None:
        """Goes back from the last item that was pulled to the last that was handed over. It can be repeated."""


def rollback_for(source: Any, *, tracks_state: bool) -> Rollback | None:
    parts = [(source, 1)]  # Each with how many of its items make one of the source's.
    if isinstance(source, Loader):
        parts = [(source.sampler, 1)]
    elif isinstance(source, DataLoader):
        size = source.batch_size or 1
        own = [] if type(source).__iter__ in (DataLoader.__iter__, OurDataLoader.__iter__) else parts
        stream = [(source.dataset, size)] * isinstance(source.dataset, IterableDataset)
        parts = [(source.batch_sampler, 1), (source.sampler, size), *stream, *own]
    for part, size in parts:
        if isinstance(part, EpochSampler):
            return _StepBack(part)
        if tracks_state and has_state(part):
            # Workers read ahead in a plain loop too. A Hugging Face stream starts over, and is slow to seek in.
            has_workers = isinstance(source, DataLoader) and source.num_workers
            return None if has_workers or is_hugging_face_stream(part) else _Replay(part, size, is_whole=part is source)
    return None


class _StepBack(Rollback):
    """Our own epochs count the steps of a loop, so that count is set back."""

    def __init__(self, epochs: EpochSampler) -> None:
        self._epochs = epochs

    def read(self, source_state: Any) -> Any:
        loop = self._epochs.latest_loop
        return (loop, loop.done, len(loop.waiting)) if loop else (None, 0, 0)

    def apply(self, handed: History, pulled: Position) -> None:
        (current, done, waiting), loop = handed[-1].state, pulled.state[0]
        if loop is None or (loop is not current and handed[-1].items):
            return
        if loop is not current:
            done = waiting = 0
        self._epochs.rewind_loop(loop, done, waiting)


class _Replay(Rollback):
    """Loads an earlier state, and takes the last items again.

    Loading the last item's own state would not do: a source that starts over at each `iter`, unless it has just been
    given a state, would then resume. After a replay, each kind of source does what it does after any `break`.
    """

    def __init__(self, part: Any, size: int, *, is_whole: bool) -> None:
        self._part, self._size, self._is_whole = part, size, is_whole
        self._first: list[Any] = []  # Its state before the first loop.
        self._unfinished = False

    def read(self, source_state: Any) -> Any:
        state = source_state if self._is_whole else self._state()
        self._first = self._first or [state]
        return state

    def apply(self, handed: History, pulled: Position) -> None:
        if not self._unfinished:
            state = self._state()
            # As by `set_epoch`. A state that differs each time it is asked for cannot tell.
            was_moved = not _same(state, pulled.state) and _same(state, self._state())
            if was_moved or _same(state, handed[-1].state):
                return
        self._unfinished, outside = True, generators.states_of(generators.GLOBAL)
        try:
            self._replay(handed[0], handed[-1])
        finally:
            generators.restore(generators.GLOBAL, outside)
        self._unfinished = False

    def _replay(self, start: Position, end: Position) -> None:
        if self._stays_loaded(start.state if start.items else end.state):
            self._load(self._first[0])
            return
        count = (end.items - start.items) * self._size
        for state, items in (start.state, count), (end.state, 1):  # Some states name the last item, and not the next.
            self._load(state)
            self._take(items)
            if _same(self._state(), end.state):
                return
        if start.items:
            self._load(start.state)
            self._take(count)
        else:  # The first item did not follow from the state before it, so the source starts over at each loop.
            self._load(end.state)
            self._take(2)

    def _stays_loaded(self, state: Any) -> bool:
        """Whether every loop starts at the state that was last loaded, so that it must not be left with one of ours."""
        self._load(state)
        first, second = ((self._take(2), self._state()) for _ in range(2))
        return bool(first[0]) and _same(first, second) and not _same(first[1], state)

    def _state(self) -> Any:
        return copy.deepcopy(self._part.state_dict())

    def _load(self, state: Any) -> None:
        self._part.load_state_dict(copy.deepcopy(state))

    def _take(self, count: int) -> int:
        """A loop that is left after so many items. Returns how many there were."""
        iterator, alone = _core.open_iterator(self._part)
        taken = sum(1 for _ in map(next, itertools.repeat(iterator, count)))
        if alone and hasattr(iterator, "close"):
            iterator.close()
        return taken


def _same(first: Any, second: Any) -> bool:
    one, other = (Tree(state) for state in (first, second))
    return one.paths == other.paths and all(map(_same_leaf, one.leaves, other.leaves))


def _same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Generator) and isinstance(other, torch.Generator):
        one, other = one.get_state(), other.get_state()
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one, other)
    try:
        return (one == other) is True or pickle.dumps(one) == pickle.dumps(other)
    except Exception:
        return False
