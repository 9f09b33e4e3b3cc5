"""One Parquet file, local or at a URL."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyloader._util.arrow import pa, pq
from pyloader._util.forks import without_forks
from pyloader.errors import PyloaderError, StorageError
from pyloader.formats import foreign_tables
from pyloader.formats.row_groups import RowGroupFile
from pyloader.schema.arrow_inference import Feature, features_of, is_list, media_type
from pyloader.schema.infer import join
from pyloader.schema.types import Optional, Struct, Type
from pyloader.storage.cache import DiskCache
from pyloader.storage.cancellation import IsCancelled, never
from pyloader.storage.remote.downloads import Sealed
from pyloader.storage.remote.store import Store

_PIECE_BYTES = 16 << 20
_PROBE_BYTES = 32 << 10
_GAP_BYTES = 16 << 10  # Columns that lie this close are fetched together.

FetchedRanges = list[tuple[int, memoryview]]  # Ranges that are at hand, by their start.


class ParquetFile(RowGroupFile):
    """Reads the row groups of a local path, or of a store's file, whose ranges it keeps in `disk`."""

    def __init__(
        self, place: str | tuple[Store, str], columns: Sequence[str] | None, verify: bool, disk: DiskCache | None = None
    ) -> None:
        self._place, self._verify, self._disk = place, verify, disk
        self.name = place if isinstance(place, str) else place[0].where(place[1])
        self._size, self._version = (None, None) if isinstance(place, str) else place[0].stat(place[1])[:2]
        self._footer: Any = None
        with foreign_tables.reading(self.name):
            with self._source([], keeps=True) as source:
                file = self._reader(source)
                self._footer, self.schema = file.metadata, file.schema_arrow
                self.fingerprint, self.stamp = self._fingerprint(source), self._stamp_of(source)
            names = foreign_tables.chosen_columns(self.schema, columns, self.name)
            self._leaves: dict[str, list[int]] = {}
            numbers = iter(range(self._footer.num_columns))
            for field in self.schema:
                self._leaves[field.name] = [next(numbers) for _ in range(_leaf_count(field.type))]
            self._wanted = [leaf for name in names for leaf in self._leaves[name]]
            groups = [self._footer.row_group(number) for number in range(self._footer.num_row_groups)]
            self.parts = [(group.num_rows, sum(self._bytes(group, name) for name in names)) for group in groups]
            features = features_of(self.schema)
            self.type = Struct({name: self._survey(name, features) for name in names})

    def _source(self, held: FetchedRanges, *, keeps: bool = False) -> Any:
        if isinstance(self._place, str):
            return pa.OSFile(os.fsencode(self._place))
        return pa.PythonFile(_RemoteFile(*self._place, self._size, held, keeps=keeps), "r")

    def _reader(self, source: Any, coded: Sequence[int] = ()) -> Any:
        return pq.ParquetFile(
            source,
            read_dictionary=coded or None,
            metadata=self._footer,
            page_checksum_verification=self._verify,
            pre_buffer=False,
            buffer_size=1 << 20 if isinstance(self._place, str) else 0,
        )

    def _fingerprint(self, source: Any, most: int = sys.maxsize) -> str:
        """A digest of the stored footer, which no release of pyarrow changes; or of `most` bytes in its middle."""
        size = self._footer.serialized_size
        source.seek(max(0, source.size() - 8 - size + max(0, size - most) // 2))
        return hashlib.sha256(source.read(min(size, most))).hexdigest()

    def _stamp_of(self, source: Any) -> object:
        local = isinstance(self._place, str) and foreign_tables.stamp_of(os.stat(self._place))
        return local, self._fingerprint(source, _PROBE_BYTES)

    def _check_unchanged(self, source: Any) -> None:
        if self.stamp is None and self._fingerprint(source) == self.fingerprint:
            self.stamp = self._stamp_of(source)
        elif self.stamp != self._stamp_of(source):
            raise foreign_tables.changed(self.name)

    def _spans(self, part: int, leaves: Sequence[int]) -> list[tuple[int, int]]:
        """The start and the size of each range that holds these columns."""
        spans: list[tuple[int, int]] = []
        for column in sorted(map(self._footer.row_group(part).column, leaves), key=_start_of):
            start, size = _start_of(column), column.total_compressed_size
            if not 0 <= start <= start + size <= (self._size or 0):
                raise ValueError("its footer points outside it")
            first, before = spans.pop() if spans and start <= sum(spans[-1]) + _GAP_BYTES else (start, 0)
            spans.append((first, max(before, start + size - first)))
        return spans

    def _cached(self, part: int, leaves: Sequence[int], is_cancelled: IsCancelled) -> tuple[FetchedRanges, object]:
        """The ranges of these columns, from the cache. If they are most of the open columns, those share one copy."""
        assert self._disk and not isinstance(self._place, str)
        (store, name), spans, whole = self._place, self._spans(part, leaves), self._spans(part, self._wanted)
        if 2 * sum(size for _, size in spans) >= sum(size for _, size in whole):
            spans = whole

        def fetch(is_cancelled: IsCancelled) -> Iterator[memoryview]:
            for start, size in spans:
                yield from store.range_pieces(name, start, size, is_cancelled) if size else ()
            if not self._version or store.stat(name).version != self._version:
                with self._source([], keeps=True) as source:
                    self._check_unchanged(source)

        starts = list(itertools.accumulate((size for _, size in spans), initial=0))
        item = Sealed(store, name, [self._version, self.fingerprint, spans], starts[-1], fetch)
        found, holder = self._disk.obtain(item, is_cancelled)
        return [(start, found.content[at:][:size]) for (start, size), at in zip(spans, starts, strict=False)], holder

    @contextlib.contextmanager
    def _opened(
        self, part: int, leaves: Sequence[int], coded: Sequence[int] = (), is_cancelled: IsCancelled = never
    ) -> Iterator[Any]:
        """A reader that goes by the footer as it first was. It raises at its end if the file has changed since."""
        held, _holder = self._cached(part, leaves, is_cancelled) if self._disk else ([], None)
        with self._source(held) as source:
            try:
                yield self._reader(source, coded)
            except (pa.ArrowException, OSError) as error:
                if not isinstance(error, PyloaderError):
                    self._check_unchanged(source)
                raise
            if not self._disk:
                self._check_unchanged(source)

    def _bytes(self, group: Any, name: str) -> int:
        """About a column's decoded size. Dictionary encoding hides that of numbers, so their count is used too."""
        leaves = [group.column(number) for number in self._leaves[name]]
        return sum(
            max(leaf.total_uncompressed_size, leaf.num_values * (8 if leaf.physical_type in ("INT64", "DOUBLE") else 4))
            for leaf in leaves
        )

    def _nulls(self, part: int, leaf: int) -> int | None:
        if _may_miscount(self._footer.schema.column(leaf), self._footer.created_by or ""):
            return None
        statistics = self._footer.row_group(part).column(leaf).statistics
        return statistics.null_count if statistics is not None and statistics.has_null_count else None

    def _survey(self, name: str, features: Mapping[str, Feature]) -> Type:
        """A column's type. Statistics count empty lists as nulls, so a nested column that has either is read."""
        field = self.schema.field(name)
        kind = foreign_tables.survey_table(pa.Table.from_batches([], pa.schema([field])), features).fields[name]
        leaves = self._leaves[name]
        flat = not field.type.num_fields and not isinstance(field.type, pa.BaseExtensionType)
        if media_type(field.type, features.get(name)):
            leaves, flat = [leaves[field.type.get_field_index("bytes")]], True
        for part, (rows, _) in enumerate(self.parts):
            nulls = [self._nulls(part, leaf) for leaf in leaves]
            if flat and nulls[0]:
                return Optional(kind)
            if rows and set(nulls) != {0} and (field.nullable or not flat):
                for table in self.stream(part, [name]):
                    kind = join(kind, foreign_tables.survey_table(table, features).fields[name])
        return kind

    def read(self, part: int, columns: list[str], is_cancelled: IsCancelled = never) -> pa.Table:
        group = self._footer.row_group(part)
        spelled = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
        texts = [name for name in columns if self.schema.field(name).type in spelled]
        coded = [leaf for name in texts for leaf in self._leaves[name] if _holds_few_values(group.column(leaf))]
        leaves = [leaf for name in columns for leaf in self._leaves[name]]  # pyarrow takes a dotted name for a path.
        with self._opened(part, leaves, coded, is_cancelled) as file, without_forks():
            return file.reader.read_row_group(part, column_indices=leaves, use_threads=False)

    def stream(self, part: int, columns: list[str]) -> Iterator[pa.Table]:
        rows, size = self.parts[part]
        leaves = [leaf for name in columns for leaf in self._leaves[name]]
        step = min(1 << 16, 1 + rows * _PIECE_BYTES // (size + 1))
        with self._opened(part, leaves) as file:
            for batch in file.reader.iter_batches(step, [part], column_indices=leaves, use_threads=False):
                yield pa.Table.from_batches([batch])

    def count(self, part: int, column: str) -> int | None:
        if column not in self._leaves or self._nulls(part, self._leaves[column][0]) != 0:
            return None
        return int(self._footer.row_group(part).column(self._leaves[column][0]).num_values)


def _start_of(column: Any) -> int:
    """Where a column's first page lies. An offset of 0 stands for no such page."""
    return min(filter(None, (column.data_page_offset, column.dictionary_page_offset)), default=0)


def _holds_few_values(column: Any) -> bool:
    """Whether its rows are only codes into a dictionary. Other text has four bytes for each length.

    It is then kept so. Spelled out, a long value that is repeated would take many times the size in the footer.
    """
    dictionary_bytes = column.data_page_offset - _start_of(column)
    return bool(column.has_dictionary_page and column.total_compressed_size - dictionary_bytes < 4 * column.num_values)


def _may_miscount(leaf: Any, writer: str) -> bool:
    """Whether its count of nulls may leave out null and empty lists.

    Polars did so before its release 2.2. pyarrow 18 does for structs in a list, but for their strings.
    """
    if not leaf.max_repetition_level:
        return False
    if writer.startswith("Polars") and tuple(map(int, re.findall(r"\d+", writer)[:2])) < (2, 2):
        return True
    return leaf.physical_type != "BYTE_ARRAY" and not leaf.path.endswith((".list.element", ".list.item"))


def _leaf_count(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf_count(kind.storage_type)
    if is_list(kind):
        return _leaf_count(kind.value_type)
    return sum(_leaf_count(kind.field(number).type) for number in range(kind.num_fields)) or 1


class _RemoteFile(io.RawIOBase):
    """An object in a store, as a file. With `keeps`, what it fetches is added to `held`."""

    def __init__(self, store: Store, name: str, size: int | None, held: FetchedRanges, *, keeps: bool) -> None:
        if size is None:
            raise StorageError(f"{store.where(name)} must be read in ranges, and its server does not tell its size")
        self._store, self._name, self._size, self._position = store, name, size, 0
        self._held, self._keeps = held, keeps

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, count: int = -1, /) -> Any:
        start, left = self._position, max(0, self._size - self._position)
        count = left if count < 0 else min(count, left)
        self._position += count
        for first, content in self._held:
            if first <= start and start + count <= first + len(content):
                return content[start - first :][:count]
        fetched = self._store.read_range(self._name, start, count) if count else memoryview(b"")
        self._held += [(start, fetched)] * self._keeps
        return fetched
