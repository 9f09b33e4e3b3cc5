"""Finds the shards that the arguments of `stream` name."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import splits
from pyloader.formats.listing import Folder, Listing, StorageOptions, find
from pyloader.formats.patterns import extension_of, has_suffix
from pyloader.formats.selection import check_named
from pyloader.formats.shards.base import Shards
from pyloader.formats.shards.custom import CustomShards
from pyloader.formats.shards.files import FileShards, JsonLines, ParquetShards, TextLines
from pyloader.formats.table_formats import refuse_logged_tables
from pyloader.storage.remote.urls import Address, is_url

_KINDS: dict[tuple[str, ...], type[FileShards]] = {
    (".jsonl", ".ndjson", ".json"): JsonLines,
    (".txt", ".text"): TextLines,
    (".parquet", ".pq"): ParquetShards,
}


def open_shards(
    source: Any, read: Callable[[Any], Iterable[Any]] | None, columns: Sequence[str] | None, options: StorageOptions
) -> Shards:
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and (not isinstance(source, Sequence) or isinstance(source, bytes | Mapping | Set) or not source):
        raise UsageError(
            f"stream takes a path, a URL, a pattern or a list of one or more shards, not this {type(source).__name__}. "
            "For a dataset of another library, list its shards, and pass a read= that yields the samples of one"
        )
    if read is None:
        listing = _files(source if is_path else list(source), options)
        return _kind_of(listing)(listing, columns)
    if not callable(read):
        raise UsageError(f"read must be a function that yields a shard's samples, not {read!r}")
    if columns is not None or (options is not None and not is_path):
        raise UsageError("with read=, columns and storage_options cannot apply: your function opens the shards")
    if is_url(source) and (Address(source).query or Address(source).user):
        raise UsageError("read would get a pattern's URLs without their query or password. Give a list of whole URLs")
    return CustomShards(_files(source, options).paths if is_path else list(source), read)


def _files(source: Any, options: StorageOptions) -> Listing:
    found = find(source, options)
    if isinstance(found, Folder):
        found = _in_folder(found)
    if not found:
        raise DatasetNotFoundError(f"there is no shard at {found.name}: it does not exist, or matches no file")
    if options is not None and not found.is_remote:
        raise UsageError("storage_options cannot apply to local files")
    check_named(found)
    return found


def _in_folder(folder: Folder) -> Listing:
    """All files that may be data. They must be of one split, and lie in one folder."""
    if folder.store and extension_of(posixpath.basename(folder.path)):
        try:
            folder.store.stat("")
            return Listing(folder.path, [folder.entry("")])
        except DatasetNotFoundError:  # Spark gives folders the names of files.
            pass
    seen = folder.list("all")
    data = seen.only(entry for entry in seen.entries if not entry.no_data).without_repeats()
    refuse_logged_tables(data, seen.paths)
    parts = {(posixpath.dirname(entry.name), splits.label_of(entry.name)): entry.name for entry in data.entries}
    examples = " and ".join(list(parts.values())[:2])
    fault = f"it has several splits or folders, as with {examples}" if len(parts) > 1 else ""
    if fault := fault or splits.fault_in_shards(entry.name for entry in data.entries):
        everything = posixpath.join(folder.path, f"**/*{extension_of(data.entries[0].name)}")
        raise UsageError(f"{folder.path}: {fault}. Name the shards with a pattern. For all: stream({everything!r})")
    return data


def _kind_of(listing: Listing) -> type[FileShards]:
    def kind(path: str) -> type[FileShards] | None:
        return next((shards for suffixes, shards in _KINDS.items() if has_suffix(path, suffixes)), None)

    examples = {kind(path): path for path in reversed(listing.paths)}
    if None in examples:
        raise UsageError(
            f"{examples[None]} is not named as JSON Lines, text (.txt) or Parquet. Leave it out of the pattern, or "
            "pass a read= that yields the samples of a shard"
        )
    if len(examples) > 1:
        raise UsageError(f"{' and '.join(examples.values())} differ in format. Make a stream of each, and mix them")
    return next(filter(None, examples))
