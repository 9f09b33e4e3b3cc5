"""Wraps any iterable so that its items arrive on the device, early."""

from __future__ import annotations

import copy as copying
import functools
import warnings
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

from pyloader import _core
from pyloader.base.arguments import byte_count, integer, paths
from pyloader.device.target import DeviceLike, Target
from pyloader.errors import UsageError
from pyloader.run.feed import Feed
from pyloader.run.loops import DeviceIterable, Offers
from pyloader.run.puller import Options, Puller
from pyloader.run.reuse import Reuse, check_rewinds, never_rewinds, reuse_of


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
        track_state: False hides the source's `state_dict`, which saves a deep copy of it for each item.
        ahead_bytes: Lowers `depth`, though not below 2, so that the tensors and arrays prepared ahead stay within this
            size. Each item counts as much as the largest so far.
        rewinds: For a source whose `__iter__` returns itself: whether that starts it over. True drops the items read
            ahead at a new loop, and False keeps them. Without it, only generators, built-in iterators and the iterators
            of torch's loaders are read ahead.
    """
    if not hasattr(type(iterable), "__iter__") and not hasattr(type(iterable), "__getitem__"):
        raise UsageError(f"prefetch needs something to loop over, not {type(iterable).__name__}")
    if collate_fn is not None and not callable(collate_fn):
        raise UsageError(f"collate_fn must be a function, not {collate_fn!r}")
    check_rewinds(iterable, rewinds)
    batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
    depth, ahead_bytes = integer("depth", depth, 0, 1 << 16), byte_count("ahead_bytes", ahead_bytes)
    options = Options(depth, batch_size, collate_fn, paths(keep_on_host), bool(copy), ahead_bytes, rewinds)
    stateful = track_state and all(callable(getattr(iterable, name, None)) for name in _STATE_METHODS)
    return _CLASSES[isinstance(iterable, Sized), bool(stateful)](iterable, Target(device), options)


@dataclass
class _Stream:
    """One iterator, and the loops that take from it. The note on its queue, if any, is the state to report."""

    puller: Puller
    feed: Feed
    reuse: Reuse
    loops: set[object] = field(default_factory=set)
    dropped: bool = False  # Whether items were pulled and not handed over.

    def drop(self) -> None:
        self.dropped |= self.feed.drop()


class Prefetcher(DeviceIterable):
    """What `prefetch` returns. Other public attributes, such as `set_epoch` and `dataset`, are the source's."""

    def __init__(self, source: Any, target: Target, options: Options) -> None:
        super().__init__(target, "source", "stage", "copy")
        self.source, self._options = source, options
        self._stream: _Stream | None = None  # The latest.
        self._warned: set[str] = set()

    def _offers(self, announce_last: Callable[[], None] | None) -> Offers:
        stream = self._next_stream()
        feed, take = stream.feed, stream.feed.queue.take
        closings, before, batches = feed.closings, feed.seconds(), 0

        def times() -> dict[str, float]:
            return {"batches": batches} | {name: total - before[name] for name, total in feed.seconds().items()}

        try:
            stream.loops.add(times)
            self._stopwatch.start(times)
            while not (entry := feed.peek(closings)).final:
                entry.shipment.receive()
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

    def _next_stream(self) -> _Stream:
        stream = self._stream if self._stream and not self._stream.feed.queue.inherited else None
        if not (stream and never_rewinds(self.source)):
            if stream and not (stream.reuse is Reuse.NONE and stream.loops):
                stream.feed.quiet()
            iterator, alone = _core.open_iterator(self.source)  # On this thread, since it may fork.
            if stream is None or iterator is not stream.puller.iterator:
                stream = self._open(iterator, reuse_of(self.source, iterator, self._options.rewinds, alone=alone))
            elif stream.reuse is not Reuse.GOES_ON:
                self._start_over(stream)
        if stream.feed.queue.note is None:
            stream.feed.queue.note = stream.puller.read_state()
        self._stream = stream
        return stream

    def _open(self, iterator: Any, reuse: Reuse) -> _Stream:
        depth = self._options.depth
        if depth and reuse is Reuse.UNKNOWN and iterator is self.source:
            depth = 0
            self._warn(
                "is not read ahead, since its __iter__ returns itself and may or may not start it over. "
                "Pass rewinds=True if it does, and rewinds=False if it goes on where it was"
            )
        puller = Puller(iterator, self._options, self._state_reader(), closes=reuse is Reuse.NONE)
        feed = Feed(puller, self._target, threads=1, depth=depth, ahead_bytes=self._options.ahead_bytes)
        self._loops.add(feed)
        return _Stream(puller, feed, reuse)

    def _start_over(self, stream: _Stream) -> None:
        stream.drop()
        if (stream.puller.forget(stream.feed.queue.taken) or stream.dropped) and stream.reuse is Reuse.UNKNOWN:
            self._warn(
                "gave the same iterator again, and items that were taken from it and not handed over are dropped. "
                "Unless it started over, they are lost: give prefetch the iterator itself, with rewinds=False"
            )
        stream.feed.queue.note, stream.dropped = None, False

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"this {type(self.source).__name__} {text}", stacklevel=5)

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
        state = self._stream.feed.queue.note if self._stream else None
        return self.source.state_dict() if state is None else copying.deepcopy(state[0])

    def load_state_dict(self, state: Any, **options: Any) -> None:
        """Drops the items read ahead, and gives the state and any options to the source."""
        if self._stream:
            self._stream.feed.close()
            self._stream.feed.quiet()
        self.source.load_state_dict(state, **options)
        self._stream = None

    def _state_reader(self) -> Callable[[], Any] | None:
        return self.source.state_dict  # type: ignore[no-any-return]


class SizedStatefulPrefetcher(SizedPrefetcher, StatefulPrefetcher):
    pass


_STATE_METHODS = ("state_dict", "load_state_dict")
_CLASSES = {
    (False, False): Prefetcher,
    (True, False): SizedPrefetcher,
    (False, True): StatefulPrefetcher,
    (True, True): SizedStatefulPrefetcher,
}
