"""Finds the separator and the header of a CSV file, and the rows that may hold units or totals."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Sequence

from pyloader.errors import CorruptDataError
from pyloader.formats.base import ConversionReport
from pyloader.formats.csv.dialect import Dialect, Row, SplitError, filled, is_fence
from pyloader.formats.options import ConvertOptions
from pyloader.formats.patterns import has_suffix
from pyloader.formats.text_files import TextFile, line_ends_in

_SEPARATORS = ",\t;|"
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 500, 4 << 20
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")
_GAPS = ("", "na", "n/a", "nan", "null", "?")
_NO_UNIT = re.compile(r"\W*\d.*|[-+]?inf(inity)?|none|#n/a", re.IGNORECASE)  # Such as $5, or <0.1.
_USUAL_NAME = re.compile(
    r"(?!(aa?|i)$).{1,2}"  # Sorted lists of words, and lists of stop words, start with these three.
    r"|.*name|(word|token|term|text|label|tag|class|category|type|key|value|item|file|path|image|title|user|code"
    r"|source|src|target|tgt|input|output|question|answer|prompt|response|head|city|country|language|english)(e?s)?",
    re.IGNORECASE,
)
_TOTAL = re.compile(r"\s*((grand )?totals?|totale|totaal|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


class CsvFile:
    """One file, with the dialect and the header that its first lines show."""

    def __init__(self, file: TextFile, options: ConvertOptions, report: ConversionReport) -> None:
        self.path, self.file, self._options, self._report = file.path, file, options, report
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
        # Whether a later row that equals the header is surely that again. A lone word may be data, and so may numbers.
        given = rows[0][1] if options.header_line else []
        self.knows_header = len(given) > 1 and not all(map(_NUMBER.fullmatch, given))
        start = self._find_header(rows) if options.header_line is None else 0
        line, cells = rows[start]
        if len(cells) > 1 and all(cell.startswith(" ") or not cell for cell in cells[1:]) and filled(cells[1:]):
            self.dialect = Dialect(separator, not options.no_quotes, spaced=True)
            line, cells = self._sample(self.dialect, lines, line - 1)[0]
        self.has_header = options.header_line != 0
        self.skip = line - 1 if self.has_header else skip  # The lines above the table.
        self.header = [cell.strip() for cell in cells] if self.has_header else [""] * len(cells)
        self.names = [name or f"column_{number}" for number, name in enumerate(self.header, 1)]
        self.unnamed = {name for name, cell in zip(self.names, self.header, strict=True) if not cell}
        if twice := [name for name, count in collections.Counter(self.names).items() if count > 1]:
            raise CorruptDataError(f"{self.path}, line {line}: two columns are called {twice[0]!r}. Rename one")
        self._first_rows = _without_repeats(rows[start:])[1:] if self.has_header else rows
        self.units_line = self._first_rows[0][0] if self.has_header and self._starts_with_units() else None

    def _starts_with_units(self) -> bool:
        """Whether the first row has only words above numbers, and is otherwise unlike the rows below it."""
        if len(self._first_rows) < 3:
            return False
        (_, first), *below = self._first_rows
        below = [(line, list(map(self._unless_gap, cells))) for line, cells in below]
        numeric = _numeric_columns(below, min(len(first), len(self.names)))
        cells = {self._unless_gap(first[n]) for n in numeric if self.names[n] not in self._options.text}
        words = {cell for cell in cells if cell and not _NO_UNIT.fullmatch(cell)}
        if not words or any(_NUMBER.fullmatch(first[n]) for n in numeric):
            return False
        forms = {n: _form_of(cell.strip()) for n, cell in enumerate(first) if any(map(str.isalnum, cell))}
        alike = {form for n, form in forms.items() if n not in numeric and form in map(_form_of, _values(below, n))}
        # A date, a code or a path like those below it shows a sample. Words may also describe their column.
        return alike <= ({"word", "phrase", "sentence"} if len(words) > 1 else set())

    def _unless_gap(self, cell: str) -> str:
        cell = cell.strip()
        return "" if cell.lower() in _GAPS or cell in self._options.missing or _TOTAL.fullmatch(cell) else cell

    def is_total(self, last_rows: Sequence[Row]) -> bool:
        """Whether the very last has a number, and its first word is Total, which no row at either end has there."""
        line, cells = last_rows[-1]
        number = next((n for n, cell in enumerate(cells) if any(map(str.isalpha, cell))), None)
        if number is None or not _TOTAL.fullmatch(cells[number]):
            return False
        above = [row for row in (*self._first_rows, *last_rows) if row[0] < line]
        has_sum = any(re.fullmatch(r"\W*\d[\W\d]*", cell) for cell in cells[number:])
        return has_sum and cells[number].strip() not in _values(above, number)

    def _sample(self, dialect: Dialect, lines: list[str], skip: int) -> list[Row]:
        found: list[Row] = []
        with contextlib.suppress(SplitError):
            found.extend(dialect.rows(lines[skip:], self.path, skip, strict=False))
        return [(line, cells) for line, cells in found if filled(cells) and not is_fence(cells)]

    def _sniff(self, lines: list[str], skip: int, quotes: bool) -> str:
        """The separator that cuts the most rows into the same number of cells."""
        by_name = "\t" if re.search(r"\.(tsv|tab)(\.|$)", self.path.name.lower()) else ","

        if by_name == "\t" and any("\t" in line for line in lines):
            return by_name

        def score(separator: str) -> tuple[float, bool, bool, int]:
            rows = self._sample(Dialect(separator, quotes), lines, skip)
            widths = [len(cells) for _, cells in rows]
            counts = collections.Counter(width for width in widths if width > 1)
            width = max(counts, key=lambda width: (counts[width], width), default=0)
            if width and (widths[0] > 1 or (by_name == "," and self._has_title(rows, width, separator))):
                return counts[width] / len(widths), widths[0] == width, separator == "\t", width
            leaves_whole = not width and self._options.header_line is not None
            return 0, leaves_whole, separator == by_name, 0

        return max(_SEPARATORS, key=score)

    def _has_title(self, rows: list[Row], width: int, separator: str) -> bool:
        """Whether a first line of one cell is a title above rows of this width, and not the name of the only column."""
        widths = [len(cells) for _, cells in rows]
        first = widths.index(width)
        if self._options.header_line or len(rows) - first < 2 or widths.count(width) < 0.9 * (len(rows) - first):
            return False
        line, (title,) = rows[0]
        after_gap = rows[first][0] > line + first
        if after_gap or _heads_numbers(rows, first) or not re.fullmatch(r"\w+( \w+)?\s*", title):
            return True
        if separator == "|" or self._options.header_line == 0:  # Titles come from spreadsheets, which write no bars.
            return False
        raise CorruptDataError(
            f"{self.path}, line {line} may be a title, or the name of the only column. Pass --header-line "
            f"{rows[first][0]} if it is a title, and else --header-line {line}"
        )

    def _find_header(self, rows: list[Row]) -> int:
        widths = collections.Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda width: (widths[width], width))
        used = sum(any(cells[n].strip() for _, cells in rows if len(cells) == width) for n in range(width))
        # A title, and details of the export, fill few cells. A header fills all, but for a data frame's index.
        start = next((n for n, (_, c) in enumerate(rows) if 2 * filled(c) > used or _is_indexed(c, used)), 0)
        for number in range(start + 1, min(len(rows) - 1, 20)):
            line, cells = rows[number - 1]
            after_gap = rows[number][0] > line + line_ends_in(",".join(cells)) + 1
            # Details that are as wide as the table, or names of groups of columns.
            if (after_gap or filled(rows[start][1]) < used - 1) and _heads_numbers(rows, number):
                if used <= filled(rows[start][1]) <= width and not _are_details(rows[start:number], rows[number][1]):
                    raise CorruptDataError(
                        f"{self.path}: line {rows[start][0]} or line {rows[number][0]} may be the header. Pass "
                        f"--header-line {rows[start][0]} or --header-line {rows[number][0]}"
                    )
                start = number
                break
        line, cells = rows[start]
        below = _without_repeats(rows[start:])[1:]
        numeric = _numeric_columns(below, len(cells))
        if numeric:
            # A gap in the first column is how a data frame heads its index.
            is_data = all(_NUMBER.fullmatch(cells[n]) or (n and cells[n].strip().lower() in _GAPS) for n in numeric)
            is_data = is_data and not _numbers_its_columns(cells, below)
        else:
            is_list = len(cells) == 1 and not has_suffix(self.path.name, (".csv",))
            is_data = _looks_like_data(cells, below, is_list or self.dialect.separator == "\t")
        if is_data:
            has_spaces = width == 1 and {len(row[0].split(" ")) for _, row in rows} in ({2}, {3})
            raise CorruptDataError(
                f"{self.path}, line {line} looks like data, and not like the names of columns. Pass --header-line "
                f"{line} if it is the header, or --header-line 0 if there is none"
                + ". If spaces separate its cells, add --separator ' '"
                * has_spaces
            )
        self.knows_header = bool(numeric)
        if start:
            self._report.notes.append(
                f"{self.path}: took line {line} as the header, and skipped what is above it. "
                "If that is wrong, pass --header-line"
            )
        return start


def _without_repeats(rows: list[Row]) -> list[Row]:
    """A header and the rows below it, but for the headers of files that were appended."""
    header = rows[0][1]
    return [rows[0], *(row for row in rows[1:] if row[1] != header and not row[1][0].startswith("\ufeff"))]


def _are_details(rows: list[Row], header: list[str]) -> bool:
    """Whether they are names with their values, and not a header and first samples: several in a block, or marked."""
    (first, cells), last = rows[0], rows[-1][0]
    is_marked = cells[0].strip().endswith(":") or cells[-1].strip()[:1].isdigit()
    has_gap = any(cell.strip().lower() in _GAPS[1:] for cell in header)
    return filled(cells) == 2 and not has_gap and (is_marked or 0 < last - first == len(rows) - 1)


def _numbers_its_columns(first: list[str], below: list[Row]) -> bool:
    """Whether a row is like id,0,1,2: a word above codes or paths, and then a count."""
    name, *numbers = map(str.strip, first)
    counts = any(numbers == [str(start + n) for n in range(len(numbers))] for start in (0, 1))
    forms = {_form_of(cells[0].strip()) for _, cells in below}
    return counts and len(numbers) > 1 and _form_of(name) == "word" and not forms & {"word", "phrase"}


def _looks_like_data(first: list[str], below: list[Row], often_lacks_header: bool) -> bool:
    """Whether a row of text is like those below it, as a header would not be."""
    phrases = words = 0
    for number, name in enumerate(map(str.strip, first)):
        values, form = _values(below, number), _form_of(name)
        is_alike = 2 * sum(_form_of(value) == form for value in values) > len(values)
        if name in values or (is_alike and form not in ("word", "phrase")):
            return True
        phrases += " " in name and 2 * sum(" " in value for value in values) > len(values)
        words += not _USUAL_NAME.fullmatch(name) and _is_one_of_a_list(name, values)
    return often_lacks_header and len(first) in (phrases, words)


def _is_one_of_a_list(name: str, values: list[str]) -> bool:
    """Whether it is a lone word in the same case as those below it, which are too varied to be categories."""
    shapes = [(one.isalpha() and len(one) <= 20, one.islower(), one.isupper()) for one in (name, *values)]
    is_varied = len(set(values)) > max(1, 0.8 * len(values))
    return shapes[0][0] and is_varied and 2 * shapes[1:].count(shapes[0]) > len(values)


def _form_of(cell: str) -> str:
    if len(cell.split()) > 3 or (" " in cell and cell.endswith((".", "!", "?"))):
        return "sentence"
    if re.search(r"\w\.(jpe?g|png|tiff?|webp|txt|json|npy|wav|flac|mp[34])( |$)|://", cell, re.IGNORECASE):
        return "path"
    if re.search(r"\d", cell):
        return re.sub(r"-?\d+", "0", " ".join(cell.split()))
    return "phrase" if " " in cell else "word"


def _is_indexed(cells: list[str], used: int) -> bool:
    return used == 2 == len(cells) and not cells[0].strip()


def _values(rows: list[Row], column: int) -> list[str]:
    return [cells[column].strip() for _, cells in rows if len(cells) > column and cells[column].strip()]


def _numeric_columns(rows: list[Row], width: int) -> list[int]:
    columns = (_values(rows, column) for column in range(width))
    return [number for number, cells in enumerate(columns) if cells and all(map(_NUMBER.fullmatch, cells))]


def _heads_numbers(rows: list[Row], number: int) -> bool:
    """Whether this row is all words, with a column of numbers below it and none of those above it."""
    cells = rows[number][1]
    numeric = _numeric_columns(rows[number + 1 :], len(cells))
    if not numeric or any(map(_NUMBER.fullmatch, cells)) or not all(cells[n].strip() for n in numeric):
        return False
    return not set(numeric) <= set(_numeric_columns(rows[1:number], len(cells)))
