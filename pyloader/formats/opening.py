"""Opens a source for `Dataset`: lists its files, and hands them to the format that claims them."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import replace
from typing import Any

from pyloader._util.arrow import is_table
from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import chunk_files, hugging_face, splits, tables
from pyloader.formats.arrow import ArrowTables, of_table
from pyloader.formats.base import Evidence, Format
from pyloader.formats.listing import Folder, Listing, find
from pyloader.formats.options import OpenOptions
from pyloader.formats.partitions import PARTITION
from pyloader.formats.patterns import has_suffix
from pyloader.formats.provider import ChunkProvider
from pyloader.formats.registry import FORMATS, choose_format, format_of
from pyloader.storage.manifest import MANIFEST_NAME


def is_file_list(source: object) -> bool:
    """Whether this is a list of data files that `Dataset` opens. Any other list is a dataset of its items."""
    formats = _file_formats()

    def is_data_file(item: object) -> bool:
        return isinstance(item, str | os.PathLike) and bool(format_of(os.fsdecode(item).partition("?")[0], formats))

    return isinstance(source, list | tuple) and bool(source) and all(map(is_data_file, source))


def open_source(source: Any, options: OpenOptions) -> ChunkProvider:
    if is_table(source):
        options.allow("a table", "columns")
        return ArrowTables("a table", functools.partial(of_table, source), options.columns)
    if hugging_face.is_dataset(source):
        return hugging_face.open_dataset(source, options)
    is_list = isinstance(source, list | tuple) and bool(source)
    if not is_list and not isinstance(source, str | os.PathLike):
        raise UsageError(
            "Dataset opens a folder, a URL, files, an Arrow table or a Hugging Face dataset, "
            f"not {type(source).__name__}"
        )
    if is_list and options.split is not None:
        raise UsageError("split cannot apply to a list of files. List only that split's, or give a folder or a pattern")
    found = find(source, options.storage_options)
    if isinstance(found, Folder):
        return _open_folder(found, options)
    if options.split is not None:
        found, options = splits.select(found, options.split), replace(options, split=None)
    return _open_files(found, options)


def _file_formats() -> list[type[Format]]:
    """The formats whose files `Dataset` opens when the user names them."""
    return [format for format in FORMATS if format.opens_in_place and not format.reads_folders]


def _open_files(listing: Listing, options: OpenOptions) -> ChunkProvider:
    """Opens files of one format. Those of no known name are taken for tables, which are told by their content."""
    if not listing:
        raise DatasetNotFoundError(f"there is no dataset at {listing.name}: it does not exist, or matches no file")
    listing.require_files()
    known = _file_formats()
    format, *others = {format_of(path, known) or tables.TablesFormat for path in listing.paths}
    if others:
        raise UsageError(f"{listing.name} has files of several formats. Name those of one, with a pattern")
    if listing.is_remote and not format.url_suffixes:
        raise UsageError(f"{listing.paths[0]}: the format {format.name} is not read at a URL. Download it first")
    splits.warn_if_several(listing.paths)
    return format.open(listing, options)


def _open_folder(folder: Folder, options: OpenOptions) -> ChunkProvider:
    if folder.store and any(has_suffix(folder.path, format.url_suffixes) for format in FORMATS):
        with contextlib.suppress(DatasetNotFoundError):  # Spark gives folders the names of files.
            return _open_files(Listing(folder.path, [folder.entry("")]), options)
    if options.split is not None:
        return _open_split(folder, options.split, replace(options, split=None))
    for format in FORMATS:
        if provider := format.open_without_listing(folder, options):
            return provider
    listing = folder.list("partitions" if options.partitioning else "top")
    if not chunk_files.has_chunks(listing):
        if own_tables := tables.tables_in(listing):  # They are read whatever else the folder holds.
            return _open_files(own_tables, options)
        formats = [format for format in FORMATS if format.opens_in_place]
        if chosen := choose_format(listing, formats, "Name the files with a pattern, or a folder"):
            format, claimed = chosen
            if format.reads_folders:
                return format.open(claimed, options)
            if odd := [one.path for one in listing.visible if one.is_folder and has_suffix(one.name, format.suffixes)]:
                raise UsageError(f"{odd[0]} is a folder, and would be left out. Name the files with a pattern")
            return _open_files(claimed, options)
    if folder.store and folder.store.commit:  # On the Hub, data usually lies in a subfolder.
        return _open_split(folder, None, options)
    raise _nothing_found(folder, listing)


def _open_split(folder: Folder, split: str | None, options: OpenOptions) -> ChunkProvider:
    """Opens the local subfolder of that name, or else the files below the folder that belong to the split."""
    for name in splits.spellings(split) if split and not folder.store else ():
        if "/" not in name and name.strip(".") and os.path.isdir(folder.entry(name).path):
            return _open_folder(folder.subfolder(name), options)
    below = folder.list("all")
    claims = [claimed for format in _file_formats() if (claimed := format.claim(below, Evidence.NAMES))]
    if claims and not chunk_files.has_chunks(below):
        claims = claims[:1] if folder.store else claims  # At a URL, Parquet files are preferred to tars.
        files = below.only(entry for claimed in claims for entry in claimed.entries)
        return _open_files(splits.select(files, split), options)
    manifests = below.only(entry for entry in below.entries if entry.name.endswith(f"/{MANIFEST_NAME}"))
    if folder.store and manifests and (chosen := splits.select(manifests, split)):
        return _open_folder(folder.subfolder(chosen.entries[0].name.rpartition("/")[0]), options)
    if split is None:
        raise _nothing_found(folder, below)
    subfolders = ", ".join(sorted({entry.name.split("/")[0] for entry in below.visible if "/" in entry.name})[:20])
    raise DatasetNotFoundError(f"{folder.path} has no split {split!r}. Its folders are: {subfolders or 'none'}")


def _nothing_found(folder: Folder, listing: Listing) -> DatasetNotFoundError:
    subfolders = sorted(entry.name for entry in listing.entries if entry.is_folder)
    if split := next(filter(splits.SPLIT.fullmatch, subfolders), None):
        reason = f"it holds splits. Pick one, as in split={split!r}"
    elif partition := next(filter(PARTITION.fullmatch, subfolders), None):
        reason = f'it has its files in folders such as {partition}. Pass partitioning="hive"'
    else:
        reason = f"{folder.entry(MANIFEST_NAME).path} does not exist{' (404)' if folder.store else ''}"
    return DatasetNotFoundError(f"there is no dataset {'at' if folder.store else 'in'} {folder.path}: {reason}")
