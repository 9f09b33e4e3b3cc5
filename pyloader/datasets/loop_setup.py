"""Readies a dataset for a loop: it looks for changed files, and sizes the chunk caches for the loop's order."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from pyloader import _core
from pyloader._util.cores import MOST_COPY_THREADS, usable_cores
from pyloader.datasets.blocks import LARGEST_BLOCK, OPEN_BYTES
from pyloader.datasets.chunk_cache import largest_sum
from pyloader.datasets.impl import DatasetImpl
from pyloader.sampling.shuffling import LANED
from pyloader.schema.layout import lay_out

_DOWNLOAD_THREADS, _LOCAL_BLOCK_THREADS, _REMOTE_BLOCK_THREADS = 8, 32, 64  # They mostly wait.
_SCAN_THREADS = 4  # A scan reads local files in order, and Arrow's pool keeps spare memory for each thread.
_AHEAD_BYTES = OPEN_BYTES // 2  # Of blocks that no lane has opened yet.
_WORTH_A_WARNING = 8  # Times the bound. The default lanes of default chunks stay below it.


@dataclass(frozen=True)
class LoopLimits:
    """What a loop must keep to, so that its chunks stay within their bound."""

    order: str = "stored"
    most_threads: int | None = None
    loads_ahead: bool = True


@contextlib.contextmanager
def reading(dataset: DatasetImpl, chunks: int, order: str) -> Iterator[LoopLimits]:
    """Lasts while a loop reads this many chunks of each source side by side; or, under some orders, all over them."""
    for leaf in dataset.leaves():
        if not any(leaf.provider in cache.footprints for cache in dataset.caches) and not leaf.inputs:
            leaf.provider.notice_changes(leaf.own_source())
    in_memory = [cache for cache in dataset.caches if not cache.on_disk]  # One at most.
    too_large = [cache for cache in dataset.caches if cache.on_disk and not cache.keeps_all]
    windows = dataset.windows()
    sizes = {cache: cache.window_sizes(windows, chunks * dataset.traits.reach) for cache in dataset.caches}
    bound, limits = sum(cache.room for cache in in_memory), LoopLimits(order)
    decoded = [provider for cache in in_memory for provider in cache.footprints]

    if order in ("full", *dataset.traits.leaps):  # A batch has rows of any chunks.
        needed = dataset.stored_chunks()
        fits = largest_sum(decoded, needed) <= bound
        if fits and all(2 * largest_sum(cache.footprints, needed) <= cache.room for cache in too_large):
            sizes |= {cache: cache.window_sizes(windows, needed) for cache in (*in_memory, *too_large)}
        else:
            remedy = "pack or select rows in their stored order" if order in LANED else 'use order="striped"'
            warnings.warn(
                f'under order="{order}", a batch loads a whole chunk for each of its rows, and these chunks do not all '
                f"fit in {'cache_bytes' if fits else 'memory_bytes'}. That is very slow: raise it, or {remedy}",
                stacklevel=1,
            )
            sizes = {cache: [0] * len(own) for cache, own in sizes.items()}
            limits = LoopLimits(order, loads_ahead=False)
            if not fits:  # Half of the bound is for the threads: each has one chunk, and its file or the last.
                bound //= 2
                limits = LoopLimits(order, max(1, bound // 2 // largest_sum(decoded, 1)), loads_ahead=False)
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


def read_ahead(
    dataset: DatasetImpl, limits: LoopLimits, plan: _core.Plan | None, enabled: bool, *, is_scan: bool = False
) -> _core.ReadAhead:
    """What to read ahead of a loop that reads the fields of `plan`, or else all. A scan keeps to `memory_bytes`."""
    traits, loaded = dataset.traits, [one for one in dataset.providers() if one.footprint]
    room = max((one.footprint.memory_bytes for one in loaded if one.footprint), default=0)
    chunk_threads = _DOWNLOAD_THREADS if traits.remote else min(usable_cores(), MOST_COPY_THREADS)
    in_ranges = [one for one in loaded if not any(one in cache.footprints for cache in dataset.caches)]
    in_blocks = enabled and (bool(in_ranges) or limits.order == "striped")
    local_threads = _SCAN_THREADS if is_scan else _LOCAL_BLOCK_THREADS
    if in_ranges:  # Those that decode mostly compute, and each keeps buffers of its own.
        local_threads = min(local_threads, 4 * usable_cores())
    return _core.ReadAhead(
        plan or _core.CompiledSchema(lay_out(dataset.schema.root)),
        chunk_threads * (enabled and limits.loads_ahead),
        (_REMOTE_BLOCK_THREADS if traits.remote else local_threads) * in_blocks,
        min(_AHEAD_BYTES, room // 2) if is_scan else _AHEAD_BYTES,
        _rows_in_a_block(dataset) if in_blocks and limits.order not in ("full", *traits.leaps) else 1,
        limits.order == "striped",
        in_blocks and limits.order == "full" and largest_sum(in_ranges, dataset.stored_chunks()) <= room,
    )


def _rows_in_a_block(dataset: DatasetImpl) -> int:
    """How many consecutive rows a block's worth of storage holds, in its sparsest source."""
    spans = [(one.size, len(one.blocks) * one.blocks.block_bytes) for one in dataset.indexed() if one.size]
    return min((int(LARGEST_BLOCK * rows / max(1, span)) for rows, span in spans), default=1)
