"""Files that are decoded a part at a time: Parquet's row groups, and the record batches of compressed Arrow files."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyloader import _core
from pyloader._util.arrow import pa, pq
from pyloader._util.forks import without_forks
from pyloader.formats import foreign_tables
from pyloader.formats.listing import REQUESTS_AT_ONCE
from pyloader.formats.options import OpenOptions
from pyloader.formats.partitions import Partitions, partition_keys
from pyloader.formats.provider import ChunkProvider, Footprint, Loaded
from pyloader.schema import datetimes
from pyloader.schema.arrow import describe, element_counts
from pyloader.schema.arrow_inference import features_of
from pyloader.schema.infer import join, settle
from pyloader.schema.layout import lay_out
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.types import Schema, Struct, Type, members
from pyloader.storage.cancellation import IsCancelled, never
from pyloader.storage.manifest import digest


class RowGroupFile(abc.ABC):
    """A file of row groups, as `RowGroups` reads it."""

    name: str
    schema: pa.Schema
    type: Type
    parts: list[tuple[int, int]]  # For each row group: its rows, and about its bytes in memory.
    fingerprint: str  # A digest of its content.
    stamp: object = None  # What shows a change more cheaply. It is not pickled, since a copy of the file has another.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "stamp": None}

    @abc.abstractmethod
    def read(self, part: int, columns: list[str], is_cancelled: IsCancelled = never) -> pa.Table: ...

    def stream(self, part: int, columns: list[str]) -> Iterator[pa.Table]:
        """What `read` gives, in pieces of a modest size if the format allows."""
        yield self.read(part, columns)

    def count(self, part: int, column: str) -> int | None:
        """The number of items in a list column, if that is known without reading it."""
        return None


class CompressedArrowFile(RowGroupFile):
    """A compressed Arrow file. Its footer tells nothing of rows and nulls, so opening reads it once through."""

    def __init__(self, path: str, columns: Sequence[str] | None) -> None:
        self.name, self.parts = path, []
        with foreign_tables.reading(path), self._reader() as reader:
            self.stamp = foreign_tables.stamp_of(os.stat(path))
            self.schema, self.fingerprint = reader.schema, str(foreign_tables.checksum_of(path))
            names = foreign_tables.chosen_columns(self.schema, columns, path)
            self.type = foreign_tables.survey_table(pa.Table.from_batches([], self.schema).select(names))
            for part in range(reader.num_record_batches):
                table = self.read(part, names)
                self.type = join(self.type, foreign_tables.survey_table(table))
                self.parts.append((len(table), table.get_total_buffer_size()))

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Any]:
        """It does not map the file, since buffers that were stored plainly would then lie in the map."""
        with without_forks(), pa.OSFile(os.fsencode(self.name)) as file:
            yield pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))

    def read(self, part: int, columns: list[str], is_cancelled: IsCancelled = never) -> pa.Table:
        try:
            with self._reader() as reader:
                batch = reader.get_batch(part)
                batch.validate()
        finally:  # A change may be the cause of an error, too.
            if self.stamp != (stamp := foreign_tables.stamp_of(os.stat(self.name))):
                if str(foreign_tables.checksum_of(self.name)) != self.fingerprint:
                    raise foreign_tables.changed(self.name)
                self.stamp = stamp
        return pa.Table.from_batches([batch]).select(columns)


class RowGroups(ChunkProvider):
    """Gives each row group of some files as a chunk."""

    def __init__(
        self,
        name: str,
        paths: Sequence[str],
        openers: Sequence[Callable[..., RowGroupFile]],
        options: OpenOptions,
        remote: bool,
    ) -> None:
        """Each opener opens one of the paths, given the columns to read."""
        pq.load()
        self._partitions: Partitions | None = None
        keys, wanted = partition_keys(paths, name) if options.partitioning else [], options.columns
        stored = None if wanted is None else [column for column in wanted if column not in keys] or None
        with ThreadPoolExecutor(REQUESTS_AT_ONCE if remote else 1 + min(7, len(paths) // 64)) as threads:
            self._files = list(threads.map(lambda opener: opener(stored), openers))
            if stored and (own := [key for key in wanted or () if key in keys and key in self._files[0].schema.names]):
                self._files = list(threads.map(lambda opener: opener(stored + own), openers))
        self.name, self.schema = name, foreign_tables.common_schema([(file.name, file.type) for file in self._files])
        if keys:
            self._partitions = Partitions(paths, self.schema.root, [], wanted or (), root=name)
            fields = members(self._partitions.type) or {}
            self.schema = Schema(
                {key: kind for key, kind in fields.items() if stored or wanted is None or key in wanted}
            )
        features = [(file.name, features_of(file.schema)) for file in self._files]
        self.metadata = foreign_tables.common_metadata(features, self.schema)
        in_files = self._stored(self._files[0], self.schema)
        self.metadata |= datetimes.as_metadata((file.schema for file in self._files), in_files)
        self._parts = [(file, part) for file in self._files for part, (rows, _) in enumerate(file.parts) if rows > 0]
        self.chunk_rows = [file.parts[part][0] for file, part in self._parts]
        sizes = [file.parts[part][1] for file, part in self._parts]
        self._set_footprint(Footprint(sizes, options.memory_bytes), remote=remote)

    @functools.cached_property
    def identity(self) -> str:
        values = [self._partitions.values[file.name] for file in self._files] if self._partitions else []
        return digest([*(file.fingerprint for file in self._files), *values])[:32]

    @property
    def stamp(self) -> object:
        return [(file.name, file.stamp) for file in self._files] if all(file.stamp for file in self._files) else None

    def narrowed(self, kind: Type) -> RowGroups:
        narrow = copy.copy(self)
        narrow.schema = Schema({name: self.schema[name] for name in members(kind) or list(self.schema)[:1]})
        return narrow

    def _stored(self, file: RowGroupFile, names: Iterable[str]) -> list[str]:
        """Those of these columns that lie in the file. There is one at least, by which rows are counted."""
        added = self._partitions.added if self._partitions else {}
        return [name for name in names if name not in added] or list(members(file.type) or ())[:1]

    def _extended(self, file: RowGroupFile, table: pa.Table, names: Collection[str]) -> pa.Table:
        return self._partitions.extend_table(table, file.name, names).select(list(names)) if self._partitions else table

    def _samples(self, file: RowGroupFile, part: int, kind: Struct, is_cancelled: IsCancelled = never) -> pa.Array:
        with foreign_tables.reading(file.name):
            table = file.read(part, self._stored(file, kind.fields), is_cancelled)
        with foreign_tables.reading(file.name), without_forks():
            batches = _checked(file, self._extended(file, table, kind.fields), kind)
            if sum(map(len, batches)) != file.parts[part][0]:
                raise ValueError(f"its part {part} does not have the rows that it declared")
            return (
                batches[0] if len(batches) == 1 else pa.concat_arrays([foreign_tables.widest(b, kind) for b in batches])
            )

    def stream(self) -> Iterator[tuple[str, pa.Array]]:
        """All samples in order, with the name of their file."""
        for file, part in self._parts:
            with foreign_tables.reading(file.name):
                for table in file.stream(part, self._stored(file, self.schema)):
                    whole = self._extended(file, table, list(self.schema))
                    yield from ((file.name, batch) for batch in _checked(file, whole, self.schema.root))

    def load(self, number: int, is_cancelled: Callable[[], bool]) -> Loaded:
        (file, part), kind = self._parts[number], self.schema.root
        assert isinstance(kind, Struct)
        samples = self._samples(file, part, kind, is_cancelled)
        return _core.memory_chunk(self.compiled(), os.fsencode(file.name), describe(samples, lay_out(kind))), samples

    def checks(self) -> list[Callable[[], object]]:
        def check(number: int) -> None:
            foreign_tables.validate(self._parts[number][0].name, self.load(number, bool)[1])

        return [functools.partial(check, number) for number in range(len(self._parts))]

    def counts(self, column: str | None) -> list[tuple[int, int]]:
        def count(file: RowGroupFile, part: int, column: str) -> int:
            if (known := file.count(part, column)) is not None:
                return known
            names = foreign_tables.chosen_columns(file.schema, [column], file.name)
            kind = Struct({name: self.schema[name] for name in names})
            return element_counts(self._samples(file, part, kind), lay_out(kind))[column]

        return [(file.parts[part][0], 0 if column is None else count(file, part, column)) for file, part in self._parts]


def _checked(file: RowGroupFile, table: pa.Table, kind: Type) -> list[pa.Array]:
    """The table's samples, if they fit the type. The engine would read an unexpected null as a value."""
    with contextlib.suppress(TypeMismatch):
        if settle(join(kind, foreign_tables.survey_table(table, features_of(file.schema)))) == kind:
            return foreign_tables.batches_of(table, kind)
    raise ValueError("its types or nulls are not those that it declared when it was opened")
