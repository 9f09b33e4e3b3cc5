"""Wraps any iterable so that its items arrive on the device, early."""

from __future__ import annotations

import copy as copying
import functools
import warnings
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

from pyloader import _core
from pyloader._util.arguments import byte_count, integer, paths
from pyloader.errors import UsageError
from pyloader.execution import executor
from pyloader.execution.loop import DeviceIterable, Offers, is_prepared
from pyloader.execution.python_threads import Feed
from pyloader.execution.transfer.target import DeviceLike, Target
from pyloader.loaders.prefetch_reuse import Reuse, check_rewinds, never_rewinds, reuse_of
from pyloader.loaders.prefetch_rollback import rollback_for
from pyloader.loaders.prefetch_source import PrefetchOptions, Puller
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
    return _CLASSES[isinstance(iterable, Sized), bool(stateful)](iterable, Target(device), options)


@dataclass
class _Stream:
    """One iterator, and the loops that take from it. The note on its queue, if any, is the state to report."""

    puller: Puller
    feed: Feed
    reuse: Reuse
    loops: set[object] = field(default_factory=set)
    dropped: bool = False  # Whether items were pulled and not handed over.
    is_ahead: bool = False  # From a loop's start until its end, or until the source has been rolled back.

    def drop(self) -> None:
        self.dropped |= self.feed.drop()

    @property
    def is_in_use(self) -> bool:
        return bool(self.loops) and not self.feed.closings

    def roll_back(self) -> None:
        """After a loop that was left early. It is put off while the thread is still inside the source."""
        feed, rollback = self.feed, self.puller.rollback
        if not (rollback and self.is_ahead and feed.queue.note) or self.is_in_use:
            return
        if not (feed.queue.inherited or executor.exiting or any(seat.locked() for seat in feed._seats)):
            rollback.apply(feed.queue.note.history, self.puller.history[-1])
            self.is_ahead = False


class Prefetcher(DeviceIterable):
    """What `prefetch` returns. Other public attributes, such as `set_epoch` and `dataset`, are the source's."""

    def __init__(self, source: Any, target: Target, options: PrefetchOptions) -> None:
        super().__init__(target, "source", "stage", "copy")
        self.source, self._options = source, options
        self._stream: _Stream | None = None  # The latest.
        self._rollback = rollback_for(source, tracks_state=isinstance(self, StatefulPrefetcher))
        self._warned = False

    def _offers(self, announce_last: Callable[[], None] | None) -> Offers:
        stream = self._next_stream()
        feed, take = stream.feed, stream.feed.queue.take
        closings, before, batches = feed.closings, feed.seconds(), 0

        def times() -> dict[str, float]:
            return {"batches": batches} | {name: total - before[name] for name, total in feed.seconds().items()}

        try:
            stream.loops.add(times)
            stream.is_ahead = True
            self._stopwatch.start(times)
            while not (entry := feed.peek(closings)).final:
                entry.pending_copy.receive()
                commit: Callable[[], object] = functools.partial(take, entry, entry.note)
                if announce_last:  # The entry behind this one tells, and needs its room.
                    commit, _ = object, commit()
                    if feed.peek(closings).final and not feed.peek(closings).error:
                        announce_last()
                batches += 1
                yield entry.item, commit
                del entry, commit  # If the user has dropped the item too, its memory can hold the next one.
            feed.pause()
            take(entry, feed.queue.note if entry.error else None)
            stream.is_ahead = False
            if entry.error:
                raise entry.error
        finally:
            stream.loops.discard(times)
            entry = None  # type: ignore[assignment]  # Its error's traceback holds this frame.
            if not stream.loops:
                feed.pause()
                if stream.reuse is not Reuse.GOES_ON or stream is not self._stream:
                    stream.drop()
            self._stopwatch.stop(times)
            if stream is self._stream:
                stream.roll_back()

    def close(self) -> None:
        """Stops any loop in progress, as a `break` would, and frees the memory kept for reuse. It can be used again."""
        super().close()
        if self._stream:
            self._stream.roll_back()

    def _next_stream(self) -> _Stream:
        stream = self._stream if self._stream and not self._stream.feed.queue.inherited else None
        if not (stream and never_rewinds(self.source)):
            if stream and not (stream.reuse is Reuse.NONE and stream.is_in_use):
                stream.feed.quiet()
                stream.roll_back()
            iterator, alone = _core.open_iterator(self.source)  # On this thread, since it may fork.
            if stream is None or iterator is not stream.puller.iterator:
                stream = self._open(iterator, reuse_of(self.source, iterator, self._options.rewinds, alone=alone))
            elif stream.reuse is not Reuse.GOES_ON:
                self._start_over(stream)
        if stream.feed.queue.note is None:
            stream.feed.queue.note = stream.puller.begin()
        self._stream = stream
        return stream

    def _open(self, iterator: Any, reuse: Reuse) -> _Stream:
        depth = self._options.depth
        if depth and reuse is Reuse.UNKNOWN and iterator is self.source:
            depth = 0
            self._warn_once(
                f"this {type(self.source).__name__} is not read ahead, since its __iter__ returns itself and may or "
                f"may not start it over. {_SAY_WHICH}"
            )
        if is_prepared(self.source):  # It would announce its last batch too early.
            depth = 0
        needs_none = reuse is Reuse.GOES_ON or self._options.rewinds or not (depth or self._around_loop)
        rollback = None if needs_none else self._rollback
        puller = Puller(iterator, self._options, self._state_reader(), rollback, closes=reuse is Reuse.NONE)
        feed = Feed(puller, self._target, threads=1, depth=depth, ahead_bytes=self._options.ahead_bytes)
        self._loops.add(feed)
        return _Stream(puller, feed, reuse)

    def _start_over(self, stream: _Stream) -> None:
        stream.drop()
        stream.dropped |= stream.puller.forget(stream.feed.queue.taken)
        if stream.dropped and stream.reuse is Reuse.UNKNOWN and not stream.puller.rollback:
            raise UsageError(
                f"this {type(self.source).__name__} gave the same iterator again, so the items that were read ahead "
                f"would be lost unless its __iter__ starts it over. {_SAY_WHICH}"
            )
        stream.feed.queue.note, stream.dropped = None, False

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(text, stacklevel=5)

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


class SizedPrefetcher(Prefetcher):
    def __len__(self) -> int:
        return -(-len(self.source) // (self._options.batch_size or 1))


class StatefulPrefetcher(Prefetcher):
    def state_dict(self) -> Any:
        """The source's state as of the last item handed over."""
        note = self._stream.feed.queue.note if self._stream else None
        return self._state_reader()() if note is None else copying.deepcopy(note.state)

    def load_state_dict(self, state: Any, **options: Any) -> None:
        """Drops the items read ahead, and gives the state and any options to the source."""
        if self._stream:
            self._stream.feed.close()
            self._stream.feed.quiet()
        self.source.load_state_dict(state, **options)
        self._stream, self._rollback = None, rollback_for(self.source, tracks_state=True)

    def _state_reader(self) -> Callable[[], Any]:
        if isinstance(
            self.source, EpochSampler
        ):  # Nothing stands between it and us, so it need not be told the steps done.
            return functools.partial(EpochSampler.state_dict, self.source)
        return self.source.state_dict  # type: ignore[no-any-return]


class SizedStatefulPrefetcher(SizedPrefetcher, StatefulPrefetcher):
    pass


_SAY_WHICH = "Pass rewinds=True if it does, and rewinds=False if it goes on where it was"
_STATE_METHODS = ("state_dict", "load_state_dict")
_CLASSES = {
    (False, False): Prefetcher,
    (True, False): SizedPrefetcher,
    (False, True): StatefulPrefetcher,
    (True, True): SizedStatefulPrefetcher,
}
