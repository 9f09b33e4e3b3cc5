"""Patterns for the names of files, with braces, stars or suffixes, and the order in which files are read."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Iterable

from pyloader.errors import UsageError

_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
_MOST_NAMES = 10**6
_HIDDEN = (".", "~$", "_temporary")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_EXTENSION = re.compile(rf"\.[A-Za-z]\w*({'|'.join(map(re.escape, _COMPRESSED))})?$", re.IGNORECASE)


def expand_braces(pattern: str) -> list[str]:
    """Expands {000..099} and {a,b} as a shell does."""
    if "{" not in pattern:
        return [pattern]
    from braceexpand import braceexpand

    # The library builds each range in full before it gives the first name.
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern)) <= _MOST_NAMES:
        try:
            names = list(itertools.islice(braceexpand(pattern, escape=False), _MOST_NAMES + 1))
        except ValueError:  # Its braces are unbalanced, so they are plain text.
            return [pattern]
        if len(names) <= _MOST_NAMES:
            return names
    raise UsageError(f"a pattern's braces may stand for {_MOST_NAMES} files at most")


def matches(name: str, pattern: str) -> bool:
    """Whether a relative path fits. A star stays within one name, and two stars stand for any folders.

    As in a shell, neither stands for a hidden name. Excel's lock files and Spark's unfinished output count as hidden.
    """
    parts = name.split("/")
    ends = {0}  # How many parts the pattern so far can have taken.
    for wanted in pattern.split("/"):
        if wanted == "**":
            for end, part in enumerate(parts):
                if end in ends and not part.startswith(_HIDDEN):
                    ends.add(end + 1)
        else:
            ends = {end + 1 for end in ends if end < len(parts) and _fits(parts[end], wanted)}
    return len(parts) in ends


def _fits(part: str, wanted: str) -> bool:
    return fnmatch.fnmatchcase(part, wanted) and (wanted.startswith(_HIDDEN) or not part.startswith(_HIDDEN))


def may_match_below(folder: str, pattern: str) -> bool:
    """Whether files below this relative folder can fit the pattern."""
    parts = pattern.split("/")
    longest = len(parts) if parts[-1] == "**" else len(parts) - 1
    return any(matches(folder, "/".join(parts[:count])) for count in range(1, longest + 1))


def extension_of(name: str) -> str:
    """A name's last suffix, with the one before if that only tells of compression. A number is none."""
    found = _EXTENSION.search(name)
    return found[0] if found else ""


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    """Whether a name ends so, in any case, and perhaps before a suffix such as .gz."""
    name = name.lower()
    return (name.rpartition(".")[0] if name.endswith(_COMPRESSED) else name).endswith(suffixes)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorts numbers by their value, so that part-2 comes before part-10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), name), name))
