"""Sorts the files below a folder into groups. Those of one group can be read as one dataset with no guess."""

from __future__ import annotations

import collections
import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from pyloader.formats import splits
from pyloader.formats.base import Format
from pyloader.formats.chunk_files import NativeFormat
from pyloader.formats.listing import Entry, Listing
from pyloader.formats.mds import INDEX_NAME
from pyloader.formats.media_folder import ImageFolderFormat
from pyloader.formats.media_kinds import format_of_media
from pyloader.formats.npy import NpyFormat
from pyloader.formats.partitions import PARTITION
from pyloader.formats.patterns import extension_of, has_suffix
from pyloader.formats.registry import FORMATS, format_of, likely_format_of
from pyloader.formats.tables import TablesFormat
from pyloader.formats.versions import versions_among
from pyloader.storage.manifest import MANIFEST_NAME

# The files that list a dataset's other files, with the extensions of those: ours, save_to_disk's, MDS's and litdata's.
_INDEXES = {MANIFEST_NAME: (".arrow",), "state.json": (".arrow",), INDEX_NAME: (".mds", ".bin")}
_TABLE_STARTS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


@dataclass(frozen=True)
class Query:
    """Who reads a source, and what the user has said about it."""

    caller: Literal["Dataset", "convert", "token_files"]
    formats: Sequence[type[Format]]  # Those that the caller reads.
    split: str | None = None
    hive: bool = False
    format_is_named: bool = False  # If so, files of other formats are ignored.
    names_files: bool = False  # Whether the rows name other files.
    kept: Mapping[str, Any] = field(default_factory=dict)  # Other arguments, for the calls that an error advises.


class Group(NamedTuple):
    """What the files of a group share. Any folder with an index is a group of `NativeFormat`, with that one file."""

    format: type[Format] | None
    folder: str  # For tables: the part of it above any partitions.
    extension: str = ""  # Set unless it shows the format for sure.
    split: str = ""
    partitioned: bool = False  # Whether their folders name columns that the user has not asked for.
    version: str = ""  # Set if they are named as copies or versions of other files.


def needs_download(entry: Entry, format: type[Format]) -> bool:
    """Whether a file is at a URL, and is read only locally. Arrow's are, unlike Parquet's."""
    is_local_kind = has_suffix(entry.path, format.suffixes) and not has_suffix(entry.path, format.url_suffixes)
    return bool(entry.store) and (is_local_kind or not format.url_suffixes)


def starts_as_table(entry: Entry) -> bool:
    """Whether a local file begins as Parquet or Arrow does."""
    with contextlib.suppress(OSError):
        if os.path.isfile(entry.path):
            with open(entry.path, "rb") as file:
                return file.read(6).startswith(_TABLE_STARTS)
    return False


def data_of(listing: Listing) -> Listing:
    """The entries that may be data. An index stands for all that is in its folder."""
    entries = [entry for entry in listing.entries if not entry.no_data]
    indexes = set(indexes_among(entries))
    indexed = {PurePosixPath(entry.name).parent for entry in indexes}

    def is_covered(entry: Entry) -> bool:
        folders = PurePosixPath(entry.name).parents
        return entry not in indexes and any(folder in indexed for folder in folders)

    return listing.only(entry for entry in entries if not (indexes and is_covered(entry)))


def indexes_among(entries: Sequence[Entry]) -> list[Entry]:
    """The files that have the name of an index, and lie beside files that such an index lists."""
    named = [entry for entry in entries if posixpath.basename(entry.name) in _INDEXES]
    beside: dict[str, list[str]] = collections.defaultdict(list)
    for entry in entries if named else ():
        folder, file = posixpath.split(entry.name)
        if not entry.no_data:
            beside[folder].append(file)

    def is_index(folder: str, file: str) -> bool:
        is_empty_dataset = beside[folder] == [MANIFEST_NAME]
        return is_empty_dataset or any(part in other for other in beside[folder] for part in _INDEXES[file])

    return [entry for entry in named if is_index(*posixpath.split(entry.name))]


def grouped(data: Listing, seen: Listing, query: Query) -> dict[Group, list[Entry]]:
    """The groups of some data. `seen` is the listing that it was taken from."""
    groups: dict[Group, list[Entry]] = {}
    formats, indexes = [*query.formats, *FORMATS], set(indexes_among(seen.entries))
    by_extension: dict[tuple[str, bool], tuple[type[Format] | None, str]] = {}
    # Below a table that is partitioned itself, a folder with partitions of its own is another table, such as a backup.
    is_table = query.hive and any(
        PARTITION.fullmatch(entry.name.rpartition("/")[0].split("/")[0]) for entry in data.entries
    )
    for entry in data.entries:
        folder = posixpath.dirname(entry.name)
        if entry.is_folder:
            group = Group(format_of_media(entry.example), entry.name)
        elif media := format_of_media(entry.name):  # A template's star picks only images.
            group = Group(media, folder, "" if media is ImageFolderFormat else extension_of(entry.name))
        elif entry in indexes:
            group = Group(NativeFormat, folder)
        else:
            above, partitioned = _above_partitions(folder, query)
            kind = extension_of(entry.name).lower(), partitioned or query.hive
            if kind not in by_extension:
                by_extension[kind] = _format_of(entry, formats, may_be_table=kind[1])
            format, extension = by_extension[kind]
            group = Group(format, folder, extension, splits.label_of(entry.name))
            if data.is_on_hub or (query.hive and format and format.has_columns):  # As `datasets` and pyarrow join them.
                group = group._replace(folder=above if is_table and partitioned else "")
            elif format and format.has_columns:
                group = group._replace(folder=above, partitioned=partitioned and query.caller != "convert")
        groups.setdefault(group, []).append(entry)
    return groups if data.is_on_hub else dict(_with_versions_apart(groups, query))


def _with_versions_apart(groups: dict[Group, list[Entry]], query: Query) -> Iterator[tuple[Group, list[Entry]]]:
    """Only files that would follow one another are compared. Arrays become fields, and an .idx goes with its .bin."""
    for group, files in groups.items():
        are_fields = group.format is NpyFormat and query.caller != "token_files"
        are_joined = group.format and not group.format.reads_folders and not are_fields
        versions = versions_among([one.name for one in files if are_joined and not one.name.endswith(".idx")])
        parts: dict[str, list[Entry]] = {"": []}
        for entry in files:
            parts.setdefault(versions.get(re.sub(r"\.idx$", ".bin", entry.name), ""), []).append(entry)
        yield from ((group._replace(version=version), own) for version, own in parts.items() if own)


def _above_partitions(folder: str, query: Query) -> tuple[str, bool]:
    """The part of a folder's path above its first partition, and whether it has any. `split` uses up split=train."""
    parts = folder.split("/")
    for number, part in enumerate(parts):
        if PARTITION.fullmatch(part) and not (query.split and part.startswith("split=")):
            return "/".join(parts[:number]), True
    return folder, False


def _format_of(entry: Entry, formats: Sequence[type[Format]], *, may_be_table: bool) -> tuple[type[Format] | None, str]:
    """A file's format, with its extension unless that is sure. Hive and Impala name their tables in any way."""
    if format := format_of(entry.name, formats):
        return format, ""
    likely, extension = likely_format_of(entry.name, formats), extension_of(entry.name)
    is_leftover = format_of(entry.name.removesuffix(extension), formats)  # Such as a.parquet.tmp.
    if may_be_table and not likely and not is_leftover and (entry.store or starts_as_table(entry)):
        return TablesFormat, ""
    return likely, extension.lower() or "no extension"
