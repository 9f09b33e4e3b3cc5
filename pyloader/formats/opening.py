"""Opens a source for `Dataset`: lists its files, and hands them to the format that claims them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from dataclasses import replace
from typing import Any

from pyloader._util.arrow import is_table
from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import advice, chunk_files, hugging_face, lerobot, splits, tables
from pyloader.formats.arrow import ArrowTables, of_table
from pyloader.formats.base import Format
from pyloader.formats.chunk_files import NativeFormat
from pyloader.formats.groups import Query, needs_download, starts_as_table
from pyloader.formats.listing import Folder, Listing, find
from pyloader.formats.media_folder import MEDIA_FOLDERS, MediaFolderFormat
from pyloader.formats.media_tree import plural_of
from pyloader.formats.options import OpenOptions
from pyloader.formats.patterns import has_suffix
from pyloader.formats.provider import ChunkProvider
from pyloader.formats.registry import FORMATS, format_of, likely_format_of
from pyloader.formats.selection import Selection, check_named, select
from pyloader.storage.manifest import MANIFEST_NAME

_LINKS_ADVICE = (
    ". If an earlier release saved it, which read a file again for each link to it, give a list with all those paths"
)
_PLAINLY_PARTITIONED = re.compile(r"(\w+=[^/]*/)*[^/]*\.(parquet|pq|arrows?|feather|ipc)", re.IGNORECASE)
_PARTITIONS_ADVICE = (
    ". If an earlier release saved it, which knew only files such as day=1/part.parquet, give a list of the files that "
    "it read, and pass partitioning only if it gave their columns"
)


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
    if options.split is not None and found:
        found = splits.select(found, options.split)
    return _open_files(found, replace(options, split=None))


def selection_of(found: Folder | Listing, options: OpenOptions) -> Selection:
    """What `open_source` reads of a source that it can open."""
    if isinstance(found, Listing):
        files = found if options.split is None else splits.select(found, options.split)
        return Selection(_format_of_files(files), files)
    if not found.store and lerobot.folder_of(found.path, options):
        return Selection(lerobot.LeRobotFormat, lerobot.files_read(found.path), "not needed for its frames")
    if found.store and may_be_file(found):
        with contextlib.suppress(DatasetNotFoundError):
            found.store.stat("")
            return selection_of(Listing(found.path, [found.entry("")]), options)
    if options.split is None and chunk_files.manifest_in(found):
        return Selection(NativeFormat, Listing(found.path, [], found).whole_folder(), "beside the manifest")
    return select(found, _query_for(options))


def may_be_file(url: Folder) -> bool:
    """Whether a URL is named as a data file. Only reading tells if it is one: Spark gives folders such names."""
    return any(has_suffix(url.path, format.url_suffixes + format.weak_suffixes) for format in FORMATS)


def _query_for(options: OpenOptions) -> Query:
    picked = [format for format in MEDIA_FOLDERS[1:] if format.kind.type_name in options.typed and not options.in_paths]
    media = picked or MEDIA_FOLDERS
    if options.classes is not None:
        return Query("Dataset", media, options.split, format_is_named=True)
    formats = [
        format for format in FORMATS if format.opens_in_place and (format in media or format not in MEDIA_FOLDERS)
    ]
    given = {**(options.given or {}), "merge": options.merge, "storage_options": options.storage_options and ...}
    kept = {name: value for name, value in given.items() if value}
    return Query(
        "Dataset",
        formats,
        options.split,
        hive=bool(options.partitioning),
        names_files=bool(options.in_paths),
        kept=kept,
    )


def _file_formats() -> list[type[Format]]:
    """The formats whose files `Dataset` opens when the user names them."""
    return [format for format in FORMATS if format.opens_in_place and not format.reads_folders]


def _format_of_files(listing: Listing) -> type[Format]:
    """The one format of the files that the user has named. Those of no known name may be tables, by their content."""
    by_name = {likely_format_of(entry.path, FORMATS): entry for entry in reversed(listing.entries)}
    if (unknown := by_name.get(None)) and not unknown.store and not starts_as_table(unknown):
        reading = advice.of_unknown_format(unknown, listing.name if listing.by_stars else unknown.path, "Dataset")
        raise DatasetNotFoundError(f"{unknown.path} is not read as it is named: {reading}")
    format, *others = {one or tables.TablesFormat for one in by_name}
    if others:
        examples = " and ".join(entry.path for entry in by_name.values())
        raise UsageError(f"{listing.name} has files of several formats, such as {examples}. Name those of one")
    first = listing.entries[0]
    if (
        not first.store
        and os.path.basename(first.path) == MANIFEST_NAME
        and chunk_files.has_chunks(Folder(os.path.dirname(first.path)).list("top"))
    ):
        raise UsageError(f"{first.path} is the manifest of a dataset. Name its folder")
    if issubclass(format, MediaFolderFormat):
        reading = advice.of_media(first, format)
        raise DatasetNotFoundError(
            f"{listing.name} names {plural_of(format.kind)}. Name their folder, or use {reading}"
        )
    if not format.opens_in_place:
        raise DatasetNotFoundError(f"{first.path} is not read in place. Use {advice.call('convert', listing.name)}")
    return format


def _open_files(listing: Listing, options: OpenOptions) -> ChunkProvider:
    if not listing:
        raise DatasetNotFoundError(f"there is no dataset at {listing.name}: it does not exist, or matches no file")
    check_named(listing)
    return _open(Selection(_format_of_files(listing), listing), options)


def _open_folder(folder: Folder, options: OpenOptions) -> ChunkProvider:
    if folder.store and may_be_file(folder):
        with contextlib.suppress(DatasetNotFoundError):
            return _open_files(Listing(folder.path, [folder.entry("")]), options)
    unsplit = replace(options, split=None)
    # A web server has no listing, and ours may be long.
    if options.split is None and (provider := NativeFormat.open_without_listing(folder, options)):
        return provider
    selection = select(folder, _query_for(options))
    if selection.format is not NativeFormat:
        return _open(selection, unsplit)
    assert selection.listing.folder
    provider = NativeFormat.open_without_listing(selection.listing.folder, unsplit)
    if not provider:
        raise DatasetNotFoundError(f"the dataset in {selection.listing.name} was deleted while it was opened")
    return provider


def _open(selection: Selection, options: OpenOptions) -> ChunkProvider:
    format, listing = selection.format, selection.listing
    if needs_download(listing.entries[0], format):
        raise UsageError(f"{listing.paths[0]}: such a file is not read at a URL. Download it first")
    provider = format.open(listing, options)
    provider.state_advice += selection.state_advice
    if listing.repeats:
        provider.state_advice += _LINKS_ADVICE
    is_hive = options.partitioning and format is tables.TablesFormat
    if is_hive and not all(_PLAINLY_PARTITIONED.fullmatch(entry.name) for entry in listing.entries):
        provider.state_advice += _PARTITIONS_ADVICE
    return provider
