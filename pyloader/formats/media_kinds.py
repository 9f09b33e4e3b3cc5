"""Tells which kind of media a local folder holds. Images come first: beside their classes, other media are strays."""

from __future__ import annotations

import collections
import fnmatch
import functools
import posixpath
from collections.abc import Iterator, Sequence

from pyloader.errors import UsageError
from pyloader.formats import splits
from pyloader.formats.base import Format
from pyloader.formats.listing import Folder, Listing, is_stray, no_data
from pyloader.formats.media_folder import MEDIA_FOLDERS, ImageFolderFormat, MediaFolderFormat
from pyloader.formats.media_tree import plural_of
from pyloader.formats.registry import FORMATS, format_of

MediaFormat = type[MediaFolderFormat]


def format_of_media(name: str) -> MediaFormat | None:
    return _by_extension(name[name.rfind(".") :].lower())


@functools.lru_cache(maxsize=256)
def _by_extension(extension: str) -> MediaFormat | None:
    return next((format for format in MEDIA_FOLDERS if extension in format.suffixes), None)


def is_image(name: str) -> bool:
    return format_of_media(name) is ImageFolderFormat


def is_companion(name: str) -> bool:
    """Whether a folder of media may read this file beside them."""
    return any(fnmatch.fnmatchcase(posixpath.basename(name), pattern) for pattern in MediaFolderFormat.companions)


def _format_of(name: str) -> type[Format] | None:
    return format_of_media(name) or (None if is_companion(name) else format_of(name, FORMATS))


def _walk(folder: Folder) -> Iterator[list[tuple[type[Format], str]]]:
    """For each folder from this one down: its files of known formats, but for companions."""
    for entries in folder.walk(lambda name: not is_stray(posixpath.basename(name))):
        names = (one.name for one in entries if not one.is_folder and not is_stray(one.name.rpartition("/")[2]))
        yield [(format, name) for name in names if (format := _format_of(name))]


def _by_format(folder: Folder) -> dict[type[Format], list[str]]:
    found: dict[type[Format], list[str]] = {}
    for files in _walk(folder):
        for format, name in files:
            found.setdefault(format, []).append(name)
    return found


def has_image(folder: Folder) -> bool:
    return any(format is ImageFolderFormat for files in _walk(folder) for format, _ in files)


def first_image(folder: Folder) -> str | None:
    """The name of an image below a folder, unless tables, tars or arrays outnumber the images. It looks no further."""
    first, counts = None, collections.Counter[type[Format]]()
    for files in _walk(folder):
        first = first or next((name for format, name in files if format is ImageFolderFormat), None)
        counts.update(format for format, _ in files if format not in MEDIA_FOLDERS[1:])
        if first and counts[ImageFolderFormat] == max(counts.values()):
            return first
    return None


def first_of(folder: Folder, formats: Sequence[type[Format]]) -> str | None:
    """The first image; or else a video or an audio file, if it is of these formats and no other known data is there."""
    if image := first_image(folder):
        return image
    first = None
    for files in _walk(folder):
        for format, name in files:
            first = first or name
            if format not in formats or format is not format_of_media(first):
                return None
    return first


def only_media(seen: Listing, formats: Sequence[type[Format]]) -> MediaFormat | None:
    """The one of these formats that all data of a local folder has. Only its subfolders of media were not entered."""
    entries = [] if seen.is_remote else [one for one in seen.entries if not is_stray(posixpath.basename(one.name))]
    kinds = [format_of_media(entry.example or entry.name) for entry in entries]
    data = {
        kind
        for kind, entry in zip(kinds, entries, strict=True)
        if ("/" in entry.name or not is_companion(entry.name)) and not entry.no_data
    }
    # Their names may start with an underscore, and then they are not among the data.
    return next((one for one in MEDIA_FOLDERS if one in formats and one in kinds and data <= {one}), None)


def recordings_in(top: Listing, formats: Sequence[type[Format]], *, are_named: bool) -> MediaFormat | None:
    """The format of a folder that has classes of videos or of audio, or of which the user has said that it has them.

    `formats` are those that may be read, and `are_named` says that no tables are meant. It raises for a mixture.
    """
    allowed = [format for format in MEDIA_FOLDERS if format in formats]
    is_picked = len(allowed) == 1
    if not top.folder or top.folder.store or allowed in ([], [ImageFolderFormat]):
        return None
    beside = {_format_of(entry.name) for entry in top.visible if not entry.is_folder and not entry.no_data}
    may_have_classes = sum(entry.is_folder for entry in top.visible) > 1
    if not are_named and (beside - {None, *MEDIA_FOLDERS} or not (is_picked or may_have_classes)):
        return None
    found = _by_format(top.folder)
    for format in allowed:
        if format is ImageFolderFormat or format not in found:
            continue
        if are_named or (is_picked and set(found) <= set(MEDIA_FOLDERS)) or _has_classes(found, format):
            if not is_picked:
                _refuse_mixture(top.name, found)
            return format
    return None


def _has_classes(found: dict[type[Format], list[str]], own: MediaFormat) -> bool:
    """Whether two subfolders that are no splits have such files, and no more tables, tars or arrays than that."""
    counts = {
        format: collections.Counter(name.partition("/")[0] for name in names if "/" in name)
        for format, names in found.items()
        if format is own or format not in MEDIA_FOLDERS
    }
    filled = (name for name, count in counts[own].items() if all(one[name] <= count for one in counts.values()))
    return sum(not no_data(f"{name}/") and not splits.label_of(name) for name in filled) > 1


def _refuse_mixture(root: str, found: dict[type[Format], list[str]]) -> None:
    """A picture at the top, such as a logo, makes no mixture."""
    examples: dict[MediaFormat, str] = {}
    for format in MEDIA_FOLDERS:
        names = (name for name in found.get(format, ()) if "/" in name or format is not ImageFolderFormat)
        if example := next((name for name in names if not no_data(name)), None):
            examples[format] = example
    if len(examples) > 1:
        lines = (
            f"\n  {plural_of(format.kind)}, such as {example}: {_call(root, format)}"
            for format, example in examples.items()
        )
        raise UsageError(f"{root} holds several kinds of media. Say which to read:{''.join(lines)}")


def _call(root: str, format: MediaFormat) -> str:
    field, converting = format.kind.type_name, f"or convert with --format {format.name}"
    if format is ImageFolderFormat:
        return f"Dataset({root!r}, files={ {field: '{key}.*'} }), {converting}"
    return f"Dataset({root!r}, types={{{field!r}: {format.kind()!r}}}), {converting}"
