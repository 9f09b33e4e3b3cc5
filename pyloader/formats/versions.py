"""Finds the files of a folder that are named as copies or versions of others, so that joining them would be a guess."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from pyloader.formats.patterns import extension_of

_MARK = re.compile(r"[\W_]")
_COPY = re.compile(r"\(\d+\)|(?<![a-z])(copy|backup|bak|old|orig|original|tmp)(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"test|val(?:id(?:ation)?)?|dev", re.IGNORECASE)
_NUMBERS = re.compile(r"[-_. ]*\d[-_.\d]*(of[-_]\d+)?$")
_OF_SHARD = re.compile(r"(part|shard|chunk|of)?\d*|[0-9a-f]{4,}", re.IGNORECASE)
_OF_HIVE = re.compile(r"(\d_copy_\d+|\.c\d{3})$")  # Hive names an insert so, and Spark a task's next file.
_TRAIN = ("train", "Train")


def versions_among(names: Sequence[str]) -> dict[str, str]:
    """For each such name, what sets it apart from its original, without numbers.

    That is another extension, as d.jsonl.gz has; a split within a word, as mnisttest has beside mnisttrain; or more
    words, as data_small has. In a folder of many subjects, with virginia and west_virginia, only a copy's words count.
    """
    stems = {name: name.removesuffix(extension_of(name)) for name in names if not _OF_HIVE.search(name)}
    originals = {stem: name for name, stem in reversed(stems.items())}
    bases = {*originals, *(_NUMBERS.sub("", stem) for stem in originals)}  # So data_old extends data_0 too.
    versions, longer = {}, {}
    for name, stem in stems.items():
        split = _HELD_OUT.search(stem, stem.rfind("/") + 1)
        if originals[stem] != name:
            versions[name] = extension_of(name)
        elif split and any(stem[: split.start()] + train + stem[split.end() :] in originals for train in _TRAIN):
            versions[name] = split[0]
        elif added := next((rest for part, rest in _cuts(stem) if part in bases and _says_more(rest)), ""):
            longer[name] = added
    subjects = {
        _unnumbered(stem.rpartition("/")[2])
        for name, stem in stems.items()
        if name not in versions and name not in longer
    }
    versions |= {name: added for name, added in longer.items() if len(subjects) == 1 or _COPY.search(added)}
    return {name: _unnumbered(difference) for name, difference in versions.items()}


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Each start and each end of a name that a mark sets off, in the same folder, with the rest of the name."""
    start = stem.rfind("/") + 1
    for mark in _MARK.finditer(stem, start):
        yield stem[: mark.start()], stem[mark.start() :]
        yield stem[:start] + stem[mark.end() :], stem[start : mark.end()]


def _says_more(added: str) -> bool:
    """Whether it is more than the number or the hash of a shard, as in data_2, data-part2 or data-3fa9."""
    return bool(_COPY.search(added)) or not all(map(_OF_SHARD.fullmatch, _MARK.split(added)))


def _unnumbered(text: str) -> str:
    return re.sub(r"\d+", "0", text)
