"""Wraps any iterable so that its items arrive on the device, early."""

from __future__ import annotations

import copy as copying
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch

from pyloader.base.arguments import byte_count, integer, paths
from pyloader.base.cores import MOST_COPY_THREADS, usable_cores
from pyloader.base.tree import attributes
from pyloader.device.mover import Mover
from pyloader.device.target import DeviceLike, Target
from pyloader.errors import UsageError
from pyloader.run.feed import Feed
from pyloader.run.loops import DeviceIterable
from pyloader.run.puller import Options, Puller, Snapshot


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
) -> Prefetcher:
    """Yields what a plain loop over `iterable` would, in order, with every tensor on `device`.

    The result has `len`, and `state_dict` with `load_state_dict`, only if the source does.

    Args:
        device: By default the current accelerator, else the CPU.
        depth: How many items a thread prepares ahead. With 0, the caller's thread pulls each.
        batch_size: Groups this many items, as `DataLoader` does.
        collate_fn: Joins a group, in place of torch's `default_collate`. Without `batch_size`, it maps each item.
        keep_on_host: Dotted paths that stay where they are.
        copy: False promises that the source never overwrites what it has yielded, which saves a copy.
        track_state: False hides the source's `state_dict`, which saves a snapshot of it for each item.
        ahead_bytes: Lowers `depth`, though not below 2, so that the tensors prepared ahead stay within this size.
    """
    if not hasattr(type(iterable), "__iter__") and not hasattr(type(iterable), "__getitem__"):
        raise UsageError(f"prefetch needs something to loop over, not {type(iterable).__name__}")
    if collate_fn is not None and not callable(collate_fn):
        raise UsageError(f"collate_fn must be a function, not {collate_fn!r}")
    batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
    depth, ahead_bytes = integer("depth", depth, 0, 1 << 16), byte_count("ahead_bytes", ahead_bytes)
    options = Options(depth, batch_size, collate_fn, paths(keep_on_host), bool(copy), ahead_bytes)
    stateful = track_state and all(callable(getattr(iterable, name, None)) for name in _STATE_METHODS)
    return _CLASSES[isinstance(iterable, Sized), bool(stateful)](iterable, Target(device), options)


class Prefetcher(DeviceIterable):
    """What `prefetch` returns. Other public attributes, such as `set_epoch` and `dataset`, are the source's."""

    def __init__(self, source: Any, target: Target, options: Options) -> None:
        super().__init__(target, "source", "stage", "copy")
        self.source, self._options = source, options
        self._feed: Feed | None = None  # The latest.
        self._lasting: Iterator[Any] | None = None  # Its iterator, if the next loop may go on with that.
        self._users: dict[Feed, int] = {}
        self._state: Snapshot = None  # None while the source's own state is the one to report.

    def _loop(self, announce_last: Callable[[], None] | None) -> Iterator[Any]:
        feed = self._next_feed()
        before, batches = feed.seconds(), 0

        def times() -> dict[str, float]:
            return {"batches": batches} | {name: total - before[name] for name, total in feed.seconds().items()}

        self._stopwatch.start(times)
        self._users[feed] = self._users.get(feed, 0) + 1
        try:
            feed.resume()
            while True:
                batch, shipment, state, error, final = feed.take()
                if final:
                    break
                shipment.receive()
                if feed is self._feed:
                    self._state = state
                if announce_last and feed.peek().final and not feed.peek().error:
                    announce_last()
                batches += 1
                yield batch
                del batch  # If the user has dropped it too, its memory can hold the next one.
            if feed is self._feed:
                self._lasting, self._state = None, self._state if error else None
            if error:
                raise error
        finally:
            error = None
            self._stopwatch.stop(times)
            self._users[feed] -= 1
            if not self._users[feed]:
                del self._users[feed]
                feed.close()
                if self._lasting is None or feed is not self._feed:
                    feed.drop_entries()

    def _next_feed(self) -> Feed:
        source, earlier = self.source, self._feed
        kept = earlier if earlier and self._lasting is not None and not earlier.inherited else None
        if kept and self._lasting is source and not attributes(source):  # A generator, say: iter() does nothing to it.
            return kept
        if kept or earlier not in self._users:
            self._quiet_source()
        before = attributes(source) if kept else {}
        iterator = iter(source)  # Here, since it may fork.
        members = attributes(source)
        # An `__iter__` that returns the same iterator may have rewound it, which shows in the source's attributes.
        if kept and iterator is self._lasting and _same_members(before, members):
            return kept

        # An iterator that the source keeps, such as its open file, is not ours to close.
        ours = iterator is not source and not any(iterator is member for member in members.values())
        lasts = iterator is source or (not ours and isinstance(iterator, Generator))
        puller = Puller(iterator, self._options, self._state_reader(), closes=ours)
        open_mover = functools.partial(_open_mover, self._target.native(), self.device, self._options)
        limits = self._options.depth, self._options.ahead_bytes
        self._feed = Feed(puller.pull, *limits, self.device, open_mover, None if lasts else puller.close)
        self._lasting, self._state = iterator if lasts else None, puller.read_state()
        self._loops.add(self._feed)
        return self._feed

    def _quiet_source(self) -> None:
        """Waits until no thread of ours is inside the source."""
        if self._feed:
            self._feed.close()
            self._feed.join()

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


def _open_mover(target: Any, device: torch.device, options: Options, traffic: Any) -> Mover:
    threads = min(usable_cores(), MOST_COPY_THREADS) if options.depth else 1
    return Mover(target.open_stager(traffic, threads, options.copy), device, options.keep_on_host, options.copy)


def _same_members(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    return before.keys() == after.keys() and all(after[name] is member for name, member in before.items())


class SizedPrefetcher(Prefetcher):
    def __len__(self) -> int:
        return -(-len(self.source) // (self._options.batch_size or 1))


class StatefulPrefetcher(Prefetcher):
    def state_dict(self) -> Any:
        """The source's state as of the last item handed over."""
        return self.source.state_dict() if self._state is None else copying.deepcopy(self._state[0])

    def load_state_dict(self, state: Any) -> None:
        """Drops the items read ahead, and gives the state to the source."""
        self._quiet_source()
        self.source.load_state_dict(state)
        self._feed, self._state = None, None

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
