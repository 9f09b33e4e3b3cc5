"""Picks the files of one split, by their names or by a Hugging Face dataset's card."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats.partitions import PARTITION
from pyloader.formats.patterns import matching

_ALIKE = (("train", "training"), ("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


def spellings(split: str) -> list[str]:
    """Its own first."""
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


def by_names(names: Sequence[str], split: str | None, where: str) -> list[str]:
    """With no `split`, there must be one at most."""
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
    found = list(splits)
    listed = ", ".join(sorted(filter(None, found))[:20]) or "none"
    if split is None and len(found) > 1:
        raise UsageError(f"{where} has several splits. Pass split, as one of: {listed}")
    if split is None or (found == [None] and split == "train" and where.startswith("hf:")):  # As the Hub has it.
        return found[0]
    if not (fitting := [name for name in spellings(split) if name in found]):
        raise DatasetNotFoundError(f"{where} has no split {split!r}. Its splits are: {listed}")
    return fitting[0]


def by_card(card: Any, names: Sequence[str], split: str | None, where: str) -> list[str] | None:
    """For the names in a whole repository. None if the card does not say."""
    configs = card.get("configs") if isinstance(card, Mapping) else None
    if not isinstance(configs, list) or not (configs := [one for one in configs if isinstance(one, Mapping)]):
        return None
    usual = [one for one in configs if one.get("default") or one.get("config_name") == "default" or len(configs) == 1]
    if not usual:
        known = ", ".join(str(one.get("config_name")) for one in configs[:20])
        raise UsageError(
            f"{where} has several configurations, and no default. Add the folder of one to the URL: {known}"
        )
    folder, files = f"{usual[0].get('data_dir') or ''}/".lstrip("/"), usual[0].get("data_files")
    if not files:
        return by_names([name for name in names if name.startswith(folder)], split, where)
    patterns: dict[str | None, list[str]] = {}
    for entry in files if isinstance(files, list) else [files]:
        own, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, Mapping) else ("train", entry)
        patterns.setdefault(str(own), []).extend(map(str, paths if isinstance(paths, list) else [paths]))
    found = (
        matching(names, folder + pattern.removeprefix("./")) for pattern in patterns[_one_of(patterns, split, where)]
    )
    return list(dict.fromkeys(name for group in found for name in group))
