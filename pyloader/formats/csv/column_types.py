"""Decides, from all its cells, whether a column of a CSV file holds booleans, integers, floats or text."""

from __future__ import annotations

import builtins
import collections
from collections.abc import Sequence

from pyloader._util.arrow import pa, pc
from pyloader.formats.options import ConvertOptions
from pyloader.schema.infer import EXACT_IN_FLOAT
from pyloader.schema.types import Optional, Type, as_type

_SPACES = " \u00a0\u202f'"
_GROUPING = {"plain": "", ".": "," + _SPACES, ",": "." + _SPACES}  # For each style of number.
# More digits than a float holds: 18, or 16 if it is large, as a stamp is. Programs print small floats with 17.
_LONG = r"^-?(\d{6}[\d.]{11,}|[0.]*[1-9][\d.]{18,})$"


def _pattern(style: str) -> str:
    """Matches the numbers of this style. A leading zero or plus sign marks a code, and so does the form 12e3."""
    point = "," if style == "," else r"\."
    whole = r"0|[1-9]\d*" + (rf"|[1-9]\d{{0,2}}([{_GROUPING[style]}]\d{{3}})+" if _GROUPING[style] else "")
    fraction = rf"(({whole}){point}\d*|{point}\d+)"
    scientific = rf"((\d|{fraction})[eE][-+]?|({whole})[eE][-+])\d+"
    return rf"^([-−]?({whole})|[-−+]?({fraction}|{scientific})|[-+]?(?i:nan|inf|infinity))$"  # noqa: RUF001


def _plain(cells: pa.Array, style: str) -> pa.Array:
    if style != "plain":
        cells = pc.replace_substring(pc.replace_substring_regex(cells, f"[{_GROUPING[style]}]", ""), ",", ".")
    return pc.utf8_ltrim(pc.replace_substring(cells, "\u2212", "-"), "+")


def _matches(cells: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(cells, pattern).true_count)


class CsvColumn:
    """Sees all cells of a column through `add`, picks their type in `settle`, and can then `convert` them."""

    def __init__(self, name: str, options: ConvertOptions) -> None:
        self.name, self._options = name, options
        self.values = self._missing = self._marked = 0
        self._forced = name in options.text or name in options.in_paths
        self._is_widened = name in options.in_paths and name not in options.text  # While all cells are like 7.0.
        self._long: list[pa.Array] = []
        self._styles = [] if self._forced else [options.decimal] if options.decimal else list(_GROUPING)
        self._is_bool = not self._forced
        self._facts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._numbers, self._first_word = 0, ""
        self._style: str | None = None

    def _present(self, cells: pa.Array, *, text: bool = False) -> pa.Array:
        """The cells, with null for what is missing. In text, an empty cell is the empty string."""
        trimmed = pc.utf8_trim_whitespace(cells)
        marks = pa.array([*self._options.missing, *[""] * (not text)], cells.type)
        return pc.if_else(pc.is_in(trimmed, marks), None, cells if text else trimmed)

    def add(self, cells: pa.Array, file: object, lines: Sequence[int]) -> None:
        self._marked += self._present(cells, text=True).null_count if self._options.missing else 0
        present = self._present(cells)
        self._missing += present.null_count
        self.values += len(present) - present.null_count
        self._is_widened = self._is_widened and not pc.match_substring_regex(present, r"^\d{1,15}\.0$").false_count
        if self._forced or (self._first_word and not self._styles and not self._is_bool and not self._numbers):
            return
        count = len(present) - present.null_count
        self._is_bool = self._is_bool and _matches(present, "^(?i:true|false)$") == count
        fits = pc.match_substring_regex(present, _pattern(self._options.decimal or "plain"))
        self._numbers += fits.true_count
        if fits.false_count and not self._first_word:
            row = pc.index(fits, False).as_py()
            self._first_word = f"{file}, line {lines[row]} has {present[row].as_py()[:40]!r}"
        # With no mark in them, cells read the same in every style.
        if not fits.false_count and not _matches(present, f"[.,{_SPACES}]"):
            facts = self._facts_of(present, "plain")
            self._facts.update((style, fact) for style in self._styles for fact in facts)
            return
        self._styles = [style for style in self._styles if _matches(present, _pattern(style)) == count]
        if self._styles:
            plain = _plain(present, self._styles[0])
            if long := plain.filter(pc.match_substring_regex(plain, _LONG)):
                self._long.append(long)
        self._facts.update((style, fact) for style in self._styles for fact in self._facts_of(present, style))

    @staticmethod
    def _facts_of(cells: pa.Array, style: str) -> list[str]:
        plain = _plain(cells.drop_null(), style)
        whole = pc.match_substring_regex(plain, r"^(0|-?[1-9]\d*)$")  # Only a float keeps the sign of -0.
        facts = {"digits": _matches(plain, r"\d"), "fraction": whole.false_count}
        facts["overflow"] = pc.is_inf(plain.cast(pa.float64())).true_count - _matches(plain, "(?i)inf")
        try:
            ends = pc.min_max(plain.filter(whole).cast(pa.int64()))
            facts["wide"] = any(abs(end.as_py() or 0) > EXACT_IN_FLOAT for end in ends.values())
        except pa.ArrowInvalid:
            facts["overflow"] = True
        return [fact for fact, holds in facts.items() if holds]

    def _merges_values(self) -> bool:
        """Whether cells that differ would be one float."""
        long = pa.chunked_array(self._long, pa.large_string())
        fractions = pc.unique(pc.utf8_rtrim(long.filter(pc.match_substring(long, ".")), "0"))
        return len(pc.unique(fractions.cast(pa.float64()))) < len(fractions)

    @property
    def needs_decimal_comma(self) -> bool:
        return "," in self._styles and "plain" not in self._styles and bool(self._facts[",", "fraction"])

    def settle(self, *, semicolons: bool, has_commas: bool) -> str:
        """Picks the type, knowing this of the whole file. Returns what the user should know of the choice."""
        if self._is_widened and self._missing:  # pandas writes integers so if their column has a gap.
            self._style = "plain"
            return ""
        styles, note = self._styles, ""
        either = "plain" in styles and "," in styles and self._facts["plain", "fraction"]  # As 1.234 is.
        if self._options.decimal:
            self._style = next(iter(styles), None)
        elif semicolons and has_commas and "," in styles:  # How spreadsheets save where the comma is the decimal mark.
            self._style, note = ",", "has numbers with a decimal comma" if self._first_word or either else ""
        elif either and has_commas:
            return "is text, since its points may be decimal or mark thousands. Pass --decimal . or --decimal ,"
        elif "plain" in styles:
            self._style = "plain"
            note = "has decimal points. If they mark thousands, pass --decimal ," if either and semicolons else ""
        elif styles == ["."] and self._facts[".", "fraction"]:
            self._style, note = ".", "has numbers with marks between the thousands"
        elif styles:
            return f"is text, since {self._first_word}. If these are numbers, pass --decimal . or --decimal ,"
        style = self._style or ""
        is_rounded = self._facts[style, "fraction"] and (self._facts[style, "wide"] or self._merges_values())
        if self._facts[style, "overflow"] or is_rounded:
            self._style = None
            return "is text, since it has numbers that 64 bits cannot hold"
        if not self._facts[style, "digits"]:
            self._style = None
        if self._style is None and self._numbers and self._first_word:
            has_digits = any(map(str.isdigit, self._first_word.rpartition(" has ")[2]))
            advice = "" if has_digits else ". If that means no value, pass it as --missing"
            return f"is text, since {self._first_word}{advice}"
        return note

    @property
    def _kind(self) -> builtins.type:
        if self._style:
            return float if self._facts[self._style, "fraction"] else int
        return bool if self._is_bool and self.values else str

    @property
    def type(self) -> Type:
        optional = self._marked if self._kind is str else self._missing
        return Optional(self._kind) if optional else as_type(self._kind)

    def convert(self, cells: pa.Array) -> pa.Array:
        present = self._present(cells, text=self._kind is str)
        if self._style and self._is_widened:
            return present.cast(pa.float64()).cast(pa.int64())
        if self._style:
            return _plain(present, self._style).cast(pa.float64() if self._kind is float else pa.int64())
        return pc.equal(pc.ascii_lower(present), "true") if self._kind is bool else present
