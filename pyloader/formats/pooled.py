"""The chunks of several origins, behind one cache."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Iterable, Sequence

from pyloader.formats.provider import CachedProvider, ChunkProvider, Loaded
from pyloader.schema import datetimes
from pyloader.schema.serial import to_json
from pyloader.schema.types import Type
from pyloader.storage.manifest import digest


def pools_for(providers: Iterable[ChunkProvider]) -> list[Pooled]:
    """For origins that are read in turn, and do not fit together: each would keep the last chunks that it gave."""
    alike = collections.defaultdict(list)
    for provider in dict.fromkeys(providers):
        if isinstance(provider, CachedProvider):
            types = json.dumps([to_json(provider.schema.root), provider.metadata.get(datetimes.METADATA_KEY)])
            alike[type(provider), bool(provider.decoded_bytes), types].append(provider)
    pools = [Pooled(group) for group in alike.values() if len(group) > 1]
    return [pool for pool in pools if sum(pool._sizes) > max(provider.room for provider in pool.providers)]


class Pooled(CachedProvider):
    def __init__(self, providers: Sequence[CachedProvider]) -> None:
        self.providers, first = providers, providers[0]
        self.name, self.schema, self.metadata = f"{len(providers)} datasets", first.schema, first.metadata
        self._chunks = [(provider, number) for provider in providers for number in range(len(provider.chunk_rows))]
        self.chunk_rows = [provider.chunk_rows[number] for provider, number in self._chunks]
        sizes = [provider._sizes[number] for provider, number in self._chunks]
        remote = any(provider.traits.remote for provider in providers)
        super().__init__(sizes, max(provider.memory_bytes for provider in providers), remote=remote)

    @property
    def identity(self) -> str:
        return digest([provider.identity for provider in self.providers])[:32]

    @property
    def stamp(self) -> object:
        stamps = [provider.stamp for provider in self.providers]
        return None if None in stamps else stamps

    @property
    def decoded_bytes(self) -> int:
        return sum(provider.decoded_bytes for provider in self.providers)

    @property
    def room(self) -> int:
        return max(provider.room for provider in self.providers)

    @property
    def keeps_all_files(self) -> bool:
        return self.decoded_bytes > 0

    def limits(self, window: int, memory_bytes: int) -> tuple[int, int]:
        if self.decoded_bytes:
            return super().limits(window, memory_bytes)
        return 0, self.providers[0].limits(window, memory_bytes)[1]

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        provider, own = self._chunks[number]
        return provider.load(own, is_cancelled)

    def narrowed(self, kind: Type) -> ChunkProvider:
        return Pooled([provider.narrowed(kind) for provider in self.providers])  # type: ignore[misc]

    def counts(self, column: str | None) -> None:
        return None

    def checks(self) -> list[Callable[[], object]]:
        return [check for provider in self.providers for check in provider.checks()]
