"""Picks a configuration and a split of a Hugging Face dataset, on the Hub or in a clone, as `datasets` does."""

from __future__ import annotations

import collections
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import advice, splits
from pyloader.formats.base import Format, decoding
from pyloader.formats.groups import Query, data_of
from pyloader.formats.listing import Entry, Listing
from pyloader.formats.media_kinds import is_image
from pyloader.formats.patterns import has_suffix, matches
from pyloader.formats.registry import FORMATS, format_of
from pyloader.formats.tables import TablesFormat
from pyloader.storage.manifest import MANIFEST_NAME
from pyloader.storage.remote.urls import HUB_PATH

Config = Mapping[str, Any]


def card_in(top: Listing) -> Any:
    """The data at the head of a local folder's README.md, if that names files."""
    for entry in top.entries:
        if entry.name == "README.md" and os.path.isfile(entry.path):
            with decoding(entry.path), open(entry.path, "rb") as file:
                if b"\nconfigs:" in file.read().partition(b"\n---")[0]:
                    from huggingface_hub import metadata_load

                    return metadata_load(entry.path)
    return None


def names_files_of(formats: Sequence[type[Format]], data: Listing) -> bool:
    """Whether the card names some of these files, and only such as these formats read one by one."""
    listings = (files for config in _configs(data) for files in _files_of(config, data, "").values())
    named = {format_of(entry.name, formats) for files in listings for entry in files.entries}
    return bool(named) and all(format and not format.reads_folders for format in named)


def _configs(data: Listing) -> list[Config]:
    card = data.folder and data.folder.card
    listed = card.get("configs") if isinstance(card, Mapping) else None
    return [one for one in listed if isinstance(one, Mapping)] if isinstance(listed, list) else []


def by_card(data: Listing, seen: Listing, query: Query) -> Listing | None:
    """The files that the dataset's card names for the split. It is None if the card says nothing of this folder."""
    assert data.folder
    configs, store = _configs(data), data.folder.store
    place = HUB_PATH.fullmatch(store.address.path) if store else None
    prefix = posixpath.join((place and place["path"]) or "", "")  # The card's paths start at the repository's root.
    if prefix or not store:  # The folder picks the configurations that lie in it, or else those that reach into it.
        configs = [config for config in configs if _files_of(config, data, prefix)]
        configs = [one for one in configs if all(path.startswith(prefix) for _, path in _patterns(one))] or configs
    if not configs:
        return None
    usual = [one for one in configs if one.get("default") or one.get("config_name") == "default" or len(configs) == 1]
    if not usual:
        names = ", ".join(str(config.get("config_name")) for config in configs[:50])
        raise UsageError(
            f"{data.name} has several configurations, and no default: {names}. If one has a folder of its own, open "
            f"that. Or name its files:{_readings(configs, seen, prefix, query)}"
        )
    by_split = _files_of(usual[0], data, prefix)
    if not by_split:
        raise DatasetNotFoundError(f"there is no dataset at {data.name}: the files that its card names are not there")
    if None in by_split:
        return by_names(by_split[None], query.split)
    if query.caller == "convert" and len(by_split) > 1:  # It has no flag for the split.
        raise UsageError(f"{data.name} has several splits. Name one:{_readings(usual[:1], seen, prefix, query)}")
    return _commonest(by_split[splits.one_of(by_split, query.split, data.name)])


def _patterns(config: Config) -> Iterator[tuple[str | None, str]]:
    """Each pattern of a configuration, with its split. That is None if the files' names are to tell."""
    folder, files = config.get("data_dir") or "", config.get("data_files")
    if isinstance(files, Mapping):
        files = [{"split": split, "path": paths} for split, paths in files.items()]
    if not files:
        yield None, posixpath.normpath(posixpath.join(folder, "**"))
        return
    for entry in files if isinstance(files, list) else [files]:
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, Mapping) else ("train", entry)
        for path in paths if isinstance(paths, list) else [paths]:
            yield str(split), posixpath.normpath(posixpath.join(folder, str(path)))


def _files_of(config: Config, data: Listing, prefix: str) -> dict[str | None, Listing]:
    """For each split of a configuration that has files here, those files in the order of its patterns."""
    found: dict[str | None, list[Entry]] = collections.defaultdict(list)
    for split, pattern in _patterns(config):
        start = re.split(r"[*?\[]", pattern)[0]  # A card may have a configuration for each few files.
        near = data.starting_with(start[len(prefix) :]) if start.startswith(prefix[: len(start)]) else []
        found[split] += data.only(entry for entry in near if matches(prefix + entry.name, pattern)).entries
    return {split: replace(data, entries=list(dict.fromkeys(files))) for split, files in found.items() if files}


def _readings(configs: list[Config], seen: Listing, prefix: str, query: Query) -> str:
    """A line for each split of these configurations, with the call that reads it."""
    data = data_of(seen)
    return "".join(
        f"\n  {config.get('config_name')}, {split or 'all'}: "
        + advice.call(query.caller, advice.pattern_for(_commonest(files).entries, seen), **query.kept)
        for config in configs[: advice.MOST_SHOWN]
        for split, files in _files_of(config, data, prefix).items()
    )


def by_names(data: Listing, split: str | None) -> Listing:
    """The files of the split, where no card says. Shards in the folder data, as push_to_hub writes them, come first."""
    pushed = data.only(entry for entry in data.entries if matches(entry.name, "data/*-?????-of-?????*"))
    files = _commonest(pushed or data)
    shown = {splits.split_of(entry.name)[0] for entry in files.entries}
    if split == "test" and not pushed and shown.isdisjoint(("test", "testing")) and shown & {"eval", "evaluation"}:
        split = "eval"
    return splits.select(files, split)


def _commonest(data: Listing) -> Listing:
    """The files of the format that has the most of them, among those that are read at a URL. Parquet wins a tie."""
    suffixes = [TablesFormat.url_suffixes, (MANIFEST_NAME,), *(format.url_suffixes for format in FORMATS)]
    most = max(([entry for entry in data.entries if has_suffix(entry.name, own)] for own in suffixes), key=len)
    has_more_images = sum(is_image(entry.name) for entry in data.entries) > len(most)
    if not most or (has_more_images and not splits.label_of(posixpath.basename(most[0].name))):
        return data  # The library would read the images.
    return replace(data, entries=most)
