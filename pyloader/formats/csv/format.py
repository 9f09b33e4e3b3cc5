"""CSV and TSV. The files are read twice: once for the types of their columns, and once to store them."""

from __future__ import annotations

import contextlib
import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pyloader._util.arrow import pa
from pyloader.errors import SchemaError, UsageError
from pyloader.formats.base import Advance, ConversionReport, Format, Samples
from pyloader.formats.csv.column_types import CsvColumn
from pyloader.formats.csv.dialect import SplitError
from pyloader.formats.csv.header import CsvFile
from pyloader.formats.csv.rows import RowReader
from pyloader.formats.indexed import Indexed
from pyloader.formats.listing import Listing
from pyloader.formats.options import OpenOptions
from pyloader.formats.partitions import Partitions
from pyloader.formats.text_files import MAX_LINE, TextFile
from pyloader.formats.text_tables import open_text
from pyloader.schema.arrow import to_batch
from pyloader.schema.types import MAX_FIELDS, Struct

_QUOTING = ("quotes", "no_quotes")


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
    takes = ("on_error", "encoding", "separator", "header_line", "extra_rows", "decimal", "missing", "text", *_QUOTING)

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        return open_text(cls, listing, options)

    def prepare(self) -> None:
        if self.options.quotes and self.options.no_quotes:
            raise UsageError("pass --quotes or --no-quotes, and not both")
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
                for lines, cells in self._batches(table, advance):
                    for name, column in self._columns.items():
                        column.add(cells[name], table.path, lines)

    def _survey_without_quotes(self, error: SplitError) -> None:
        """Tries again with quotes as plain text, since many programs write tab-separated text with no quoting."""
        if self.options.quotes or not all(
            table.dialect.separator == "\t" and table.dialect.quotes for table in self._tables
        ):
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
    ) -> Iterator[tuple[Sequence[int], dict[str, pa.Array]]]:
        """Some rows' lines, and their cells in each column. A file may lack one that has no name."""
        empty = pa.scalar("", pa.large_string())
        report = self.report if noting else ConversionReport()
        for lines, columns in RowReader(table, self.options, report).blocks(advance):
            own = dict(zip(table.names, columns, strict=True))
            yield lines, {name: own[name] if name in own else pa.repeat(empty, len(lines)) for name in self._columns}

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        with _long_cells():
            for table in self._tables:
                for _, cells in self._batches(table, advance, noting=True):
                    own = pa.record_batch({name: column.convert(cells[name]) for name, column in self._columns.items()})
                    whole = self._partitions.extend_table(own, str(table.path))
                    yield str(table.path), to_batch(whole.to_struct_array(), self.schema)
