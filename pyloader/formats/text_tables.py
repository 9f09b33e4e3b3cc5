"""Opens CSV and JSON files in place. Their index holds the rows that `pyloader convert` would store."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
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
from pyloader.schema.types import Struct


class _RemoteText(RemoteFiles):
    """Files at a URL whose index is a copy of their rows."""


def open_text(format: type[Format], listing: Listing, options: OpenOptions, text: Sequence[str]) -> Indexed:
    """`text` has the columns to keep as text."""
    partitions = Partitions(listing.paths, Struct({}), []).values
    settings = {"format": format.name, "text": sorted(text), "partitions": list(partitions.values())}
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
            message = str(error).replace(downloads, _host_of(listing.paths[0])).replace("--text names", "types names")
            if " --" in message:
                message += f". Flags belong to: pyloader convert {listing.name} OUTPUT. Dataset then opens OUTPUT"
            raise type(error)(message) from None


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
    reader = format(paths, ConvertOptions(text=files.settings["text"]), report)
    for note in report.notes:
        if "--records" in note and has_suffix(files.paths[0], format.weak_suffixes):  # As COCO's annotations are.
            raise UsageError(note)
    return Scan(reader, parts, [], [])
