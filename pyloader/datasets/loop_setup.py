"""Readies a dataset for a loop: it looks for changed files, and sizes the chunk caches for the loop's order."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader.datasets.chunk_cache import largest_sum
from pyloader.datasets.impl import DatasetImpl

_DOWNLOAD_THREADS = 8  # They mostly wait.
_WORTH_A_WARNING = 8  # Times the bound. The default lanes of default chunks stay below it.


@dataclass(frozen=True)
class LoopLimits:
    """What a loop must keep to, so that its chunks stay within their bound."""

    most_threads: int | None = None
    loads_ahead: bool = True


@contextlib.contextmanager
def reading(dataset: DatasetImpl, chunks: int, order: str) -> Iterator[LoopLimits]:
    """Lasts while a loop reads this many chunks of each source side by side; or, under some orders, all over them."""
    for leaf in dataset.leaves():
        if not leaf.provider.footprint:
            leaf.provider.notice_changes(leaf.source)
    in_memory = [cache for cache in dataset.caches if not cache.on_disk]  # One at most.
    too_large = [cache for cache in dataset.caches if cache.on_disk and not cache.keeps_all]
    windows = dataset.windows()
    sizes = {cache: cache.window_sizes(windows, chunks * dataset.traits.reach) for cache in dataset.caches}
    bound, limits = sum(cache.room for cache in in_memory), LoopLimits()

    if order in ("full", *dataset.traits.leaps):  # A batch has rows of any chunks.
        needed = dataset.stored_chunks()
        fits = largest_sum(in_memory, needed) <= bound
        if fits and all(2 * largest_sum([cache], needed) <= cache.room for cache in too_large):
            sizes |= {cache: cache.window_sizes(windows, needed) for cache in (*in_memory, *too_large)}
        else:
            remedy = "pack or select rows in their stored order" if order == "windowed" else 'use order="windowed"'
            warnings.warn(
                f'under order="{order}", a batch loads a whole chunk for each of its rows, and these chunks do not all '
                f"fit in {'cache_bytes' if fits else 'memory_bytes'}. That is very slow: raise it, or {remedy}",
                stacklevel=1,
            )
            sizes = {cache: [0] * len(own) for cache, own in sizes.items()}
            limits = LoopLimits(loads_ahead=False)
            if not fits:  # Half of the bound is for the threads: each has one chunk, and its file or the last.
                bound //= 2
                limits = LoopLimits(max(1, bound // 2 // largest_sum(in_memory, 1)), loads_ahead=False)
    elif (kept := sum(cache.window_bytes(sizes[cache]) for cache in in_memory)) > _WORTH_A_WARNING * bound:
        warnings.warn(
            f"this loop keeps about {kept} bytes of chunks open side by side, and memory_bytes is {bound}. "
            "Lower lanes or a Budget's window, write smaller chunks, or raise memory_bytes",
            stacklevel=1,
        )
    with contextlib.ExitStack() as stack:
        for cache, own in sizes.items():
            stack.enter_context(cache.serving(own, bound))
        yield limits


def load_threads(dataset: DatasetImpl, limits: LoopLimits) -> int:
    """How many threads load chunks ahead of the loop."""
    if not limits.loads_ahead:
        return 0
    return _DOWNLOAD_THREADS if dataset.traits.remote else min(usable_cores(), MOST_COPY_THREADS)
