"""The chunks of several origins, behind one cache."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Iterable, Sequence

from pyloader.origins.origin import Loaded, LoadedOrigin, Origin
from pyloader.schema import moments
from pyloader.schema.serial import to_json
from pyloader.schema.types import Type
from pyloader.store.manifest import digest


def pools_for(origins: Iterable[Origin]) -> list[Pooled]:
    """For origins that are read in turn, and do not fit together: each would keep the last chunks that it gave."""
    alike = collections.defaultdict(list)
    for origin in dict.fromkeys(origins):
        if isinstance(origin, LoadedOrigin):
            types = json.dumps([to_json(origin.schema.root), origin.metadata.get(moments.METADATA_KEY)])
            alike[type(origin), bool(origin.decoded_bytes), types].append(origin)
    pools = [Pooled(group) for group in alike.values() if len(group) > 1]
    return [pool for pool in pools if sum(pool._sizes) > max(origin.room for origin in pool.origins)]


class Pooled(LoadedOrigin):
    def __init__(self, origins: Sequence[LoadedOrigin]) -> None:
        self.origins, first = origins, origins[0]
        self.name, self.schema, self.metadata = f"{len(origins)} datasets", first.schema, first.metadata
        self._chunks = [(origin, number) for origin in origins for number in range(len(origin.chunk_rows))]
        self.chunk_rows = [origin.chunk_rows[number] for origin, number in self._chunks]
        sizes = [origin._sizes[number] for origin, number in self._chunks]
        remote = any(origin.traits.remote for origin in origins)
        super().__init__(sizes, max(origin.memory_bytes for origin in origins), remote=remote)

    @property
    def identity(self) -> str:
        return digest([origin.identity for origin in self.origins])[:32]

    @property
    def stamp(self) -> object:
        stamps = [origin.stamp for origin in self.origins]
        return None if None in stamps else stamps

    @property
    def decoded_bytes(self) -> int:
        return sum(origin.decoded_bytes for origin in self.origins)

    @property
    def room(self) -> int:
        return max(origin.room for origin in self.origins)

    @property
    def keeps_all_files(self) -> bool:
        return self.decoded_bytes > 0

    def limits(self, window: int, memory_bytes: int) -> tuple[int, int]:
        if self.decoded_bytes:
            return super().limits(window, memory_bytes)
        return 0, self.origins[0].limits(window, memory_bytes)[1]

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        origin, own = self._chunks[number]
        return origin.load(own, is_cancelled)

    def narrowed(self, kind: Type) -> Origin:
        return Pooled([origin.narrowed(kind) for origin in self.origins])  # type: ignore[misc]

    def counts(self, column: str | None) -> None:
        return None

    def checks(self) -> list[Callable[[], object]]:
        return [check for origin in self.origins for check in origin.checks()]
