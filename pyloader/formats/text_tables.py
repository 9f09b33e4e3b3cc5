"""Opens CSV and JSON files in place. Their index holds the rows that `pyloader convert` would store."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import tempfile
import warnings
from pathlib import Path

from pyloader.errors import CorruptDataError, SchemaError, UsageError
from pyloader.formats.base import ConversionReport, Format
from pyloader.formats.index import Scan, index_of
from pyloader.formats.indexables import CopiedFiles, IndexableFiles, RemoteFiles
from pyloader.formats.indexed import Indexed
from pyloader.formats.listing import Listing
from pyloader.formats.options import URL_OPTIONS, ConvertOptions, OpenOptions
from pyloader.formats.partitions import Partitions
from pyloader.formats.patterns import has_suffix
from pyloader.schema.types import Struct, required


class _RemoteText(RemoteFiles):
    """Files at a URL whose index is a copy of their rows."""


def open_text(format: type[Format], listing: Listing, options: OpenOptions) -> Indexed:
    """A template's column that reads as floats or booleans is read again, since 1.10 must name 1.10.jpg."""
    opened = _open(format, listing, options, [])
    named = [name for name in options.in_paths if name in opened.schema.keys()]  # noqa: SIM118
    respelled = [name for name in named if required(opened.schema[name]) in (float, bool)]
    if respelled and format.name == "csv":
        opened = _open(format, listing, options, respelled)
    for note in opened.index.notes:
        if not (options.partitioning and note.endswith("the names of folders")):
            warnings.warn(f"{listing.name}: {_for_dataset(note, listing)}", stacklevel=1)
    return opened


def _open(format: type[Format], listing: Listing, options: OpenOptions, in_paths: list[str]) -> Indexed:
    partitions = list(Partitions(listing.paths, Struct({}), []).values.values())
    settings = {"format": format.name, "text": sorted(options.text), "in_paths": in_paths, "partitions": partitions}
    with tempfile.TemporaryDirectory(prefix="pyloader-") as downloads:
        scan = functools.partial(_scan, format, downloads)
        if listing.is_remote:
            options.allow("text files at a URL", *URL_OPTIONS, "partitioning")
            files: IndexableFiles = _RemoteText(listing, settings, scan, options)
        else:
            options.allow("local text files", "partitioning")
            files = CopiedFiles(listing, settings, scan)
        try:
            index = index_of(files, anew=options.indexes_anew)
            if isinstance(files, RemoteFiles) and not files.vouches_for(index):
                index = index_of(files, anew=True)
            return Indexed(files, index, None)
        except (CorruptDataError, SchemaError, UsageError) as error:
            message = str(error).replace(downloads, _host_of(listing.paths[0]))
            raise type(error)(_for_dataset(message, listing)) from None


def _for_dataset(message: str, listing: Listing) -> str:
    """A message of `pyloader convert`, for one who has called `Dataset`."""
    message = message.replace("--text names", "types names")
    if " --" not in message:
        return message
    if listing.is_remote:
        return f"{message}. Download it, since flags belong to: pyloader convert FILE OUTPUT. Dataset then opens OUTPUT"
    source = shlex.quote(listing.name)
    return f"{message}. Flags belong to: pyloader convert {source} OUTPUT. Dataset then opens OUTPUT"


def _host_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


def _scan(format: type[Format], downloads: str, files: IndexableFiles, report: ConversionReport, _: Path) -> Scan:
    parts, paths = [], []
    for number, name in enumerate(files.paths):
        path, part, _holder = files.obtain(number)
        if files.remote:  # A reader goes by the names of the file and its folders, which the cache's copy lacks.
            own = Path(downloads + os.path.normpath("/" + name.removeprefix(_host_of(name))))
            own = own.with_name(f"{number}-{own.name}") if own.exists() else own
            own.parent.mkdir(parents=True, exist_ok=True)
            path = shutil.copyfile(path, own)
            os.truncate(path, part.content[0])
        parts.append(part)
        paths.append(path)
    options = ConvertOptions(text=files.settings["text"], in_paths=files.settings["in_paths"])
    reader = format(paths, options, report)
    for note in report.notes:
        if "--records" in note and has_suffix(files.paths[0], format.weak_suffixes):  # As COCO's annotations are.
            raise UsageError(note)
    folder = os.path.commonpath([path.parent for path in paths])
    return Scan(reader, parts, [], [], folder=folder)
