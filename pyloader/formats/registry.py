"""The known file formats, and which of them a file's name shows."""

from __future__ import annotations

from collections.abc import Sequence

from pyloader.formats import chunk_files, json_lines, litdata, mds, media_folder, npy, tables, webdataset
from pyloader.formats.base import Format
from pyloader.formats.csv.format import CsvFormat
from pyloader.formats.patterns import has_suffix

FORMATS: list[type[Format]] = [
    chunk_files.NativeFormat,
    CsvFormat,
    json_lines.JsonLinesFormat,
    tables.TablesFormat,
    npy.NpyFormat,
    webdataset.WebDatasetFormat,
    *media_folder.MEDIA_FOLDERS,
    litdata.LitdataFormat,
    mds.MdsFormat,
]


def format_of(name: str, formats: Sequence[type[Format]]) -> type[Format] | None:
    """The one among these formats that a file's name shows."""
    return next((format for format in formats if has_suffix(name, format.suffixes)), None)


def likely_format_of(name: str, formats: Sequence[type[Format]]) -> type[Format] | None:
    """The same for a file that is known to be data, so that a suffix such as .txt counts too."""
    return format_of(name, formats) or next((one for one in formats if has_suffix(name, one.weak_suffixes)), None)
