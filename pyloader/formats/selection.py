"""Decides which files of a source are read, for `Dataset`, `token_files` and `pyloader convert`.

Every file below a folder is read, or is known to be no data, or is left out because the user or the format has said
what to read. So what remains must be one group of `groups.py`. Anything else is refused, with the calls that would fit.
"""

from __future__ import annotations

import itertools
import os
import posixpath
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import advice, chunk_files, hub_splits, lerobot, media_kinds, splits
from pyloader.formats.base import Format
from pyloader.formats.chunk_files import NativeFormat
from pyloader.formats.groups import (
    Group,
    Query,
    data_of,
    grouped,
    indexes_among,
    needs_download,
)
from pyloader.formats.listing import Entry, Folder, Listing, is_stray
from pyloader.formats.media_folder import MEDIA_FOLDERS, ImageFolderFormat, MediaFolderFormat
from pyloader.formats.media_kinds import format_of_media, is_companion
from pyloader.formats.registry import FORMATS, format_of
from pyloader.formats.table_formats import refuse_logged_tables
from pyloader.storage.manifest import MANIFEST_NAME


@dataclass(frozen=True)
class Selection:
    """What is read of a folder."""

    format: type[Format]
    listing: Listing  # The files; or whole folders, if the format finds its files by itself.
    reason: str = ""  # Why files that may be data are not read.
    state_advice: str = ""  # As `ChunkProvider` has it.

    def left_out(self, source: Folder) -> Iterator[tuple[Entry, str]]:
        """Each file below the source that is not read, and why. A local folder that is not entered counts once."""
        read, repeats = set(self.listing.paths), {entry.path for entry in self.listing.repeats}
        folders = tuple(posixpath.join(entry.path, "") for entry in self.listing.entries if entry.is_folder)
        above = self.listing.folders_above()

        def enters(name: str) -> bool:
            path = source.entry(name).path
            return path in above or f"{path}/".startswith(folders)

        entries = (source.list("all") if source.store else source.list_local(enters)).entries
        media = [entry.path for entry in entries if format_of_media(entry.name) is self.format]
        stems = {*media, *(posixpath.splitext(path)[0] for path in media)}
        for entry in sorted(entries, key=lambda entry: entry.name):
            is_inside = entry.path.startswith(folders) and not entry.is_folder
            if entry.path in repeats:
                yield entry, "a link to a file that is read"
            elif entry.path not in read and not (is_inside and self._reads(entry, stems)):
                otherwise = "a link to files that are read" if os.path.islink(entry.path) else "has no data"
                yield entry, entry.no_data or self.reason or otherwise

    def _reads(self, entry: Entry, stems: set[str]) -> bool:
        """Whether the format reads a file that lies in its folder. `stems` are the paths that a caption may extend."""
        file = posixpath.basename(entry.name)
        if self.format not in MEDIA_FOLDERS:
            return file == MANIFEST_NAME or chunk_files.has_chunks(Listing("", [Entry(entry.path, file)]))
        is_caption = is_companion(file) and posixpath.splitext(entry.path)[0] in stems
        return not is_stray(file) and (
            format_of_media(file) is self.format or is_caption or file in self.format.companions
        )


def select(folder: Folder, query: Query) -> Selection:
    """The files to read of a folder, and their format."""
    top = folder.list("all" if folder.store else "top")
    if folder.store and query.caller == "Dataset" and not (query.hive or query.names_files):
        lerobot.check_url(top, query.split)
    if query.names_files:
        query = _for_tables(top, query)
    if query.split is None and (claimed := _by_layout(top, query)):
        return claimed
    if query.caller != "token_files" and (card := hub_splits.card_in(top)):
        seen = _list_below(replace(folder, card=card), None, ())
        if hub_splits.names_files_of(query.formats, data_of(seen)):
            return _by_names(top, seen, query)
    if query.split is None and (claimed := _by_recordings(top, query)):
        return claimed
    own = _folder_of_split(top, query.split) if query.split else None
    if own and (selection := _in_folder_of_split(top, own, query)):
        return selection
    seen = _list_below(folder, own, query.formats) if any(entry.is_folder for entry in top.entries) else top
    if query.split is None and (format := media_kinds.only_media(seen, query.formats)):
        return _media(top, format)
    if query.split and (wrapper := _only_folder(seen)):
        return select(folder.subfolder(wrapper), query)
    return _by_names(top, seen, query)


def _only_folder(seen: Listing) -> str | None:
    """The subfolder of media that holds all the data, as an unpacked archive does, unless it is a split."""
    data = [entry for entry in seen.entries if not entry.no_data]
    return data[0].name if len(data) == 1 and data[0].is_folder and not splits.label_of(data[0].name) else None


def _by_names(top: Listing, seen: Listing, query: Query) -> Selection:
    """The selection where the names of the files decide, or a Hugging Face dataset's card."""
    data = data_of(seen)
    named = hub_splits.by_card(data, seen, query)
    if named:
        data = named
    elif data.is_on_hub:
        data = hub_splits.by_names(data, query.split)
    elif query.split is not None:
        data = splits.select(data, query.split)
    data = data.without_repeats()
    refuse_logged_tables(data, seen.paths)
    if named:  # The card has said what to read, as a user's list does.
        format, *others = {format_of(path, FORMATS) for path in named.paths}
        if format and not others and not format.reads_folders:
            if not named.is_remote:  # A clone may be partial.
                _require_whole(named, seen, query)
            return Selection(format, named, "not named by the card", advice.of_earlier_reading(seen, named))
    group, files = _only_group(data, seen, query)
    if group.format in (NativeFormat, *MEDIA_FOLDERS):
        return _select_split_folder(top, group.folder, query)
    assert group.format
    chosen = replace(data, entries=files)
    _require_whole(chosen, seen, query)
    reasons = ["not of this split"] * (query.split is not None or data.is_on_hub)
    reasons += ["of another format"] * (query.format_is_named or data.is_on_hub)
    reason = ", or ".join(reasons)
    return Selection(group.format, chosen, reason, advice.of_earlier_reading(seen, chosen) * (query.split is None))


def _for_tables(top: Listing, query: Query) -> Query:
    """Where a folder has tables, `files` says that those are its rows, and that other files are not."""
    tables = [format for format in query.formats if format.has_columns and not format.reads_folders]
    has_tables = any("/" not in entry.name and format_of(entry.name, tables) for entry in top.visible)
    return replace(query, formats=tables, format_is_named=True) if has_tables else query


def _only_group(data: Listing, seen: Listing, query: Query) -> tuple[Group, list[Entry]]:
    """The one group that the data forms. It raises if there are more, or if the caller cannot read it as it is."""
    if chunk_files.has_chunks(data):
        raise DatasetNotFoundError(
            f"there is no dataset in {seen.name}: it has chunks with no {MANIFEST_NAME}, whose writing never finished. "
            'Write them again, or go on with optimize(mode="resume")'
        )
    groups = grouped(data, seen, query)
    if query.format_is_named:
        groups = {group: files for group, files in groups.items() if group.format in query.formats}
        groups = {group: files for group, files in groups.items() if not group.extension} or groups
        if not groups:
            names = " or ".join(format.name for format in query.formats)
            raise DatasetNotFoundError(f"{seen.name} has no file of the format {names}")
    Listing(seen.name, [files[0] for files in groups.values() if not files[0].is_folder]).require_files()
    if len(groups) == 1:
        ((group, files),) = groups.items()
        is_picked = query.split is not None or data.is_on_hub  # Only then may it lie in a subfolder.
        if files[0].is_folder or group.format is NativeFormat:
            is_read = is_picked and bool(group.folder)
        else:
            is_sure = not group.partitioned and (not group.extension or query.caller == "convert")
            format = group.format if group.format in query.formats else None
            is_known = format is not None and not format.reads_folders and not needs_download(files[0], format)
            is_read = is_sure and is_known and (is_picked or not group.folder)
        if is_read:
            return group, files
    raise advice.refusal(seen, groups, query)


def _by_layout(top: Listing, query: Query) -> Selection | None:
    """The selection for a folder that says itself what to read: by an index, or by having class folders of images."""
    manifest = next((entry for entry in top.entries if entry.name == MANIFEST_NAME), None)
    if manifest and manifest in indexes_among(top.entries) and query.caller != "token_files":
        return Selection(NativeFormat, top.whole_folder(), "beside the manifest")
    if not top.folder or top.folder.store:
        return None
    for format in query.formats:
        if claimed := format.claim_folder(top):
            return Selection(format, claimed, "not in its index")
    if ImageFolderFormat not in query.formats:
        return None
    names = (one.name for one in top.entries if one.is_folder and not one.no_data and not splits.label_of(one.name))
    classes = (name for name in names if media_kinds.first_image(top.folder.subfolder(name)))
    if query.format_is_named:
        is_claimed = len(query.formats) == 1 or media_kinds.has_image(top.folder)
    else:
        is_claimed = len(list(itertools.islice(classes, 2))) == 2
    return _media(top, ImageFolderFormat) if is_claimed else None


def _by_recordings(top: Listing, query: Query) -> Selection | None:
    format = None if query.hive else media_kinds.recordings_in(top, query.formats, are_named=query.format_is_named)
    return _media(top, format) if format else None


def _media(top: Listing, format: type[MediaFolderFormat]) -> Selection:
    whole, field = top.whole_folder(), format.kind.type_name
    reason = "not an image" if format is ImageFolderFormat else f"not {field}"
    return Selection(format, whole, reason, advice.of_earlier_reading(top, whole))


def _folder_of_split(top: Listing, split: str) -> str | None:
    """The local subfolder that is named after the split."""
    return splits.spelled(split, [entry.name for entry in top.entries if entry.is_folder], top.name)


def _in_folder_of_split(top: Listing, name: str, query: Query) -> Selection | None:
    """The selection in a split's own folder. It is None if files beside that folder may belong to it too."""
    assert top.folder
    files = (entry.name for entry in top.entries if not entry.is_folder and not entry.no_data)
    has_more = any({name, query.split} & {splits.split_of(file, name)[0], splits.label_of(file)} for file in files)
    if has_more:
        inner = top.folder.subfolder(name).list("top")
        if not (_by_layout(inner, query) or _by_recordings(inner, query)):
            return None
    return _select_split_folder(top, name, query)


def _select_split_folder(top: Listing, name: str, query: Query) -> Selection:
    assert top.folder
    others = [one.path for one in top.visible if one.is_folder and one.name != name and splits.label_of(one.name)]
    selection = select(replace(top.folder.subfolder(name), other_splits=tuple(others)), replace(query, split=None))
    return replace(selection, reason=", or ".join(filter(None, ["not of this split", selection.reason])))


def _list_below(folder: Folder, only: str | None, formats: Sequence[type[Format]]) -> Listing:
    """Lists a local folder, but for its subfolders of media, which may be large, and for those of other splits."""
    skipped, examples = set(), dict[str, str]()

    def enters(name: str) -> bool:
        if "/" in name:
            return True
        if only not in (None, name):
            skipped.add(name)
            return False
        examples[name] = media_kinds.first_of(folder.subfolder(name), formats) or ""
        return not examples[name]

    below = folder.list_local(enters)
    entries = (one._replace(example=examples[one.name]) if one.name in examples else one for one in below.entries)
    return replace(below, entries=[entry for entry in entries if entry.name not in skipped])


def _require_whole(chosen: Listing, seen: Listing, query: Query) -> None:
    """Raises unless the files are all there."""
    chosen.require_files()
    if fault := splits.fault_in_shards(entry.name for entry in chosen.entries):
        reading = advice.call(query.caller, advice.pattern_for(chosen.entries, seen), **query.kept)
        raise UsageError(f"{seen.name}: {fault}. To read all files that are there: {reading}")


def check_named(files: Listing) -> None:
    """Checks files that the user has named, and warns of what would be refused in a folder."""
    files.require_files()
    if files.by_stars:
        refuse_logged_tables(files)
        if fault := splits.fault_in_shards(entry.name for entry in files.entries):
            warnings.warn(f"{files.name}: {fault}", stacklevel=1)
    above = posixpath.commonpath([f"/{path}" for path in files.paths])
    examples = {splits.label_of(posixpath.relpath(f"/{path}", above)): path for path in reversed(files.paths)}
    if len(examples) > 1:
        listed = ", ".join(f"{label or 'none'} ({examples[label]})" for label in sorted(examples)[: advice.MOST_SHOWN])
        warnings.warn(f"these files are joined, and seem to be of different splits: {listed}", stacklevel=1)
