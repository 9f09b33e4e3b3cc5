"""Files that are decoded a part at a time: Parquet's row groups, and the record batches of compressed Arrow files."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyloader import _core
from pyloader.base.arrow import pa, pq
from pyloader.base.forks import without_forks
from pyloader.errors import PyloaderError, StorageError
from pyloader.origins import foreign
from pyloader.origins.origin import Loaded, LoadedOrigin
from pyloader.origins.tables import open_arrow_file
from pyloader.remote.store import Store
from pyloader.schema import moments
from pyloader.schema.arrow import describe, element_counts
from pyloader.schema.infer import join, settle
from pyloader.schema.layout import lay_out
from pyloader.schema.misfit import Misfit
from pyloader.schema.survey import Feature, features_of, is_image, is_list
from pyloader.schema.types import Optional, Schema, Struct, Type, members
from pyloader.store.manifest import digest

_PIECE_BYTES = 16 << 20
_PROBE_BYTES = 32 << 10


class PartedFile(abc.ABC):
    name: str
    schema: pa.Schema
    type: Type
    parts: list[tuple[int, int]]  # The rows of each, and about its bytes in memory.
    fingerprint: str
    _stamp: object = None  # What shows a change more cheaply. It is not pickled, since a copy of the file has another.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stamp": None}

    @abc.abstractmethod
    def read(self, part: int, columns: list[str]) -> pa.Table: ...

    def stream(self, part: int, columns: list[str]) -> Iterator[pa.Table]:
        """The same, in pieces of a modest size if the format allows."""
        yield self.read(part, columns)

    def count(self, part: int, column: str) -> int | None:
        """The items of a list column, if they are known without reading it."""
        return None


class ParquetFile(PartedFile):
    def __init__(self, place: str | tuple[Store, str], columns: Sequence[str] | None, verify: bool) -> None:
        self._place, self._verify = place, verify
        self._size: int | None = None
        self.name = place if isinstance(place, str) else place[0].where(place[1])
        self._footer: Any = None
        with foreign.reading(self.name):
            with self._source() as source:
                file = self._reader(source)
                self._footer, self.schema = file.metadata, file.schema_arrow
                self.fingerprint, self._stamp = self._fingerprint(source), self._stamp_of(source)
            names = foreign.chosen_columns(self.schema, columns, self.name)
            self._leaves: dict[str, list[int]] = {}
            numbers = iter(range(self._footer.num_columns))
            for field in self.schema:
                self._leaves[field.name] = [next(numbers) for _ in range(_leaf_count(field.type))]
            groups = [self._footer.row_group(number) for number in range(self._footer.num_row_groups)]
            self.parts = [(group.num_rows, sum(self._bytes(group, name) for name in names)) for group in groups]
            features = features_of(self.schema)
            self.type = Struct({name: self._survey(name, features) for name in names})

    def _source(self) -> Any:
        if isinstance(self._place, str):
            return pa.OSFile(os.fsencode(self._place))
        self._size = self._size or self._place[0].size(self._place[1])
        return pa.PythonFile(_Ranges(*self._place, self._size), "r")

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
        """Of the footer as it is stored, which no release of pyarrow changes; or of its middle."""
        size = self._footer.serialized_size
        source.seek(max(0, source.size() - 8 - size + max(0, size - most) // 2))
        return hashlib.sha256(source.read(min(size, most))).hexdigest()

    def _stamp_of(self, source: Any) -> object:
        local = isinstance(self._place, str) and foreign.stamp_of(os.stat(self._place))
        return local, self._fingerprint(source, _PROBE_BYTES)

    def _check_unchanged(self, source: Any) -> None:
        if self._stamp is None and self._fingerprint(source) == self.fingerprint:
            self._stamp = self._stamp_of(source)
        elif self._stamp != self._stamp_of(source):
            raise foreign.changed(self.name)

    @contextlib.contextmanager
    def _opened(self, coded: Sequence[int] = ()) -> Iterator[Any]:
        """What was read counts only once this has ended, since it was found by the footer that the file first had."""
        with self._source() as source:
            try:
                yield self._reader(source, coded)
            except (pa.ArrowException, OSError) as error:
                if not isinstance(error, PyloaderError):
                    self._check_unchanged(source)
                raise
            self._check_unchanged(source)

    def _bytes(self, group: Any, name: str) -> int:
        """Dictionary encoding hides the size of numbers, and counts of values do not."""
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
        """Statistics count empty lists as nulls, so a nested column that has either must be read."""
        field = self.schema.field(name)
        kind = foreign.survey_table(pa.Table.from_batches([], pa.schema([field])), features).fields[name]
        leaves, flat = (
            self._leaves[name],
            not field.type.num_fields and not isinstance(field.type, pa.BaseExtensionType),
        )
        if is_image(field.type, features.get(name)):
            leaves, flat = [leaves[field.type.get_field_index("bytes")]], True
        for part, (rows, _) in enumerate(self.parts):
            nulls = [self._nulls(part, leaf) for leaf in leaves]
            if flat and nulls[0]:
                return Optional(kind)
            if rows and set(nulls) != {0} and (field.nullable or not flat):
                for table in self.stream(part, [name]):
                    kind = join(kind, foreign.survey_table(table, features).fields[name])
        return kind

    def read(self, part: int, columns: list[str]) -> pa.Table:
        group = self._footer.row_group(part)
        texts = [name for name in columns if self.schema.field(name).type in (pa.string(), pa.large_string())]
        coded = [leaf for name in texts for leaf in self._leaves[name] if _holds_few_values(group.column(leaf))]
        with self._opened(coded) as file:  # By number, since pyarrow takes a name with a dot for a path.
            leaves = [leaf for name in columns for leaf in self._leaves[name]]
            return file.reader.read_row_group(part, column_indices=leaves, use_threads=False)

    def stream(self, part: int, columns: list[str]) -> Iterator[pa.Table]:
        rows, size = self.parts[part]
        with self._opened() as file:
            leaves, step = (
                [leaf for name in columns for leaf in self._leaves[name]],
                min(1 << 16, 1 + rows * _PIECE_BYTES // (size + 1)),
            )
            for batch in file.reader.iter_batches(step, [part], column_indices=leaves, use_threads=False):
                yield pa.Table.from_batches([batch])

    def count(self, part: int, column: str) -> int | None:
        if column not in self._leaves or self._nulls(part, self._leaves[column][0]) != 0:
            return None
        return int(self._footer.row_group(part).column(self._leaves[column][0]).num_values)


def _holds_few_values(column: Any) -> bool:
    """Such text, as of categories, is quicker to read as a dictionary. Other text has four bytes for each length."""
    return bool(column.has_dictionary_page and column.total_uncompressed_size < 4 * column.num_values)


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


class _Ranges(io.RawIOBase):
    """An object in a store, as a file."""

    def __init__(self, store: Store, name: str, size: int | None) -> None:
        if size is None:
            raise StorageError(f"{store.where(name)} must be read in ranges, and its server does not tell its size")
        self._store, self._name, self._size, self._position = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, count: int = -1, /) -> Any:
        left = max(0, self._size - self._position)
        count = left if count < 0 else min(count, left)
        self._position += count
        return self._store.read_range(self._name, self._position - count, count) if count else b""


class CompressedArrowFile(PartedFile):
    """Its footer tells nothing of rows and nulls, so it is read once through."""

    def __init__(self, path: str, columns: Sequence[str] | None) -> None:
        self.name, self.parts = path, []
        with foreign.reading(path):
            self._stamp = foreign.stamp_of(os.stat(path))
            reader, whole = open_arrow_file(path)
            self.schema, self.fingerprint = reader.schema, str(_core.crc32c(whole))
            names = foreign.chosen_columns(self.schema, columns, path)
            self.type = foreign.survey_table(pa.Table.from_batches([], self.schema).select(names))
            for part in range(reader.num_record_batches):
                table = self.read(part, names)
                self.type = join(self.type, foreign.survey_table(table))
                self.parts.append((len(table), table.get_total_buffer_size()))

    def read(self, part: int, columns: list[str]) -> pa.Table:
        reader, whole = open_arrow_file(self.name)
        if self._stamp != (stamp := foreign.stamp_of(os.stat(self.name))):
            if str(_core.crc32c(whole)) != self.fingerprint:
                raise foreign.changed(self.name)
            self._stamp = stamp
        batch = reader.get_batch(part)
        batch.validate()
        return pa.Table.from_batches([batch]).select(columns)


class RowGroups(LoadedOrigin):
    def __init__(self, name: str, openers: Sequence[Callable[[], PartedFile]], memory_bytes: int, remote: bool) -> None:
        pq.load()
        with ThreadPoolExecutor(16 if remote else 1) as threads:
            self._files = list(threads.map(lambda opener: opener(), openers))
        self.name, self.schema = name, foreign.common_schema([(file.name, file.type) for file in self._files])
        self.metadata = foreign.common_metadata([(f.name, features_of(f.schema)) for f in self._files], self.schema)
        self.metadata |= moments.as_metadata((file.schema for file in self._files), self.schema)
        self._parts = [(file, part) for file in self._files for part, (rows, _) in enumerate(file.parts) if rows > 0]
        self.chunk_rows = [file.parts[part][0] for file, part in self._parts]
        super().__init__([file.parts[part][1] for file, part in self._parts], memory_bytes, remote=remote)

    @functools.cached_property
    def identity(self) -> str:
        return digest([file.fingerprint for file in self._files])[:32]

    @property
    def stamp(self) -> object:
        return [(file.name, file._stamp) for file in self._files] if all(file._stamp for file in self._files) else None

    def narrowed(self, kind: Type) -> RowGroups:
        narrow = copy.copy(self)
        narrow.schema = Schema({name: self.schema[name] for name in members(kind) or list(self.schema)[:1]})
        return narrow

    def _samples(self, file: PartedFile, part: int, kind: Struct) -> pa.Array:
        with foreign.reading(file.name), without_forks():
            batches = _checked(file, file.read(part, list(kind.fields)), kind)
            if sum(map(len, batches)) != file.parts[part][0]:
                raise ValueError(f"its part {part} does not have the rows that it declared")
            return batches[0] if len(batches) == 1 else pa.concat_arrays([foreign.widest(b, kind) for b in batches])

    def stream(self) -> Iterator[tuple[str, pa.Array]]:
        """All samples in order, with the name of their file."""
        for file, part in self._parts:
            with foreign.reading(file.name):
                for table in file.stream(part, list(self.schema)):
                    yield from ((file.name, batch) for batch in _checked(file, table, self.schema.root))

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        (file, part), kind = self._parts[number], self.schema.root
        assert isinstance(kind, Struct)
        samples = self._samples(file, part, kind)
        return _core.memory_chunk(self.compiled(), os.fsencode(file.name), describe(samples, lay_out(kind))), samples

    def checks(self) -> list[Callable[[], object]]:
        def check(number: int) -> None:
            foreign.validate(self._parts[number][0].name, self.load(number, bool)[1])

        return [functools.partial(check, number) for number in range(len(self._parts))]

    def counts(self, column: str | None) -> list[tuple[int, int]]:
        def count(file: PartedFile, part: int, column: str) -> int:
            if (known := file.count(part, column)) is not None:
                return known
            kind = Struct(
                {name: self.schema[name] for name in foreign.chosen_columns(file.schema, [column], file.name)}
            )
            return element_counts(self._samples(file, part, kind), lay_out(kind))[column]

        return [(file.parts[part][0], 0 if column is None else count(file, part, column)) for file, part in self._parts]


def _checked(file: PartedFile, table: pa.Table, kind: Type) -> list[pa.Array]:
    """The engine would read a null as a value, where the schema has no room for one."""
    with contextlib.suppress(Misfit):
        if settle(join(kind, foreign.survey_table(table, features_of(file.schema)))) == kind:
            return foreign.batches_of(table, kind)
    raise ValueError("its types or nulls are not those that it declared when it was opened")
