"""Readies the stored datasets behind a loop: it looks for changed files, and shares one bound on memory among them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyloader.base.cores import MOST_COPY_THREADS, usable_cores
from pyloader.origins.origin import LoadedOrigin, Window

if TYPE_CHECKING:
    from pyloader.datasets.native import NativeDataset

FULL_ORDER_BYTES = (
    512_000_000  # Up to this size, "auto" shuffles loaded chunks fully. They fit the default memory_bytes.
)
_DOWNLOAD_THREADS = 8  # They mostly wait.
_WORTH_A_WARNING = 8  # Times the bound. The default lanes of default chunks stay below it.


@dataclass(frozen=True)
class Allowed:
    most_threads: int | None = None
    loads_ahead: bool = True


@contextlib.contextmanager
def reading(dataset: NativeDataset, chunks: int, order: str) -> Iterator[Allowed]:
    """Lasts while a loop reads this many chunks of each source side by side; or, under some orders, all over them."""
    windows: dict[LoadedOrigin, int] = {}
    for stored, more in dataset._stored():
        stored._origin.notice_changes(stored._source)
        if isinstance(stored._origin, LoadedOrigin):
            windows[stored._origin] = windows.get(stored._origin, 0) + chunks * dataset._traits.reach + more
    decoded = [origin for origin in windows if origin.decoded_bytes]
    bound = max((origin.memory_bytes for origin in decoded), default=0)
    allowed, needed_chunks = Allowed(), _needed_chunks(dataset)
    largest = max((origin.largest_bytes for origin in decoded), default=1)
    fits = _largest_sum(decoded, needed_chunks) <= bound
    too_large = [origin for origin in windows if not origin.keeps_all_files]  # For the cache on the disk.
    fits_on_disk = all(2 * _largest_sum(too_large, needed_chunks) <= origin.room for origin in too_large)
    scattered = order in ("full", *dataset._traits.leaps)
    if scattered and fits and fits_on_disk:
        windows |= {origin: min(len(origin.chunk_rows), needed_chunks) for origin in (*decoded, *too_large)}
    elif scattered:
        remedy = "pack or select rows in their stored order" if order == "windowed" else 'use order="windowed"'
        warnings.warn(
            f'under order="{order}", a batch loads a whole chunk for each of its rows, and these chunks do not all fit '
            f"in {'cache_bytes' if fits else 'memory_bytes'}. That is very slow: raise it, or {remedy}",
            stacklevel=1,
        )
        windows = dict.fromkeys(windows, 0)
        bound //= 1 if fits else 2  # The other half is for the threads: each has one chunk, and its file or the last.
        allowed = Allowed(None if fits else max(1, bound // 2 // largest), loads_ahead=False)
    elif (needed := sum(_window_bytes(origin, windows[origin]) for origin in decoded)) > _WORTH_A_WARNING * bound:
        warnings.warn(
            f"this loop keeps about {needed} bytes of chunks open side by side, and memory_bytes is {bound}. "
            "Lower lanes or a Budget's window, write smaller chunks, or raise memory_bytes",
            stacklevel=1,
        )
    shares = _shares(decoded, bound)
    with contextlib.ExitStack() as stack:
        for origin, count in windows.items():
            stack.enter_context(origin.window(Window(count, shares.get(origin, 0))))
        yield allowed


def bytes_to_load(dataset: NativeDataset) -> int:
    """At most, to have all its rows at hand. It follows from the data alone, and not from how that was opened."""
    origins = {stored._origin for one in dataset._lineage() if not one._inputs for stored, _ in one._stored()}
    return _largest_sum([one for one in origins if isinstance(one, LoadedOrigin)], _needed_chunks(dataset))


def _needed_chunks(dataset: NativeDataset) -> int:
    """The most stored chunks that its rows lie in. For a view, these may be few."""
    more = max((more for _, more in dataset._stored()), default=0)
    return dataset._traits.chunks * dataset._traits.reach * (1 + more)


def _largest_sum(origins: Sequence[LoadedOrigin], chunks: int) -> int:
    return sum(sorted((size for origin in origins for size in origin.chunk_bytes), reverse=True)[:chunks])


def load_threads(dataset: NativeDataset, allowed: Allowed) -> int:
    if not allowed.loads_ahead:
        return 0
    return _DOWNLOAD_THREADS if dataset._traits.remote else min(usable_cores(), MOST_COPY_THREADS)


def _window_bytes(origin: LoadedOrigin, chunks: int) -> int:
    return min(origin.decoded_bytes, chunks * origin.traits.loaded_bytes)


def _shares(origins: Sequence[LoadedOrigin], bound: int) -> dict[LoadedOrigin, int]:
    """Equal ones, but that a small source leaves what it does not need to the others."""
    shares = {}
    for number, origin in enumerate(sorted(origins, key=lambda origin: origin.decoded_bytes)):
        shares[origin] = min(origin.decoded_bytes, bound // (len(origins) - number))
        bound -= shares[origin]
    return shares
