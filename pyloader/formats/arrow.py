"""Arrow data that the engine reads where it lies: tables in memory, mapped files, and Hugging Face datasets."""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError
from pyloader.formats import foreign_tables
from pyloader.formats.partitions import Partitions
from pyloader.formats.provider import ChunkProvider, StorageTraits
from pyloader.schema import datetimes
from pyloader.schema.arrow import describe, element_counts
from pyloader.schema.arrow_inference import Feature, features_of
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Nothing, Struct

# The windowed order goes by runs of this many rows, and not by record batches, which differ between copies of a table.
_RUN_ROWS = 1 << 14

MappedFiles = Sequence[_core.MappedFile]


def runs_of(rows: int) -> list[int]:
    return [min(_RUN_ROWS, rows - start) for start in range(0, rows, _RUN_ROWS)]


@dataclass(frozen=True)
class TableContents:
    """The tables of a source, and what is known of them."""

    tables: Sequence[tuple[str, pa.Table]]  # With their names.
    features: Mapping[str, Feature] | None = None  # Given for a Hugging Face dataset, whose images may be paths.
    chosen: NDArray[np.uint64] | None = None  # The rows to give, if not all.
    files: MappedFiles = ()
    in_memory: bool = False


class ArrowBatches(ChunkProvider):
    """Gives samples that lie in memory, or in mapped files, as Arrow arrays. A worker's copy loads them again."""

    @abc.abstractmethod
    def _load(self) -> None:
        """Sets the schema and the metadata, and calls `_hold`."""

    def _hold(
        self,
        batches: list[tuple[str, pa.Array]],
        files: MappedFiles,
        chosen: NDArray[np.uint64] | None = None,
        *,
        links: bool = False,
    ) -> None:
        """Takes the arrays, each with its file's name. With `links`, an image may be the path of a file."""
        self._batches, self._files, self._chosen, self._links = batches, files, chosen, links
        self._check_files()
        stored = sum(len(batch) for _, batch in batches)
        if self._chosen is not None and len(self._chosen) and self._chosen.max() >= stored:
            raise CorruptDataError(f"{self.name} selects row {self._chosen.max()}, and its table has {stored}")
        rows = stored if self._chosen is None else len(self._chosen)
        self.chunk_rows = runs_of(rows)
        first = self._batches[0][1] if self._batches else None
        self.traits = StorageTraits(len(self.chunk_rows), first.nbytes / len(first) if first else 0)

    @functools.cached_property
    def _sampled(self) -> tuple[str, int]:
        return foreign_tables.sampled(self.open(), self.schema.root, sum(self.chunk_rows))

    @functools.cached_property
    def identity(self) -> str:
        return self._sampled[0]

    def chunk_bytes(self) -> Sequence[int]:
        return [rows * self._sampled[1] for rows in self.chunk_rows]

    def extents(self) -> tuple[Sequence[int], Sequence[int]]:
        return [sum(self.chunk_rows)], [sum(self.chunk_bytes())]

    def open(self) -> _core.Source:
        node = lay_out(self.schema.root)
        batches = [(os.fsencode(name), describe(batch, node, links=self._links)) for name, batch in self._batches]
        source = _core.memory_table(self.compiled(), batches, self._batches, self._files, self.traits.row_bytes)
        return source if self._chosen is None else _core.selection(source, _core.choose_listed(self._chosen))

    def stream(self) -> Iterator[tuple[str, pa.Array]]:
        """All stored samples in order, with the name of their file."""
        yield from self._batches
        self._check_files()

    def unselected(self) -> ChunkProvider:
        whole = object.__new__(type(self))  # `copy` would load the tables again.
        vars(whole).update({name: value for name, value in vars(self).items() if name not in ("identity", "_sampled")})
        whole._hold(self._batches, self._files, links=self._links)
        return whole

    def row_numbers(self) -> NDArray[np.uint64] | None:
        return self._chosen

    def counts(self, column: str | None) -> list[tuple[int, int]] | None:
        if self._chosen is not None:
            return None
        node = lay_out(self.schema.root)
        return [
            (len(batch), 0 if column is None else element_counts(batch, node)[column]) for _, batch in self._batches
        ]

    def checks(self) -> list[Callable[[], object]]:
        self._check_files()
        return [functools.partial(foreign_tables.validate, name, batch) for name, batch in self._batches]

    def counts_are_content(self) -> bool:
        return False

    def notice_changes(self, source: _core.Source) -> None:
        self._check_files()

    def _check_files(self) -> None:
        """Raises if a file was written to. One that was replaced or deleted stays mapped as it was."""
        for file in self._files:
            file.check()

    def __getstate__(self) -> dict[str, Any]:
        identity = {"identity": self.identity} if self._files else {}
        return {**vars(self), **identity, "_batches": None, "_chosen": None, "_files": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()
        vars(self).pop("_sampled", None)
        if self._files and (pickled := vars(self).pop("identity", None)) and pickled != self.identity:
            raise foreign_tables.changed(self.name)


class ArrowTables(ArrowBatches):
    """Gives the rows of Arrow tables."""

    def __init__(self, name: str, get: Callable[[], TableContents], columns: Sequence[str] | None) -> None:
        """`get` must be picklable, and give the same content in another process."""
        self.name, self._get, self._columns = name, get, columns
        self._load()

    def _load(self) -> None:
        content, surveyed = self._get(), []
        for name, table in content.tables:
            with foreign_tables.reading(name):
                table = table.select(foreign_tables.chosen_columns(table.schema, self._columns, name))
                table.validate()
                surveyed.append((name, foreign_tables.survey_table(table, content.features)))
        self.schema, links = foreign_tables.common_schema(surveyed), content.features is not None
        features = [(name, content.features or features_of(table.schema)) for name, table in content.tables]
        self.metadata = foreign_tables.common_metadata(features, self.schema)
        self.metadata |= datetimes.as_metadata((table.schema for _, table in content.tables), self.schema)
        batches: list[tuple[str, pa.Array]] = []
        for name, table in content.tables:
            with foreign_tables.reading(name):
                batches += [(name, b) for b in foreign_tables.batches_of(table, self.schema.root, links=links)]
        is_reordered = content.chosen is not None and bool((content.chosen[1:] < content.chosen[:-1]).any())
        self.is_shuffled_freely = content.in_memory or is_reordered
        self._hold(batches, content.files, content.chosen, links=links)


def of_table(table: pa.Table | pa.RecordBatch) -> TableContents:
    whole = table if isinstance(table, pa.Table) else pa.Table.from_batches([table])
    return TableContents([("the table", whole)], in_memory=True)


def of_files(paths: Sequence[str], root: str | None = None) -> TableContents:
    """With a `root`, the names of the folders below it give columns."""
    tables, files = [], []
    for path in paths:
        with foreign_tables.reading(path):
            files.append(_core.MappedFile(os.fsencode(path)))
            tables.append((path, arrow_reader(pa.py_buffer(files[-1])).read_all()))
    if root is not None:
        partitions = Partitions(paths, Struct(dict.fromkeys(tables[0][1].schema.names, Nothing())), [], root=root)
        tables = [(path, partitions.extend_table(table, path)) for path, table in tables]
    return TableContents(tables, files=files)


def arrow_reader(whole: pa.Buffer) -> Any:
    """A reader of either of Arrow's two forms of file."""
    opener = pa.ipc.open_file if whole[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream
    return opener(whole, options=pa.ipc.IpcReadOptions(use_threads=False))
