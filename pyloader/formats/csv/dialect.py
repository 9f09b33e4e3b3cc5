"""Finds the separator and the header of a CSV file, and reads its rows."""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pyloader._util.arrow import pa, pc
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError
from pyloader.formats.base import Advance, ConversionReport
from pyloader.formats.options import ConvertOptions
from pyloader.formats.text_files import TextFile

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.
Block = tuple[Sequence[int], list["pa.Array"]]  # Some rows' lines, and their columns.

_SEPARATORS = ",\t;|"
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 500, 4 << 20
_BLOCK_CELLS, _BLOCK_CHARACTERS = 1 << 18, 1 << 21
_NOT_PLAIN = ('"', "\ufeff", "```", "\x1a", "\0")
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: bool
    spaced: bool = False  # Whether a space follows each separator.

    def rows(self, lines: Iterable[str], name: object, skip: int = 0, *, strict: bool = True) -> Iterator[Row]:
        reader = csv.reader(
            itertools.islice(lines, skip, None),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )
        line = skip + 1
        try:
            for cells in reader:
                yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise SplitError(
                f"{name}, line {line}: the row that starts here has an unclosed or stray quote ({error}). "
                "If quotes are plain text in this file, pass --no-quotes"
            ) from None


class SplitError(CorruptDataError):
    """A row does not fall into the cells that it should."""


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and bool(re.fullmatch(r"```\w*\s*|\x1a", cells[0]))


class CsvFile:
    """One file, with the dialect and the header that its first lines show."""

    def __init__(self, file: TextFile, options: ConvertOptions, report: ConversionReport) -> None:
        self.path, self._file, self._options, self._report = file.path, file, options, report
        lines, size = [], 0
        for text in itertools.islice(file.lines(), _SAMPLED_LINES + (options.header_line or 0)):
            lines.append(text)
            if (size := size + len(text)) > _SAMPLED_CHARACTERS and len(lines) > (options.header_line or 0) + 2:
                break
        declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
        skip = options.header_line - 1 if options.header_line else int(bool(declared))
        separator = options.separator or (declared[1] if declared else self._sniff(lines, skip, not options.no_quotes))
        self.dialect = Dialect(separator, not options.no_quotes)
        rows = self._sample(self.dialect, lines, skip)
        if not rows:
            raise CorruptDataError(f"{self.path} is empty: it has no header and no rows")
        start = self._find_header(rows) if options.header_line is None else 0
        line, cells = rows[start]
        if len(cells) > 1 and all(cell.startswith(" ") or not cell for cell in cells[1:]) and _filled(cells[1:]):
            self.dialect = Dialect(separator, not options.no_quotes, spaced=True)
            line, cells = self._sample(self.dialect, lines, line - 1)[0]
        self._skip, self._has_header = line - 1, options.header_line != 0
        self._header_was_given = options.header_line is not None
        self._header = [cell.strip() for cell in cells] if self._has_header else [""] * len(cells)
        self.names = [name or f"column_{number}" for number, name in enumerate(self._header, 1)]
        self.unnamed = {name for name, given in zip(self.names, self._header, strict=True) if not given}
        if twice := [name for name, count in collections.Counter(self.names).items() if count > 1]:
            raise CorruptDataError(f"{self.path}, line {line}: two columns are called {twice[0]!r}. Rename one")

    def _sample(self, dialect: Dialect, lines: list[str], skip: int) -> list[Row]:
        found: list[Row] = []
        with contextlib.suppress(SplitError):
            found.extend(dialect.rows(lines, self.path, skip, strict=False))
        return [(line, cells) for line, cells in found if _filled(cells) and not _is_fence(cells)]

    def _sniff(self, lines: list[str], skip: int, quotes: bool) -> str:
        """The separator that cuts the most rows into the same number of cells."""
        by_name = "\t" if re.search(r"\.(tsv|tab)(\.|$)", self.path.name.lower()) else ","

        def score(separator: str) -> tuple[float, bool, bool, int]:
            widths = [len(cells) for _, cells in self._sample(Dialect(separator, quotes), lines, skip)]
            counts = collections.Counter(width for width in widths if width > 1)
            width = max(counts, key=lambda width: (counts[width], width), default=0)
            if not width:
                return 0, False, separator == by_name, 0
            # A title may come first; but a first line of one cell is also how a file of one column starts.
            below = widths[widths.index(width) :]
            if widths[0] == 1 and (len(below) < 2 or below.count(width) < 0.9 * len(below)):
                return 0, False, separator == by_name, 0
            return counts[width] / len(widths), widths[0] == width, separator == "\t", width

        return max(_SEPARATORS, key=score)

    def _find_header(self, rows: list[Row]) -> int:
        widths = collections.Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda width: (widths[width], width))
        used = sum(any(cells[n].strip() for _, cells in rows if len(cells) == width) for n in range(width))
        # A title, and details of the export, fill few cells. A header fills all, but for a data frame's index.
        start = next((n for n, (_, c) in enumerate(rows) if 2 * _filled(c) > used or _is_indexed(c, used)), 0)
        for number in range(start + 1, min(len(rows) - 1, 20)):
            after_gap = rows[number][0] > rows[number - 1][0] + 1
            # Details that are as wide as the table, or names of groups of columns.
            if (after_gap or _filled(rows[start][1]) < used - 1) and _heads_numbers(rows, number):
                start = number
                break
        line, cells = rows[start]
        below = [row for row in rows[start + 1 :] if not row[1][0].startswith("\ufeff")]  # Not other files' headers.
        numeric = _numeric_columns(below, len(cells))
        if numeric:
            is_data = all(_NUMBER.fullmatch(cells[n]) for n in numeric)
        else:
            is_data = _looks_like_data(cells, below, self.dialect.separator == "\t")
        if is_data:
            raise CorruptDataError(
                f"{self.path}, line {line} looks like data, and not like the names of columns. Pass --header-line "
                f"{line} if it is the header, or --header-line 0 if there is none"
            )
        if start:
            self._report.notes.append(
                f"{self.path}: took line {line} as the header, and skipped what is above it. "
                "If that is wrong, pass --header-line"
            )
        return start

    def blocks(self, advance: Advance, *, noting: bool) -> Iterator[Block]:
        """All rows, with a column for each name. Empty ones are left out, and reported if `noting`."""
        done = yield from self._plain_blocks(advance)
        if done is None:
            return
        rows, characters, most = list[Row](), 0, max(256, _BLOCK_CELLS // len(self.names))
        for row in self._rows(None if done else advance, done, noting):
            rows.append(row)
            characters += sum(map(len, row[1]))
            if len(rows) == most or characters > _BLOCK_CHARACTERS:
                yield _as_block(rows)
                rows, characters = [], 0
        if rows:
            yield _as_block(rows)

    def _plain_blocks(self, advance: Advance) -> Generator[Block, None, int | None]:
        """The first rows, while Arrow splits them as `_rows` would. Returns their last line, if more follow."""
        from pyarrow import csv as arrow_csv

        done = 0
        if self.dialect.spaced or not self.dialect.separator.isascii():
            return done
        names = list(map(str, range(len(self.names))))
        options = (
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=16 * _BLOCK_CHARACTERS),
            arrow_csv.ParseOptions(delimiter=self.dialect.separator, quote_char=False, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        with self._file.opened(advance) as file:
            line = self._skip + self._has_header + 1
            if line == 1 or any(file.readline(_BLOCK_CHARACTERS).count('"') % 2 for _ in range(line - 1)):
                return done
            while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
                if len(block) == 2 * _BLOCK_CHARACTERS or any(mark in block for mark in _NOT_PLAIN):
                    return done
                try:
                    with without_forks():
                        table = arrow_csv.read_csv(pa.BufferReader(block.encode()), *options)
                except pa.ArrowInvalid:
                    return done
                first = pc.utf8_trim_whitespace(table.column(0))
                if pc.any(pc.is_in(first, pa.array(["", self._header[0]], first.type))).as_py():
                    return done  # It may be an empty row, or the header again.
                yield range(line, line + len(table)), [column.combine_chunks() for column in table.columns]
                line += len(table)
                done = line - 1
        return None

    def _rows(self, advance: Advance | None, after: int, noting: bool) -> Iterator[Row]:
        """The rows after this line, each with a cell for each name."""
        width = len(self.names)
        needed = max((number for number, name in enumerate(self._header, 1) if name), default=width)
        rows = self.dialect.rows(self._file.lines(advance), self.path, after or self._skip)
        guessed = None if self._header_was_given else self._header[0]
        for line, cells in itertools.islice(self._checking_quotes(rows), self._has_header and not after, None):
            if cells and cells[0].startswith("\ufeff") and self._starts_joined_file(line, cells):
                continue
            if cells and cells[0].strip() == guessed and [cell.strip() for cell in cells] == self._header:
                raise CorruptDataError(
                    f"{self.path}, line {line} repeats line {self._skip + 1}, which was taken as the header. Pass "
                    f"--header-line 0 if there is no header, or --header-line {self._skip + 1} to store this line as a "
                    "sample"
                )
            if not (cells and cells[0].strip()) and not _filled(cells):
                if noting and (len(cells) == width or width == 1):  # It may have been meant as a sample.
                    self._report.skip("empty row", f"{self.path}, line {line}")
                continue
            if len(cells) != width:
                if _is_fence(cells):
                    continue
                if len(cells) < needed or _filled(cells[width:]):
                    error = SplitError(
                        f"{self.path}, line {line} has {len(cells)} cells, and line {self._skip + 1} has {width}. "
                        f"A value that holds {self.dialect.separator!r} needs quotes. See also --separator and "
                        "--header-line"
                    )
                    self._report.bad(error, self._options, counts=noting)
                    continue
                cells = [*cells, *[""] * width][:width]
            yield line, cells

    def _starts_joined_file(self, line: int, cells: list[str]) -> bool:
        """Whether a row with a byte order mark is the header of another file, as `cat` leaves of Excel's."""
        names = [cells[0].removeprefix("\ufeff").strip().strip('"'), *(cell.strip() for cell in cells[1:])]
        if self._has_header and names != self._header and set(names) & set(self._header) - {""}:
            raise CorruptDataError(
                f"{self.path}, line {line} starts another file, whose columns are {names} and not {self._header}. "
                "Keep the files apart, and name them all"
            )
        if not self._has_header:
            cells[0] = cells[0].removeprefix("\ufeff")
        return self._has_header and names == self._header

    def _checking_quotes(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Passes rows on, and refuses a file in which two stray quotes may have joined several rows."""
        separator = self.dialect.separator
        may_be_stray = self.dialect.quotes and not self._options.quotes and (len(self.names) > 1 or separator == "\t")
        for (line, cells), (following, _) in itertools.pairwise(itertools.chain(rows, [(sys.maxsize, [])])):
            if may_be_stray and following > line + 1:
                text = separator.join(cells)
                lines = list(filter(None, re.split(r"[\r\n]", text)))
                is_prose = separator != "\t" and not self.dialect.spaced and f"{separator} " in text
                if len(lines) > 1 and not is_prose and all(map(self._fits_unquoted, lines)):
                    if all(map(self._fits_unquoted, itertools.islice(self._file.lines(), self._skip, None))):
                        raise CorruptDataError(
                            f"{self.path}, line {line}: a quote makes one row of {len(lines)} lines that each look "
                            "like a row. Pass --no-quotes if quotes are plain text in this file, and else --quotes"
                        )
                    may_be_stray = False  # Another row needs its quotes.
            yield line, cells

    def _fits_unquoted(self, line: str) -> bool:
        return not line.strip() or line.count(self.dialect.separator) == len(self.names) - 1


def _as_block(rows: list[Row]) -> Block:
    lines, cells = zip(*rows, strict=True)
    return lines, [pa.array(column, pa.large_string()) for column in zip(*cells, strict=True)]


def _looks_like_data(first: list[str], below: list[Row], is_tab_separated: bool) -> bool:
    """Whether a row of text is like those below it, as a header would not be."""
    phrases = 0
    for number, name in enumerate(map(str.strip, first)):
        values = [cells[number].strip() for _, cells in below if len(cells) > number and cells != first]
        values = list(filter(None, values))
        form = _form_of(name)
        is_alike = 2 * sum(_form_of(value) == form for value in values) > len(values)
        if name in values or (is_alike and form not in ("word", "phrase")):
            return True
        phrases += form == "phrase" and 2 * sum(" " in value for value in values) > len(values)
    return is_tab_separated and phrases == len(first)


def _form_of(cell: str) -> str:
    if len(cell.split()) > 3 or (" " in cell and cell.endswith((".", "!", "?"))):
        return "sentence"
    if " " in cell:
        return "phrase"
    if re.search(r"\w\.(jpe?g|png|tiff?|webp|txt|json|npy|wav|flac|mp[34])$|://", cell, re.IGNORECASE):
        return "path"
    return re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else "word"


def _is_indexed(cells: list[str], used: int) -> bool:
    return used == 2 == len(cells) and not cells[0].strip()


def _numeric_columns(rows: list[Row], width: int) -> list[int]:
    columns = ([cells[n] for _, cells in rows if len(cells) > n and cells[n].strip()] for n in range(width))
    return [number for number, cells in enumerate(columns) if cells and all(map(_NUMBER.fullmatch, cells))]


def _heads_numbers(rows: list[Row], number: int) -> bool:
    """Whether this row is all words, with a column of numbers below it and none of those above it."""
    cells = rows[number][1]
    numeric = _numeric_columns(rows[number + 1 :], len(cells))
    if not numeric or any(map(_NUMBER.fullmatch, cells)) or not all(cells[n].strip() for n in numeric):
        return False
    return not set(numeric) <= set(_numeric_columns(rows[1:number], len(cells)))
