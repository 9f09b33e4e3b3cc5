"""How the lines of a CSV file fall into cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pyloader.errors import CorruptDataError

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: bool
    spaced: bool = False  # Whether a space follows each separator.

    def rows(self, lines: Iterable[str], name: object, skip: int, *, strict: bool = True) -> Iterator[Row]:
        """The rows in these lines, above which the file has `skip` others."""
        reader = csv.reader(
            lines,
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


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and bool(re.fullmatch(r"```\w*\s*|\x1a", cells[0]))
