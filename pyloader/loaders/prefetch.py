"""Wraps any iterable so that its items arrive on the device, early."""

from __future__ import annotations

import copy as copying
import functools
import warnings
from collections.abc import Callable, Iterable, Sized
from typing import Any

from pyloader import _core
from pyloader._util.arguments import byte_count, integer, paths
from pyloader.errors import UsageError
from pyloader.execution.loop import DeviceIterable, Loop, is_prepared, run_epoch
from pyloader.execution.python_threads import ThreadExecutor
from pyloader.execution.transfer.target import DeviceLike, Target, TransferOptions
from pyloader.loaders.prefetch_epoch import OpenIterator, PrefetchEpoch, Reuse, check_rewinds, never_rewinds, reuse_of
from pyloader.loaders.prefetch_rollback import rollback_for
from pyloader.loaders.prefetch_source import IteratorWork, PrefetchOptions
from pyloader.sampling.epoch_sampler import EpochSampler


def prefetch(
    iterable: Iterable[Any],
    device: DeviceLike = None,
    *,
    depth: int = 2,
    batch_size: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    keep_on_host: Iterable[str | int] = (),
    copy: bool = True,
    track_state: bool = True,
    ahead_bytes: int | str = "1GB",
    rewinds: bool | None = None,
) -> Prefetcher:
    """Yields what a plain loop over `iterable` would, in order, with every tensor on `device`.

    The result has `len`, and `state_dict` with `load_state_dict`, only if the source does.

    Mappings, lists, tuples, deques, dataclasses, `SimpleNamespace` and `BatchEncoding` arrive as new objects of the
    same type. Numeric numpy arrays arrive as tensors. For an object with its own `to`, that method is called on a copy.
    Anything else arrives as it is.

    `iter(source)` is called on your thread, and every `next` on another. That thread has your gradient mode, current
    stream and context variables, but not your autocast or default device. An exception arrives after the items before
    it.

    A `break` stops the thread, and waits up to a second for the source. The next loop gives what it would after a plain
    loop, although some items were read ahead:

    - A source with a state is rolled back. For that, an earlier state is loaded, and the last items are taken again.
    - For a generator, a file or another built-in iterator, the next loop begins with those items.
    - A source that makes a new iterator for each loop is taken to start over, so the items are dropped. If it keeps its
      position instead, pass `iter(source)`.
    - Any other source needs `rewinds`. Without it, one that is its own iterator is not read ahead, and for one that
      holds an iterator the next loop is refused.

    Args:
        iterable: Anything that a `for` loop takes.
        device: By default the current accelerator, else the CPU. A device that is not there is an error.
        depth: How many items a thread prepares ahead. With 0 there is no thread, and yours pulls each item.
        batch_size: Groups this many items, as `DataLoader` does.
        collate_fn: Joins a group, in place of torch's `default_collate`. Without `batch_size`, it maps each item.
        keep_on_host: Dotted paths that stay where they are. Each must exist in the first item.
        copy: False promises that the source never overwrites what it has yielded. That saves the copy of data that is
            already pinned, or already on the device.
        track_state: False hides the source's `state_dict`, which saves a deep copy of it for each item. The source is
            then not rolled back after a `break`.
        ahead_bytes: Lowers `depth`, though not below 2, so that the tensors and arrays prepared ahead stay within this
            size. Each item counts as much as the largest so far.
        rewinds: For a source that gives every loop the same iterator, such as itself: whether `__iter__` starts it
            over. True drops the items read ahead at a new loop, and False keeps them. Generators, built-in iterators
            and the iterators of torch's loaders do not need it.
    """
    if not hasattr(type(iterable), "__iter__") and not hasattr(type(iterable), "__getitem__"):
        raise UsageError(f"prefetch needs something to loop over, not {type(iterable).__name__}")
    if collate_fn is not None and not callable(collate_fn):
        raise UsageError(f"collate_fn must be a function, not {collate_fn!r}")
    check_rewinds(iterable, rewinds)
    batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
    depth, ahead_bytes = integer("depth", depth, 0, 1 << 16), byte_count("ahead_bytes", ahead_bytes)
    options = PrefetchOptions(depth, batch_size, collate_fn, paths(keep_on_host), bool(copy), ahead_bytes, rewinds)
    stateful = track_state and all(callable(getattr(iterable, name, None)) for name in _STATE_METHODS)
    if is_prepared(iterable):  # Accelerate's loaders have those methods even where they fail.
        stateful = stateful and getattr(iterable, "use_stateful_dataloader", True)
    if isinstance(iterable, Sized):
        return (SizedStatefulPrefetcher if stateful else SizedPrefetcher)(iterable, Target(device), options)
    return (StatefulPrefetcher if stateful else Prefetcher)(iterable, Target(device), options)


class Prefetcher(DeviceIterable):
    """What `prefetch` returns. Other public attributes, such as `set_epoch` and `dataset`, are the source's."""

    def __init__(self, source: Any, target: Target, options: PrefetchOptions) -> None:
        super().__init__(target, "source", "stage", "copy")
        self.source, self._options = source, options
        self._latest: OpenIterator | None = None
        self._rollback = rollback_for(source, tracks_state=isinstance(self, StatefulPrefetcher))
        self._warned = False

    def _new_loop(self) -> Loop:
        epoch = PrefetchEpoch(self.source, self._open_or_reuse)
        return Loop(run_epoch(epoch, self._stopwatch), epoch.is_over)

    def close(self) -> None:
        """Stops any loop in progress, as a `break` would, and frees the memory kept for reuse. It can be used again."""
        super().close()
        if self._latest:
            self._latest.roll_back()

    def _open_or_reuse(self) -> OpenIterator:
        opened = self._latest if self._latest and not self._latest.executor.queue.inherited else None
        if not (opened and never_rewinds(self.source)):
            if opened and not (opened.reuse is Reuse.NONE and opened.is_in_use):
                opened.executor.pause_and_wait()
                opened.roll_back()
            iterator, alone = _core.open_iterator(self.source)  # On this thread, since it may fork.
            if opened is None or iterator is not opened.work.iterator:
                opened = self._open(iterator, reuse_of(self.source, iterator, self._options.rewinds, alone=alone))
            elif opened.reuse is not Reuse.GOES_ON:
                self._start_over(opened)
        if opened.executor.queue.note is None:
            opened.executor.queue.note = opened.work.begin()
        if self._latest:
            self._latest.is_latest = self._latest is opened
        self._latest = opened
        return opened

    def _open(self, iterator: Any, reuse: Reuse) -> OpenIterator:
        options, depth = self._options, self._options.depth
        if depth and reuse is Reuse.UNKNOWN and iterator is self.source:
            depth = 0
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"this {type(self.source).__name__} is not read ahead, since its __iter__ returns itself and may "
                    f"or may not start it over. {_SAY_WHICH}",
                    stacklevel=5,
                )
        if is_prepared(self.source):  # It would announce its last batch too early.
            depth = 0
        needs_none = reuse is Reuse.GOES_ON or options.rewinds or not (depth or self._around_loop)
        rollback = None if needs_none else self._rollback
        work = IteratorWork(iterator, options, self._state_reader(), rollback, closes=reuse is Reuse.NONE)
        # A group is made of copies already, but a collate_fn may return a buffer that it refills.
        copies = options.copy and not (options.batch_size and options.collate_fn is None)
        transfer = TransferOptions(self._target, depth, options.ahead_bytes, options.keep_on_host, copies=copies)
        executor = ThreadExecutor(work, transfer)
        self._open_loops.add(executor)
        return OpenIterator(work, executor, reuse)

    def _start_over(self, opened: OpenIterator) -> None:
        opened.drop()
        opened.dropped |= opened.work.forget(opened.executor.queue.taken)
        if opened.dropped and opened.reuse is Reuse.UNKNOWN and not opened.work.rollback:
            raise UsageError(
                f"this {type(self.source).__name__} gave the same iterator again, so the items that were read ahead "
                f"would be lost unless its __iter__ starts it over. {_SAY_WHICH}"
            )
        opened.executor.queue.note, opened.dropped = None, False

    def _state_reader(self) -> Callable[[], Any] | None:
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source" or name in _STATE_METHODS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "batch_size" and self._options.batch_size:
            return self._options.batch_size
        return getattr(self.source, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self._target, self._options)


def batch_source(loader: Any) -> Any:
    """What makes a loader's batches: the loader itself, or the source of a `prefetch` that does not regroup them."""
    while isinstance(loader, Prefetcher) and not loader._options.batch_size:
        loader = loader.source
    return loader


class SizedPrefetcher(Prefetcher):
    def __len__(self) -> int:
        return -(-len(self.source) // (self._options.batch_size or 1))


class StatefulPrefetcher(Prefetcher):
    def state_dict(self) -> Any:
        """The source's state as of the last item handed over."""
        note = self._latest.executor.queue.note if self._latest else None
        return self._state_reader()() if note is None else copying.deepcopy(note.state)

    def load_state_dict(self, state: Any, **options: Any) -> None:
        """Drops the items read ahead, and gives the state and any options to the source."""
        if self._latest:
            self._latest.is_latest = False
            self._latest.executor.close()
            self._latest.executor.pause_and_wait()
        self.source.load_state_dict(state, **options)
        self._latest, self._rollback = None, rollback_for(self.source, tracks_state=True)

    def _state_reader(self) -> Callable[[], Any]:
        # Nothing stands between such a sampler and us, so it need not be told the steps done.
        if isinstance(self.source, EpochSampler):
            return functools.partial(EpochSampler.state_dict, self.source)
        return self.source.state_dict  # type: ignore[no-any-return]


class SizedStatefulPrefetcher(SizedPrefetcher, StatefulPrefetcher):
    pass


_SAY_WHICH = "Pass rewinds=True if it does, and rewinds=False if it goes on where it was"
_STATE_METHODS = ("state_dict", "load_state_dict")
