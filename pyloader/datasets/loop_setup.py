"""Readies the stored datasets behind a loop: it looks for changed files, and shares one bound on memory among them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader.formats.provider import CachedProvider, Window

if TYPE_CHECKING:
    from pyloader.datasets.native import NativeDataset

FULL_ORDER_BYTES = (
    512_000_000  # Up to this size, "auto" shuffles loaded chunks fully. They fit the default memory_bytes.
)
_DOWNLOAD_THREADS = 8  # They mostly wait.
_WORTH_A_WARNING = 8  # Times the bound. The default lanes of default chunks stay below it.


@dataclass(frozen=True)
class LoopLimits:
    most_threads: int | None = None
    loads_ahead: bool = True


@contextlib.contextmanager
def reading(dataset: NativeDataset, chunks: int, order: str) -> Iterator[LoopLimits]:
    """Lasts while a loop reads this many chunks of each source side by side; or, under some orders, all over them."""
    windows: dict[CachedProvider, int] = {}
    for stored, more in dataset._stored():
        stored._provider.notice_changes(stored._source)
        if isinstance(stored._provider, CachedProvider):
            windows[stored._provider] = windows.get(stored._provider, 0) + chunks * dataset._traits.reach + more
    decoded = [provider for provider in windows if provider.decoded_bytes]
    bound = max((provider.memory_bytes for provider in decoded), default=0)
    allowed, needed_chunks = LoopLimits(), _needed_chunks(dataset)
    largest = max((provider.largest_bytes for provider in decoded), default=1)
    fits = _largest_sum(decoded, needed_chunks) <= bound
    too_large = [provider for provider in windows if not provider.keeps_all_files]  # For the cache on the disk.
    fits_on_disk = all(2 * _largest_sum(too_large, needed_chunks) <= provider.room for provider in too_large)
    scattered = order in ("full", *dataset._traits.leaps)
    if scattered and fits and fits_on_disk:
        windows |= {provider: min(len(provider.chunk_rows), needed_chunks) for provider in (*decoded, *too_large)}
    elif scattered:
        remedy = "pack or select rows in their stored order" if order == "windowed" else 'use order="windowed"'
        warnings.warn(
            f'under order="{order}", a batch loads a whole chunk for each of its rows, and these chunks do not all fit '
            f"in {'cache_bytes' if fits else 'memory_bytes'}. That is very slow: raise it, or {remedy}",
            stacklevel=1,
        )
        windows = dict.fromkeys(windows, 0)
        bound //= 1 if fits else 2  # The other half is for the threads: each has one chunk, and its file or the last.
        allowed = LoopLimits(None if fits else max(1, bound // 2 // largest), loads_ahead=False)
    elif (needed := sum(_window_bytes(provider, windows[provider]) for provider in decoded)) > _WORTH_A_WARNING * bound:
        warnings.warn(
            f"this loop keeps about {needed} bytes of chunks open side by side, and memory_bytes is {bound}. "
            "Lower lanes or a Budget's window, write smaller chunks, or raise memory_bytes",
            stacklevel=1,
        )
    shares = _shares(decoded, bound)
    with contextlib.ExitStack() as stack:
        for provider, count in windows.items():
            stack.enter_context(provider.window(Window(count, shares.get(provider, 0))))
        yield allowed


def bytes_to_load(dataset: NativeDataset) -> int:
    """At most, to have all its rows at hand. It follows from the data alone, and not from how that was opened."""
    providers = {stored._provider for one in dataset._lineage() if not one._inputs for stored, _ in one._stored()}
    return _largest_sum([one for one in providers if isinstance(one, CachedProvider)], _needed_chunks(dataset))


def _needed_chunks(dataset: NativeDataset) -> int:
    """The most stored chunks that its rows lie in. For a view, these may be few."""
    more = max((more for _, more in dataset._stored()), default=0)
    return dataset._traits.chunks * dataset._traits.reach * (1 + more)


def _largest_sum(providers: Sequence[CachedProvider], chunks: int) -> int:
    return sum(sorted((size for provider in providers for size in provider.chunk_bytes), reverse=True)[:chunks])


def load_threads(dataset: NativeDataset, allowed: LoopLimits) -> int:
    if not allowed.loads_ahead:
        return 0
    return _DOWNLOAD_THREADS if dataset._traits.remote else min(usable_cores(), MOST_COPY_THREADS)


def _window_bytes(provider: CachedProvider, chunks: int) -> int:
    return min(provider.decoded_bytes, chunks * provider.traits.loaded_bytes)


def _shares(providers: Sequence[CachedProvider], bound: int) -> dict[CachedProvider, int]:
    """Equal ones, but that a small source leaves what it does not need to the others."""
    shares = {}
    for number, provider in enumerate(sorted(providers, key=lambda provider: provider.decoded_bytes)):
        shares[provider] = min(provider.decoded_bytes, bound // (len(providers) - number))
        bound -= shares[provider]
    return shares
