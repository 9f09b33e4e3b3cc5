"""Shards that a function of the user's reads."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pyloader._util.checksums import checksum
from pyloader.errors import CorruptDataError, UsageError, add_note
from pyloader.formats.shards.base import BLOCK_BYTES, RECORD_BYTES, Block, Shards, damaged_from, weight
from pyloader.storage.cancellation import IsCancelled
from pyloader.storage.remote.urls import Address, is_url


class CustomShards(Shards):
    """Samples are kept pickled, since lanes share them, and `read` or a step may change the objects."""

    def __init__(self, shards: Sequence[Any], read: Callable[[Any], Iterable[Any]]) -> None:
        self._shards, self._read = shards, read
        self.name, self.names = f"{len(shards)} shards", [_name_of(*numbered) for numbered in enumerate(shards)]
        are_files = all(isinstance(shard, str | os.PathLike) and os.path.isfile(shard) for shard in shards)
        self.sizes = list(map(os.path.getsize, shards)) if are_files else [1] * len(shards)
        self.is_remote = not are_files
        are_paths = are_files or all(map(is_url, shards))
        self.identity = [[*map(os.path.basename, self.names)] if are_paths else checksum(shards), self.sizes]

    def blocks(self, shard: int, start: int, is_cancelled: IsCancelled) -> Iterator[Block]:
        first, records, size, ending = 0, list[tuple[bytes, int]](), 0, []
        try:
            samples = self._read(self._shards[shard])
            if isinstance(samples, Mapping | str | bytes):
                raise UsageError(f"read must yield a shard's samples, and has returned a {type(samples).__name__}")
            for sample in samples:
                records.append((pickle.dumps(sample, pickle.HIGHEST_PROTOCOL), weight(sample) + RECORD_BYTES))
                size += len(records[-1][0]) + RECORD_BYTES
                if size >= BLOCK_BYTES:
                    yield Block(first, first + len(records), size, functools.partial(_pick, records))
                    first, records, size = first + len(records), [], 0
        except CorruptDataError as error:
            end = first + len(records)
            reason = f"{self.place(shard, end)}: this and the rest of the shard cannot be read: {error}"
            ending = [damaged_from(end, CorruptDataError(reason))]
        except Exception as error:
            add_note(error, f"This was raised by read, at {self.place(shard, first + len(records))}.")
            raise
        yield from [Block(first, first + len(records), size, functools.partial(_pick, records))] * bool(records)
        yield from ending


def _pick(records: list[tuple[bytes, int]], offsets: list[int]) -> Iterator[tuple[Any, int]]:
    return ((pickle.loads(records[offset][0]), records[offset][1]) for offset in offsets)


def _name_of(number: int, shard: Any) -> str:
    if is_url(shard):
        return str(Address(shard))  # Without its credentials.
    return os.fsdecode(shard) if isinstance(shard, str | os.PathLike) else f"shard {number}"
