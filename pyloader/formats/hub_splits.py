"""Picks a configuration and a split of a dataset on the Hugging Face Hub, as the `datasets` library does."""

from __future__ import annotations

import collections
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import advice, splits
from pyloader.formats.groups import is_image
from pyloader.formats.listing import Entry, Listing
from pyloader.formats.patterns import has_suffix, matches
from pyloader.formats.registry import FORMATS
from pyloader.formats.tables import TablesFormat
from pyloader.storage.manifest import MANIFEST_NAME
from pyloader.storage.remote.urls import HUB_PATH

Config = Mapping[str, Any]


def by_card(data: Listing, seen: Listing, split: str | None) -> Listing | None:
    """The files that the dataset's card names for the split. It is None if the card says nothing of this folder."""
    assert data.folder and data.folder.store
    card, place = data.folder.card, HUB_PATH.fullmatch(data.folder.store.address.path)
    prefix = posixpath.join((place and place["path"]) or "", "")  # The card's paths start at the repository's root.
    listed = card.get("configs") if isinstance(card, Mapping) else None
    configs = [one for one in listed if isinstance(one, Mapping)] if isinstance(listed, list) else []
    if prefix:  # The folder picks the configurations that lie in it, or else those that reach into it.
        configs = [config for config in configs if _files_of(config, data, prefix)]
        configs = [one for one in configs if all(path.startswith(prefix) for _, path in _patterns(one))] or configs
    if not configs:
        return None
    usual = [one for one in configs if one.get("default") or one.get("config_name") == "default" or len(configs) == 1]
    if not usual:
        raise _no_default(configs, data, seen, prefix)
    by_split = _files_of(usual[0], data, prefix)
    if not by_split:
        raise DatasetNotFoundError(f"there is no dataset at {data.name}: the files that its card names are not there")
    if None in by_split:
        return by_names(by_split[None], split)
    return _commonest(by_split[splits.one_of(by_split, split, data.name)])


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
        found[split] += [entry for entry in data.entries if matches(prefix + entry.name, pattern)]
    return {split: replace(data, entries=list(dict.fromkeys(files))) for split, files in found.items() if files}


def _no_default(configs: list[Config], data: Listing, seen: Listing, prefix: str) -> UsageError:
    names = ", ".join(str(config.get("config_name")) for config in configs[:50])
    lines = [
        f"\n  {config.get('config_name')}, {split or 'all'}: "
        + advice.call("Dataset", advice.pattern_for(_commonest(files).entries, seen))
        for config in configs[: advice.MOST_SHOWN]
        for split, files in _files_of(config, data, prefix).items()
    ]
    return UsageError(
        f"{data.name} has several configurations, and no default: {names}. If one has a folder of its own, add that "
        f"to the URL. Or name its files:{''.join(lines)}"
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
