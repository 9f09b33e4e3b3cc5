"""CSV and TSV. The files are read twice: once for the types of their columns, and once to store them."""

from __future__ import annotations

import contextlib
import csv
from collections.abc import Iterator
from dataclasses import replace

from pyloader._util.arrow import pa
from pyloader.errors import SchemaError, UsageError
from pyloader.formats.base import Advance, Format, Samples
from pyloader.formats.csv.column_types import CsvColumn
from pyloader.formats.csv.dialect import CsvFile, Row, SplitError
from pyloader.formats.indexed import Indexed
from pyloader.formats.listing import Listing
from pyloader.formats.options import OpenOptions
from pyloader.formats.partitions import Partitions
from pyloader.formats.text_files import MAX_LINE, TextFile
from pyloader.formats.text_tables import open_text
from pyloader.schema.arrow import to_batch
from pyloader.schema.types import MAX_FIELDS, Struct, required

_BATCH_CELLS, _BATCH_CHARACTERS = 1 << 18, 8 << 20


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_LINE)
    try:
        yield
    finally:
        csv.field_size_limit(before)


class CsvFormat(Format):
    name = "csv"
    suffixes = url_suffixes = (".csv", ".tsv", ".tab")
    weak_suffixes = (".txt",)
    opens_in_place = True
    takes = ("on_error", "encoding", "separator", "header_line", "decimal", "no_quotes", "missing", "text")
    gives_batches = True

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        """A column that is part of a path stays text unless it holds integers, since 1.10 must name 1.10.jpg."""
        opened = open_text(cls, listing, options, options.text)
        named = [name for name in options.in_paths if name in opened.schema.keys()]  # noqa: SIM118
        respelled = [name for name in named if required(opened.schema[name]) in (float, bool)]
        return open_text(cls, listing, options, [*options.text, *respelled]) if respelled else opened

    def prepare(self) -> None:
        self._columns: dict[str, CsvColumn] = {}
        with _long_cells():
            files = (TextFile(path, self.options.encoding, self.report) for path in self.paths)
            self._tables = [CsvFile(file, self.options, self.report) for file in files]
            self._check_names()
            try:
                self._survey()
            except SplitError as error:
                self._survey_without_quotes(error)
        unnamed = set.union(*(table.unnamed for table in self._tables))
        self._columns = {name: c for name, c in self._columns.items() if c.values or name not in unnamed}
        separators = {table.dialect.separator for table in self._tables}
        has_commas = separators != {","} and any(column.needs_decimal_comma for column in self._columns.values())
        for name, column in self._columns.items():
            if note := column.settle(semicolons=separators == {";"}, has_commas=has_commas):
                self.report.notes.append(f"the column {name!r} {note}")
        own = Struct({name: column.type for name, column in self._columns.items()})
        self._partitions = Partitions(self.paths, own, self.report.notes)
        self.schema = self._partitions.type

    def _check_names(self) -> None:
        first = self._tables[0]
        for table in self._tables:
            if len(table.names) > MAX_FIELDS:
                raise SchemaError(f"{table.path} has {len(table.names)} columns, and the limit is {MAX_FIELDS}")
            if odd := (set(table.names) - table.unnamed) ^ (set(first.names) - first.unnamed):
                raise SchemaError(f"of {first.path} and {table.path}, only one has the column {min(odd)!r}")
        if unknown := set(self.options.text) - set(first.names):
            raise UsageError(f"--text names {min(unknown)!r}, and the columns are: {', '.join(first.names)}")

    def _survey(self) -> None:
        self._columns = {name: CsvColumn(name, self.options) for table in self._tables for name in table.names}
        with self.report.bar("scanning", self.total) as advance:
            for table in self._tables:
                rows: list[Row] = []
                for rows, cells in self._batches(table, advance):
                    for name, column in self._columns.items():
                        column.add(cells[name], table.path, rows)
                if rows and rows[-1][1][0].strip().lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
                    self.report.notes.append(
                        f"{table.path}, line {rows[-1][0]} looks like a total, and is stored as a sample"
                    )

    def _survey_without_quotes(self, error: SplitError) -> None:
        """Tries again with quotes as plain text, since many programs write tab-separated text with no quoting."""
        if not all(table.dialect.separator == "\t" and table.dialect.quotes for table in self._tables):
            raise error
        for table in self._tables:
            table.dialect = replace(table.dialect, quotes=False)
        try:
            self._survey()
        except SplitError:
            raise error from None
        self.report.notes.append("quotes are read as plain text, since the rows fit only so")

    def _batches(
        self, table: CsvFile, advance: Advance, *, noting: bool = False
    ) -> Iterator[tuple[list[Row], dict[str, pa.Array]]]:
        def finished(rows: list[Row]) -> tuple[list[Row], dict[str, pa.Array]]:
            cells = dict(zip(table.names, zip(*(cells for _, cells in rows), strict=True), strict=True))
            return rows, {
                name: pa.array(cells.get(name) or [""] * len(rows), pa.large_string()) for name in self._columns
            }

        rows, characters, most = list[Row](), 0, max(256, _BATCH_CELLS // len(table.names))
        for row in table.rows(advance, noting=noting):
            rows.append(row)
            characters += sum(map(len, row[1]))
            if len(rows) == most or characters > _BATCH_CHARACTERS:
                yield finished(rows)
                rows, characters = [], 0
        if rows:
            yield finished(rows)

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        with _long_cells():
            for table in self._tables:
                for _, cells in self._batches(table, advance, noting=True):
                    own = pa.record_batch({name: column.convert(cells[name]) for name, column in self._columns.items()})
                    whole = self._partitions.extend_table(own, str(table.path))
                    yield str(table.path), to_batch(whole.to_struct_array(), self.schema)
