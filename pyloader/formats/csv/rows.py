"""Reads the rows of a CSV file. Arrow splits the blocks that it would split as Python does, and Python the others."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from pyloader._util.arrow import pa, pc
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError
from pyloader.formats.base import Advance, ConversionReport
from pyloader.formats.csv.dialect import Row, SplitError, filled, is_fence
from pyloader.formats.csv.header import CsvFile
from pyloader.formats.options import ConvertOptions
from pyloader.formats.text_files import BLOCK, fits, lines_in

Block = tuple[Sequence[int], list["pa.Array"]]  # Some rows' lines, and their columns.

_BLOCK_CELLS = 1 << 18
_LINE_END = r"\r\n|\r|\n"


class RowReader:
    """One pass over a file."""

    def __init__(self, table: CsvFile, options: ConvertOptions, report: ConversionReport) -> None:
        self._table, self._options, self._report = table, options, report
        self._path, self._dialect, self._width = table.path, table.dialect, len(table.names)
        self._before_header = table.has_header
        self._empty: list[int] = []  # The lines of the latest rows, while those have no values.
        self._has_empty_samples = False
        has_cells = self._width > 1 or self._dialect.separator == "\t"
        self._may_be_stray = self._dialect.quotes and not options.quotes and has_cells

    def blocks(self, advance: Advance) -> Iterator[Block]:
        """All samples, with a column for each name."""
        held: Block = (), []
        last_rows: list[Row] = []
        for lines, columns in self._all_blocks(advance):
            if held[0]:
                yield held
            ends = zip(lines[-2:], *(column[-2:].to_pylist() for column in columns), strict=True)
            last_rows = [*last_rows[-1:], *((line, cells) for line, *cells in ends)][-2:]
            is_units = lines[0] == self._table.units_line and self._skips(lines[0], "units")
            # Copied, since if_else of pyarrow 18 spoils text that has an offset.
            held = (lines[1:], [pa.concat_arrays([column[1:]]) for column in columns]) if is_units else (lines, columns)
        lines, columns = held
        if lines and self._table.is_total(last_rows) and self._skips(lines[-1], "totals"):
            lines, columns = lines[:-1], [column[:-1] for column in columns]
        if lines:
            yield lines, columns
        # Spreadsheets pad with empty rows. That is in doubt only where such rows are samples further up.
        kept = (line for line in self._empty if not self._skips(line, "padding", is_sure=not self._has_empty_samples))
        yield from self._gathered((line, [""] * self._width) for line in kept)

    def _skips(self, line: int, what: str, *, is_sure: bool = False) -> bool:
        """Whether to leave out a row that seems to be no sample."""
        if self._options.extra_rows == "keep":
            return False
        if not (self._options.extra_rows or is_sure):
            raise CorruptDataError(
                f"{self._path}, line {line} may be a row of {what}, or a sample. Delete it, or pass --extra-rows skip "
                "to leave such rows out, or --extra-rows keep if they are samples"
            )
        self._report.skip("empty row" if what == "padding" else "extra row", f"{self._path}, line {line}")
        return True

    def _all_blocks(self, advance: Advance) -> Iterator[Block]:
        texts = self._table.file.blocks(advance, self._table.skip, pairs_quotes=self._dialect.quotes)
        for numbers, text in texts:
            is_whole = self._has_whole_rows(text)
            if is_whole and (block := self._split_by_arrow(numbers, text)):
                yield block
                continue
            lines = lines_in(text)
            if not is_whole:  # Only Python can tell where its last row ends, so it reads the rest of the file.
                lines = itertools.chain(lines, (line for _, rest in texts for line in lines_in(rest)))
            yield from self._gathered(self._rows(self._dialect.rows(lines, self._path, numbers.start - 1)))

    def _has_whole_rows(self, text: str) -> bool:
        """Whether each quote that opens a cell is closed, at that cell's end."""
        if not self._dialect.quotes or '"' not in text:
            return True
        ends = rf"\x{{{ord(self._dialect.separator):x}}}\r\n"
        cell = rf'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*|)'
        return not self._dialect.spaced and fits(text, f"{cell}(?:[{ends}]{cell})*")

    def _split_by_arrow(self, numbers: range, text: str) -> Block | None:
        """None if some row may need more than splitting."""
        from pyarrow import csv as arrow_csv

        separator, quote = self._dialect.separator, self._dialect.quotes and '"'
        if self._before_header or self._empty or self._dialect.spaced or not separator.isascii():
            return None
        if "\ufeff" in text or "\0" in text:
            return None
        names, content = list(map(str, range(self._width))), text.encode()
        options = (
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            arrow_csv.ParseOptions(
                delimiter=separator, quote_char=quote, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        try:
            with without_forks():
                table = arrow_csv.read_csv(pa.BufferReader(content), *options)
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        first = pc.utf8_trim_whitespace(columns[0])
        if pc.is_in(first, pa.array(["", *self._table.header], first.type)).true_count:
            return None  # It may be an empty row, or a header.
        if len(table) == len(numbers):
            return numbers, columns
        heights = 1 + sum(pc.count_substring_regex(column, _LINE_END).to_numpy() for column in columns)
        lines = (numbers.start + np.cumsum(heights) - heights).tolist()
        if self._may_be_stray:
            tall = np.flatnonzero(heights > 1)
            for row, *cells in zip(tall, *(column.take(tall).to_pylist() for column in columns), strict=True):
                self._check_quotes(lines[row], cells)
        return lines, columns

    def _gathered(self, rows: Iterator[Row]) -> Iterator[Block]:
        held, characters, most = list[Row](), 0, max(256, _BLOCK_CELLS // self._width)
        for row in rows:
            held.append(row)
            characters += sum(map(len, row[1]))
            if len(held) == most or characters > BLOCK:
                yield _as_block(held)
                held, characters = [], 0
        if held:
            yield _as_block(held)

    def _rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows that are samples, each with a cell for each name."""
        header, width = self._table.header, self._width
        needed = max((number for number, name in enumerate(header, 1) if name), default=width)
        names = set(header) if self._table.has_header else set()
        for line, cells in rows:
            self._check_quotes(line, cells)
            start = cells[0].strip() if cells else ""
            if self._before_header:
                self._before_header = False
                continue
            if not start and not filled(cells):
                if len(cells) != width:
                    if width == 1:  # It may have been meant as a sample.
                        self._report.skip("empty row", f"{self._path}, line {line}")
                    continue
                if width > 1:  # Spreadsheets pad so, and it is a sample only if others follow.
                    self._empty.append(line)
                    continue
            elif (start in names or start.startswith("\ufeff")) and self._is_header(line, cells):
                continue
            if len(cells) != width:
                if is_fence(cells):
                    continue
                if len(cells) < needed or filled(cells[width:]):
                    error = SplitError(
                        f"{self._path}, line {line} has {len(cells)} cells, and line {self._table.skip + 1} has "
                        f"{width}. A value that holds {self._dialect.separator!r} needs quotes. See also --separator "
                        "and --header-line"
                    )
                    self._report.bad(error, self._options)
                    continue
                cells = [*cells, *[""] * width][:width]
            if self._empty:
                yield from ((earlier, [""] * width) for earlier in self._empty)
                self._empty, self._has_empty_samples = [], True
            yield line, cells

    def _is_header(self, line: int, cells: list[str]) -> bool:
        """Whether a row heads a file that was appended, as by `cat` or `to_csv(mode="a")`."""
        header, first, is_marked = self._table.header, self._table.skip + 1, cells[0].startswith("\ufeff")
        if not self._table.has_header:
            cells[0] = cells[0].removeprefix("\ufeff")
            return False
        names = [cells[0].removeprefix("\ufeff").strip().strip('"'), *(cell.strip() for cell in cells[1:])]
        if names != header:
            # Below a data frame's numbered columns, a row such as 0,,1 is data.
            is_reordered = self._table.knows_header and sorted(names) == sorted(header) and not names[0].isdigit()
            if is_reordered or (is_marked and set(names) & set(header) - {""}):
                raise CorruptDataError(
                    f"{self._path}, line {line} starts another file, whose columns are {names} and not {header}. "
                    "Keep the files apart, and name them all"
                )
            return False
        if is_marked or self._table.knows_header:
            self._report.skip("repeated header", f"{self._path}, line {line}")
            return True
        if self._options.header_line is None:
            raise CorruptDataError(
                f"{self._path}, line {line} repeats line {first}, which was taken as the header. Pass --header-line 0 "
                f"if there is no header, and else --header-line {first}"
            )
        return False

    def _check_quotes(self, line: int, cells: list[str]) -> None:
        """Refuses a file in which two stray quotes may have joined several rows into this one."""
        separator = self._dialect.separator
        text = separator.join(cells) if self._may_be_stray else ""
        if "\n" not in text and "\r" not in text:
            return
        if separator != "\t" and not self._dialect.spaced and f"{separator} " in text:  # It is prose.
            return
        lines = list(filter(None, re.split(_LINE_END, text)))
        if len(lines) > 1 and all(map(self._fits_unquoted, lines)):
            if all(map(self._fits_unquoted, itertools.islice(self._table.file.lines(), self._table.skip, None))):
                raise CorruptDataError(
                    f"{self._path}, line {line}: a quote makes one row of {len(lines)} lines that each look "
                    "like a row. Pass --no-quotes if quotes are plain text in this file, and else --quotes"
                )
            self._may_be_stray = False  # Another row needs its quotes.

    def _fits_unquoted(self, line: str) -> bool:
        return not line.strip() or line.count(self._dialect.separator) == self._width - 1


def _as_block(rows: list[Row]) -> Block:
    lines, cells = zip(*rows, strict=True)
    return lines, [pa.array(column, pa.large_string()) for column in zip(*cells, strict=True)]
