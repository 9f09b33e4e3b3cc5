"""Picks the files of one split, by their names or by a Hugging Face dataset's card."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats.listing import Listing
from pyloader.formats.partitions import PARTITION
from pyloader.formats.patterns import matches

SPLIT = re.compile(r"(?<![a-z])(?:train|training|test|testing|val|valid|validation|dev)(?![a-z])")
_ALIKE = (("train", "training"), ("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


def select(listing: Listing, split: str | None) -> Listing:
    """The files of one split. If none is asked for, the listing must have one at most."""
    entries = {entry.name: entry for entry in listing.entries}
    names = _by_card(listing.folder and listing.folder.card, list(entries), split, listing.name)
    return replace(listing, entries=[entries[name] for name in names])


def warn_if_several(paths: Sequence[str]) -> None:
    """Warns if files that are about to be joined seem to be of different splits."""
    rooted = [f"/{path}" for path in paths]
    above = os.path.commonpath(rooted)
    words = [set(SPLIT.findall(os.path.relpath(path, above).lower())) for path in rooted]
    shared = set.intersection(*words)
    examples = {word: path for found, path in zip(words[::-1], paths[::-1], strict=True) for word in found - shared}
    if len(set(examples.values())) > 1:
        named = ", ".join(f"{word} ({examples[word]})" for word in sorted(examples))
        warnings.warn(f"these files are joined, and seem to be of different splits: {named}", stacklevel=1)


def spellings(split: str) -> list[str]:
    """The split's own name, and then those that stand in for it."""
    return [split, *(other for group in _ALIKE if split in group for other in group if other != split)]


def _split_of(name: str, asked: str | None) -> tuple[str, str] | None:
    """The split that a path shows, and the folders before that."""
    parts, known = name.split("/"), {word for group in _ALIKE for word in group} | {asked}
    for number, part in enumerate(parts):
        is_file = number + 1 == len(parts)
        found = _SHARD.fullmatch(part) if is_file else PARTITION.fullmatch(part)
        whole = found[1] if found and is_file else found[2] if found and found[1] == "split" else part.partition(".")[0]
        words = [word for word in re.split(r"[-._ \d]+", part.lower()) if word in known and not found]
        if (found and is_file) or whole in known or len(words) == 1:
            above = [one for one in parts[:number] if not PARTITION.fullmatch(one)]
            return whole if (found and is_file) or whole in known else words[0], "/".join(above)
    return None


def _by_names(names: Sequence[str], split: str | None, where: str) -> list[str]:
    groups: dict[str | None, dict[str, list[str]]] = {}
    for name in names:
        own, above = _split_of(name, split) or (None, "")
        groups.setdefault(own, {}).setdefault(above, []).append(name)
    chosen = groups[_one_of(groups, split, where)] if groups else {"": []}
    if len(chosen) > 1:
        raise UsageError(
            f"{where} has that split in several folders. Open one of them: {', '.join(sorted(chosen)[:20])}"
        )
    return next(iter(chosen.values()))


def _one_of(splits: Iterable[str | None], split: str | None, where: str) -> str | None:
    """The one of these splits that was asked for. None stands for files whose names show no split."""
    found = list(splits)
    listed = ", ".join(sorted(filter(None, found))[:20]) or "none"
    if split is None and len(found) > 1:
        raise UsageError(f"{where} has several splits. Pass split, as one of: {listed}")
    if split is None or (found == [None] and split == "train" and where.startswith("hf:")):  # As the Hub has it.
        return found[0]
    if not (fitting := [name for name in spellings(split) if name in found]):
        raise DatasetNotFoundError(f"{where} has no split {split!r}. Its splits are: {listed}")
    return fitting[0]


def _by_card(card: Any, names: Sequence[str], split: str | None, where: str) -> list[str]:
    """Goes by the card's default configuration, and by the names where that does not say."""
    listed = card.get("configs") if isinstance(card, Mapping) else None
    configs = [one for one in listed if isinstance(one, Mapping)] if isinstance(listed, list) else []
    if not configs:
        return _by_names(names, split, where)
    usual = [one for one in configs if one.get("default") or one.get("config_name") == "default" or len(configs) == 1]
    if not usual:
        known = ", ".join(str(one.get("config_name")) for one in configs[:20])
        raise UsageError(
            f"{where} has several configurations, and no default. Add the folder of one to the URL: {known}"
        )
    folder, files = f"{usual[0].get('data_dir') or ''}/".lstrip("/"), usual[0].get("data_files")
    if not files:
        return _by_names([name for name in names if name.startswith(folder)], split, where)
    patterns: dict[str | None, list[str]] = {}
    for entry in files if isinstance(files, list) else [files]:
        own, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, Mapping) else ("train", entry)
        patterns.setdefault(str(own), []).extend(map(str, paths if isinstance(paths, list) else [paths]))
    wanted = [folder + pattern.removeprefix("./") for pattern in patterns[_one_of(patterns, split, where)]]
    return list(dict.fromkeys(name for pattern in wanted for name in names if matches(name, pattern)))
