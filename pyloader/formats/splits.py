"""What the names of files say of their split, and of their place in a run of shards."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats.listing import Listing
from pyloader.formats.partitions import PARTITION

# The names in a row stand in for each other. "eval" is a test set to some, and a validation set to others.
_ALIKE = (
    ("train", "training", "trn"),
    ("trainval",),
    ("validation", "valid", "val", "dev"),
    ("test", "testing", "tst"),
    ("eval", "evaluation"),
    ("holdout", "heldout"),
)
_WORDS = [word for row in _ALIKE for word in row]
SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?:set|data)?(?![a-z])")
SHARD = re.compile(r"(?P<prefix>.+?)[-_.](?P<number>\d{1,9})[-_]of[-_](?P<count>\d{1,9})(?!\d)(?P<end>.*)")
_HASH = re.compile(r"[-_.][0-9a-f]{8,}")


def label_of(name: str) -> str:
    """All that a relative path says of splits, in no partition but split=. Files of one split have the same label."""
    *folders, file = name.lower().split("/")
    folders = [folder for folder in folders if folder.startswith("split=") or not PARTITION.fullmatch(folder)]
    words = [word for folder in folders for word in SPLIT.findall(folder)]
    own, shard = SPLIT.findall(file), SHARD.fullmatch(file)
    if own and shard:  # Hugging Face's train_sft and train_gen are two splits.
        own = [re.sub(r"[-._]*\d+", "", shard["prefix"])]
    return "/".join(dict.fromkeys(words + own))


def spelled(split: str, found: Collection[str], where: str) -> str | None:
    """The name that a split has among those found: its own, or else the only one that stands in for it."""
    fitting = [split] if split in found else [name for name in _spellings(split) if name in found]
    if len(fitting) > 1:
        raise UsageError(f"{where} has no split {split!r}, and several that may be meant: {', '.join(fitting)}")
    return fitting[0] if fitting else None


def _spellings(split: str) -> Sequence[str]:
    return next((row for row in _ALIKE if split in row), [split])


def split_of(name: str, asked: str | None = None) -> tuple[str | None, str]:
    """The split that a path shows first, and the folders before that. A shard's is all that precedes its number."""
    parts = name.split("/")
    for number, part in enumerate(parts):
        if own := _shown_by(part, asked, is_file=number + 1 == len(parts)):
            return own, "/".join(one for one in parts[:number] if not PARTITION.fullmatch(one))
    return None, ""


def _shown_by(part: str, asked: str | None, *, is_file: bool) -> str | None:
    if is_file and (shard := SHARD.fullmatch(part)):
        return shard["prefix"]
    if not is_file and (partition := PARTITION.fullmatch(part)):
        return partition[2] if partition[1] == "split" else None
    if asked in (part, part.partition(".")[0]):
        return asked
    words = {*SPLIT.findall(part.lower()), *(word for word in re.split(r"[-._ \d]+", part.lower()) if word == asked)}
    return words.pop() if len(words) == 1 else None


def select(listing: Listing, split: str | None) -> Listing:
    """The files of one split, by their names. If none is asked for, the listing must have one at most."""
    shown = {entry: split_of(entry.name, split) for entry in listing.entries}
    shards = {shard["prefix"] for entry in shown if (shard := SHARD.fullmatch(entry.name.rpartition("/")[2]))}
    if split and shards.isdisjoint(_spellings(split)):  # Then the shards of wiki-train are of the split train.
        words = {prefix: _shown_by(prefix, split, is_file=True) for prefix in shards}
        shorter = {prefix: word for prefix, word in words.items() if word in _spellings(split)}
        shown = {entry: (shorter.get(own or "", own), above) for entry, (own, above) in shown.items()}
    wanted = one_of({own for own, _ in shown.values()}, split, listing.name)
    chosen = {entry: above for entry, (own, above) in shown.items() if own == wanted}
    if len(folders := sorted({above or "." for above in chosen.values()})) > 1:
        raise UsageError(
            f"{listing.name} has that split in several folders. Open one of them: {', '.join(folders[:20])}"
        )
    return replace(listing, entries=list(chosen))


def one_of(found: Collection[str | None], split: str | None, where: str) -> str | None:
    """The one of these splits that was asked for. None stands for files whose names show no split."""
    named = sorted(filter(None, found))
    listed = ", ".join(named[:20]) or "none"
    if split is None and len(found) > 1:
        raise UsageError(f"{where} has several splits. Pass split, as one of: {listed}")
    if split is None or (not named and split == "train" and where.startswith("hf:")):  # As the Hub has it.
        return next(iter(found), None)
    if not (fitting := spelled(split, named, where)):
        raise DatasetNotFoundError(f"{where} has no split {split!r}. Its splits are: {listed}")
    return fitting


def fault_in_shards(names: Iterable[str]) -> str:
    """What is wrong with the files whose names end as -00001-of-00004 does. It is empty if each such run is whole."""
    runs: dict[str, dict[int, set[int]]] = {}
    unhashed: dict[str, str] = {}
    for name in names:
        folder, slash, file = name.rpartition("/")
        if shard := SHARD.fullmatch(file):
            by_count = runs.setdefault(folder + slash + shard["prefix"], {})
            by_count.setdefault(int(shard["count"]), set()).add(int(shard["number"]))
            first_name = unhashed.setdefault(name.removesuffix(shard["end"]) + _HASH.sub("", shard["end"]), name)
            if first_name != name:
                return f"{first_name} and {name} are the same shard of two runs"
    for prefix, by_count in runs.items():
        (count, numbers), *others = by_count.items()
        if others:
            return f"the shards of {prefix} are of two runs, one of {count} and one of {others[0][0]}"
        first = int(count in numbers and 0 not in numbers)  # Some programs count from 1.
        missing = next((number for number in range(first, first + count) if number not in numbers), None)
        if missing is not None:
            return f"{prefix} has {len(numbers)} of its {count} shards, and the first that is missing is {missing:05}"
    return ""
