"""Braces and stars in the names of files."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Iterable, Sequence

from pyloader.errors import UsageError
from pyloader.formats.suffixes import in_natural_order

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_MOST_NAMES = 10**6


def has_braces(text: str) -> bool:
    return bool(_BRACES.search(text))


def expanded(text: str) -> list[str]:
    """As a shell expands {000..099} and {a,b}."""
    choices: list[Sequence[str | int]] = []
    widths = []
    for number, part in enumerate(_BRACES.split(text)):
        ends = part.split("..") if number % 2 and "," not in part else []
        if ends:
            first, last = map(int, ends)
            choices.append(range(first, last + 1) if first <= last else range(first, last - 1, -1))
        else:
            choices.append(part.split(",") if number % 2 else [part])
        widths.append(max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0)
    if math.prod(map(len, choices)) > _MOST_NAMES:
        raise UsageError(f"a pattern's braces may stand for {_MOST_NAMES} files at most")
    return ["".join(map(str.zfill, map(str, parts), widths)) for parts in itertools.product(*choices)]


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """A star stays within a folder's or file's name, and two stand for any folders."""

    def fits(parts: list[str], wanted: list[str]) -> bool:
        ends = {0}  # How many parts the pattern so far can have taken.
        for one in wanted:
            if one == "**":
                ends = set(range(min(ends, default=len(parts) + 1), len(parts) + 1))
            else:
                ends = {end + 1 for end in ends if end < len(parts) and fnmatch.fnmatchcase(parts[end], one)}
        return len(parts) in ends

    return in_natural_order(name for name in names if fits(name.split("/"), pattern.split("/")))
