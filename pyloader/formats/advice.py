"""The errors for a source that cannot be read as it is named. Each says what is there, and the calls that read it."""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import re
import shlex
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pyloader._util.arrow import pq
from pyloader.errors import DatasetNotFoundError, PyloaderError, UsageError
from pyloader.formats import splits
from pyloader.formats.chunk_files import NativeFormat
from pyloader.formats.groups import Group, Query, needs_download, starts_as_table
from pyloader.formats.listing import Entry, Folder, Listing
from pyloader.formats.mds import INDEX_NAME
from pyloader.formats.media_folder import MEDIA_FOLDERS, ImageFolderFormat, MediaFolderFormat
from pyloader.formats.media_kinds import is_image
from pyloader.formats.media_tree import plural_of
from pyloader.formats.npy import NpyFormat
from pyloader.formats.partitions import PARTITION
from pyloader.formats.patterns import extension_of, has_suffix, matches
from pyloader.formats.registry import FORMATS, format_of
from pyloader.formats.tables import TablesFormat
from pyloader.storage.manifest import MANIFEST_NAME

MOST_SHOWN = 8
_HIVE = 'partitioning="hive"'
Groups = dict[Group, list[Entry]]


def call(caller: str, source: str, *, hive: bool = False, **options: Any) -> str:
    """An option that may hold a secret is given as `...`."""
    if caller == "convert":
        return f"pyloader convert {shlex.quote(source)} OUTPUT"
    arguments = [repr(source), *(f"{name}={'...' if value is ... else repr(value)}" for name, value in options.items())]
    return f"{caller}({', '.join(arguments + [_HIVE] * hive)})"


def pattern_for(files: Sequence[Entry], seen: Listing) -> str:
    """A source that names just these files, among all that were seen below a folder."""
    assert seen.folder
    names = [entry.name for entry in files]
    if len(names) == 1:
        return files[0].path
    folder = posixpath.commonpath([posixpath.dirname(name) for name in names])
    root, inner = posixpath.join(seen.folder.path, folder), [posixpath.relpath(name, folder or ".") for name in names]
    bases = [posixpath.basename(name) for name in names]
    start = glob.escape(_shared_start(bases).rstrip("0123456789"))
    end = glob.escape(_shared_start([base[::-1] for base in bases])[::-1].lstrip("0123456789"))
    depths = {name.count("/") for name in inner}
    down = "*/" * depths.pop() if len(depths) == 1 else "**/"
    below = [posixpath.relpath(one.name, folder or ".") for one in seen.entries if one.name.startswith(folder)]
    below = [name for name in below if not name.startswith("../")]
    extension, word = extension_of(end), splits.label_of(bases[0])
    for name in (
        f"*{extension}",
        f"{start}*{extension}",
        f"*{word}*{extension}",
        f"{start}*{end}",
        f"[!_]*{extension}",
    ):
        if {other for other in below if matches(other, down + name)} == set(inner):
            return posixpath.join(root, down + name)
    return posixpath.join(root, f"{{{','.join(inner[:20])}{',...' * (len(inner) > 20)}}}")


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071  Letters are meant, and not folders.


def refusal(seen: Listing, groups: Groups, query: Query) -> PyloaderError:
    """The error for a folder whose data is not one group that the caller reads."""
    if not groups:
        return nothing_found(seen)
    lines = _Readings(seen, groups, query).lines()
    shown = "".join(f"\n  {line}" for line in lines)
    if len(groups) > 1 and any(group.format in query.formats and not group.folder for group in groups):
        return UsageError(f"{seen.name} holds {_how_they_differ(groups)}. Say which to read:{shown}")
    return DatasetNotFoundError(f"there is no dataset in {seen.name} as it is named. It holds:{shown}")


def nothing_found(seen: Listing) -> DatasetNotFoundError:
    assert seen.folder
    where = f"there is no dataset {'at' if seen.folder.store else 'in'} {seen.name}"
    if seen:
        return DatasetNotFoundError(f"{where}: it has no data to read, only {_some(sorted(seen.entries))}")
    format = format_of(seen.name, FORMATS)
    if seen.folder.store and format and not has_suffix(seen.name, format.url_suffixes):
        return DatasetNotFoundError(f"{where}: such a file is not read at a URL. Download it first")
    message = f"{where}: no file is listed there, and {seen.folder.entry(MANIFEST_NAME).path} does not exist"
    if seen.name.startswith(("http:", "https:")):
        message += " (404). A web server lists no files, so name them, as in URL/part-{0..9}.parquet"
    return DatasetNotFoundError(message)


def of_earlier_reading(seen: Listing, chosen: Listing) -> str:
    """Advice for a stored state, if a release that read a folder's own tables whatever else it held would differ."""
    tables = [one for one in seen.visible if "/" not in one.name and has_suffix(one.name, TablesFormat.suffixes)]
    if set(tables) <= set(chosen.entries):
        return ""
    reading = call("Dataset", pattern_for(tables, seen))
    return f". If an earlier release saved it, which read the folder's tables, open {reading}"


def _some(entries: Sequence[Entry]) -> str:
    return ", ".join(entry.name + "/" * entry.is_folder for entry in entries[:3]) + ", ..." * (len(entries) > 3)


def _how_they_differ(groups: Groups) -> str:
    if len({(group.format, group.extension) for group in groups}) > 1:
        return "files of several formats"
    if len({group.split for group in groups}) > 1:
        return "several splits"
    if any(group.version for group in groups):
        return "files that are named as copies, versions or splits of one another"
    return "data in several folders"


class _Readings:
    """Words each reading that fits a folder, as a line with what is read and the call that does it."""

    def __init__(self, seen: Listing, groups: Groups, query: Query) -> None:
        assert seen.folder
        self._seen, self._folder, self._query = seen, seen.folder, query
        self._data = [entry for entry in seen.entries if not entry.no_data]
        self._groups = dict(sorted(groups.items(), key=lambda pair: (bool(pair[0].extension), bool(pair[0].folder))))
        self._shown = list(self._groups)[:MOST_SHOWN]

    def lines(self) -> Iterator[str]:
        for group in self._shown:
            yield f"{self._described(group)}: {self._call(group, self._groups[group])}"
        if more := len(self._groups) - len(self._shown):
            yield f"and {more} more such groups of files"
        yield from self._joined()
        yield from self._with_media()
        yield from self._as_classes()
        yield from self._paired()

    def _described(self, group: Group) -> str:
        files = self._groups[group]
        if group.format is NativeFormat:
            return f"a dataset with its index ({_some(files)})"
        if (media := _media_of(group)) and files[0].is_folder:
            return f"{plural_of(media.kind)} in {_some(files)}"
        kind = group.format.name.removesuffix("s") if group.format and (media or not group.extension) else "other"
        return f"{len(files):,} {kind} file{'s' * (len(files) > 1)} ({_some(files)})"

    def _call(self, group: Group, files: list[Entry], *, joins: bool = False) -> str:
        """The call that reads a group. With `joins`, the files are those of several groups."""
        format, caller, folder = group.format, self._query.caller, self._subfolder(group.folder)
        if format is NativeFormat:
            return call("convert" if files[0].name.endswith(INDEX_NAME) else "Dataset", folder.path)
        if (media := _media_of(group)) and not files[0].is_folder:
            return of_media(files[0], media)
        if media:
            return self._by_split(files) or call("convert" if caller == "convert" else "Dataset", folder.path)
        if not format:
            return of_unknown_format(files[0], pattern_for(files, self._seen), caller)
        if needs_download(files[0], format):
            return "these are not read at a URL, so download them"
        if format not in self._query.formats:
            caller = "Dataset" if format.opens_in_place else "convert"
        hive = group.partitioned or (self._query.hive and format.has_columns)
        kept = self._query.kept if caller == self._query.caller else {}
        reading = call(caller, pattern_for(files, self._seen), hive=hive, **kept)
        if joins:
            return reading
        if group.extension:
            return f"as {format.name}, {reading}. For a sample from each file, {_by_key(files[0], 'content')}"
        inside = {entry for entry in self._data if entry.name.startswith(posixpath.join(group.folder, ""))}
        if inside == set(files):
            reading = call(caller, folder.path, hive=hive, **kept)
        return self._by_split(files, hive=hive) or reading

    def _subfolder(self, name: str) -> Folder:
        return self._folder.subfolder(name) if name else self._folder

    def _by_split(self, files: list[Entry], *, hive: bool = False) -> str | None:
        """The call with `split`, if that picks just these files."""
        split, _ = splits.split_of(files[0].name)
        if split and splits.SPLIT.search(split) and self._query.caller == "Dataset" and split != self._query.split:
            with contextlib.suppress(PyloaderError):
                if set(splits.select(self._seen.only(self._data), split).entries) == set(files):
                    return call("Dataset", self._folder.path, split=split, hive=hive, **self._query.kept)
        return None

    def _joined(self) -> Iterator[str]:
        """For each format with several groups, the call that joins them, unless they plainly do not fit."""
        for format in dict.fromkeys(group.format for group in self._shown):
            own = [group for group in self._groups if group.format is format and not group.extension]
            if not format or not format.suffixes or format.reads_folders or len(own) < 2:
                continue
            if len({_columns_of(self._groups[group][0]) for group in own[:MOST_SHOWN]} - {None}) > 1:
                continue
            files = [entry for group in own for entry in self._groups[group]]
            whole = Group(format, "", partitioned=any(group.partitioned for group in own))
            joined = f"all {len(files):,} {format.name.removesuffix('s')} files joined"
            if not self._query.hive and any(PARTITION.fullmatch(posixpath.basename(group.folder)) for group in own):
                joined += ", with no column from the names of folders"
            yield f"{joined}: {self._call(whole, files, joins=True)}"

    def _with_media(self) -> Iterator[str]:
        """For each table beside media, the call that reads the files which its rows name."""
        groups = {group: media.kind for group in self._shown if (media := _media_of(group))}
        for table in filter(_is_table, self._shown if groups else ()):
            fitting = min(groups, key=lambda group: splits.label_of(group.folder) != table.split)
            template = posixpath.relpath(_template(self._names(fitting)[0], "COLUMN"), table.folder or ".")
            options = {"files": {groups[fitting].type_name: template}, **self._query.kept}
            reading = call("Dataset", pattern_for(self._groups[table], self._seen), **options)
            named = plural_of(groups[fitting])
            yield f"the rows of {_some(self._groups[table])} with the {named} that a column names: {reading}"

    def _as_classes(self) -> Iterator[str]:
        """Subfolders of videos or audio that lie beside a table are classes only if the user says so."""
        folders = [group for group, files in self._groups.items() if files[0].is_folder]
        names = [group.folder for group in folders if not splits.label_of(group.folder)]
        if len(names) > 1 and len({group.format for group in folders}) == 1 and folders[0].format in MEDIA_FOLDERS[1:]:
            shown = repr(sorted(names)) if len(names) <= MOST_SHOWN else f"[{min(names)!r}, ...]"
            yield f"the subfolders as classes: Dataset({self._folder.path!r}, classes={shown})"

    def _paired(self) -> Iterator[str]:
        """Where files of other groups are named as media or an array are, the call that makes one sample of them."""
        groups = [group for group in self._shown if group.format is not NativeFormat and not _is_table(group)]
        groups.sort(key=lambda group: (group.format is not ImageFolderFormat, not _media_of(group)))
        if not groups or groups[0].format not in (*MEDIA_FOLDERS, NpyFormat):
            return
        key = _stem(self._names(groups[0])[0])
        alike = [name for group in groups for name in self._names(group) if _stem(name) == key]
        fields = [posixpath.basename(posixpath.dirname(name)) or extension_of(name)[1:] for name in alike]
        if len(set(fields)) == len(fields) > 1 and not any(map(PARTITION.fullmatch, fields)):
            templates = {field: _template(name, "key") for field, name in zip(fields, alike, strict=True)}
            yield f"files of one name as one sample: {call('Dataset', self._folder.path, files=templates)}"

    def _names(self, group: Group) -> list[str]:
        """The names of a group's files. Of a folder of media, only the first is known."""
        files = self._groups[group]
        if files[0].is_folder:
            return [f"{group.folder}/{files[0].example}"]
        return [entry.name for entry in files]


def _media_of(group: Group) -> type[MediaFolderFormat] | None:
    return next((format for format in MEDIA_FOLDERS if format is group.format), None)


def _is_table(group: Group) -> bool:
    format = group.format
    return bool(format and format.suffixes and format.has_columns and not format.reads_folders and not group.extension)


def _columns_of(file: Entry) -> Hashable:
    """What files must share to be joined, where a glance at a local one tells it."""
    extension = extension_of(file.name).lower() if os.path.isfile(file.path) else ""
    with contextlib.suppress(OSError, ValueError):
        if extension == ".npy":
            return np.lib.format.open_memmap(file.path, "r").dtype
        if extension == ".parquet":
            return frozenset(pq.read_schema(file.path).names)
        if extension in (".csv", ".tsv"):
            with open(file.path, "rb") as text:
                return frozenset(re.findall(rb"\w+", text.readline(1 << 16)))
    return None


def _stem(name: str) -> str:
    return posixpath.basename(name).removesuffix(extension_of(name))


def _template(name: str, key: str) -> str:
    """In a folder, a star stands for the extensions of all images. A table's template cannot have one."""
    extension = ".*" if key == "key" and is_image(name) else extension_of(name)
    return posixpath.join(posixpath.dirname(name), f"{{{key}}}{extension}")


def of_media(file: Entry, format: type[MediaFolderFormat]) -> str:
    """The call that reads this file, and those like it in its folder."""
    return _by_key(file, format.kind.type_name)


def _by_key(file: Entry, field: str) -> str:
    return call("Dataset", posixpath.dirname(file.path), files={field: _template(posixpath.basename(file.path), "key")})


def of_unknown_format(file: Entry, source: str, caller: str) -> str:
    """What to do with a source whose files, such as this one, have a name that no format knows."""
    extension = extension_of(file.path).lower()
    if starts_as_table(file):
        return call("Dataset", source) if caller != "convert" else f"{call(caller, source)} --format parquet"
    if extension in (".bin", ".idx"):
        return f"for tokens, {call('token_files', source)}, with a dtype if they are bare"
    if extension in (".zip", ".rar", ".npz"):
        return "an archive, which must be unpacked"
    return f"of no known format. For a sample from each file, {_by_key(file, 'content')}"
