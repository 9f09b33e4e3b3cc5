"""The known file formats, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence

from pyloader.errors import UsageError
from pyloader.formats import chunk_files, image_folder, json_lines, litdata, mds, npy, tables, webdataset
from pyloader.formats.base import Evidence, Format
from pyloader.formats.csv.format import CsvFormat
from pyloader.formats.listing import Listing
from pyloader.formats.patterns import has_suffix

FORMATS: list[type[Format]] = [
    chunk_files.NativeFormat,
    CsvFormat,
    json_lines.JsonLinesFormat,
    tables.TablesFormat,
    npy.NpyFormat,
    webdataset.WebDatasetFormat,
    image_folder.ImageFolderFormat,
    litdata.LitdataFormat,
    mds.MdsFormat,
]


def format_of(name: str, formats: Sequence[type[Format]]) -> type[Format] | None:
    """The one among these formats that a file's name shows."""
    return next((format for format in formats if has_suffix(name, format.suffixes)), None)


def choose_format(
    listing: Listing, formats: Sequence[type[Format]], advice: str
) -> tuple[type[Format], Listing] | None:
    """The format that claims a folder on the strongest evidence, and what it claims. A tie is refused, with advice."""
    for evidence in Evidence:
        if evidence is Evidence.SUBFOLDER_INDEXES and any(format_of(entry.name, formats) for entry in listing.visible):
            continue
        claims = [(format, claimed) for format in formats if (claimed := format.claim(listing, evidence))]
        if len(claims) > 1:
            named = ", ".join(f"{format.name} ({claimed.paths[0]})" for format, claimed in claims)
            raise UsageError(f"{listing.name} holds several formats: {named}. {advice}")
        if claims:
            return claims[0]
    return None
