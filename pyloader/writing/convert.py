"""Stores the files of any known format as a dataset of ours."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

from pyloader.datasets.dataset import Dataset
from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats.base import ConversionReport, Format
from pyloader.formats.groups import Query
from pyloader.formats.listing import Folder, Listing, find
from pyloader.formats.media_folder import MEDIA_FOLDERS
from pyloader.formats.options import ConvertOptions
from pyloader.formats.registry import FORMATS, likely_format_of
from pyloader.formats.selection import check_named, select
from pyloader.storage.remote.urls import is_url, local_path
from pyloader.storage.writer import Writer
from pyloader.writing.save import save


def convertible_formats() -> dict[str, type[Format]]:
    return {format.name: format for format in FORMATS if format.converts}


def convert(
    source: str, output: str, form: str | None, options: ConvertOptions, report: ConversionReport, **settings: Any
) -> None:
    """Converts a local source. `form` names its format, if its files do not, and `settings` go to the `Writer`."""
    reader = _reader_for(source, form, options, report)
    if not options.shuffle or "shuffle" in reader.takes:
        schema = None if settings["mode"] == "append" else reader.schema  # An append need only fit.
        with Writer(output, schema=schema, metadata=reader.metadata, **settings) as writer:
            reader.write(writer)
        return
    # Shuffle through a temporary dataset: beside the output, or for a URL among the temporary files.
    beside = None if is_url(output) else local_path(output).parent
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pyloader-", dir=beside) as folder:
        with Writer(folder, schema=reader.schema, metadata=reader.metadata, durable=False) as writer:
            reader.write(writer)
        save(Dataset(folder), output, shuffle=True, **settings)


def _reader_for(source: str, form: str | None, options: ConvertOptions, report: ConversionReport) -> Format:
    if is_url(source):
        raise UsageError("the source must be local: download it first")
    found, named = find(source), convertible_formats().get(form or "")
    if isinstance(found, Folder):
        format, listing = _select(found, named, options, report)
    else:
        format, listing = _format_of_files(found, named), found
    for option in dataclasses.fields(options):
        value = getattr(options, option.name)
        is_set = value is not None if option.default is None else bool(value)
        if is_set and option.name not in ("shuffle", *format.takes):
            raise UsageError(f"--{option.name.replace('_', '-')} cannot apply to the format {format.name}")
    return format(list(map(Path, listing.paths)), options, report)


def _select(
    folder: Folder, named: type[Format] | None, options: ConvertOptions, report: ConversionReport
) -> tuple[type[Format], Listing]:
    said = [named] if named else MEDIA_FOLDERS * (options.classes is not None)
    selection = select(folder, Query("convert", said or [*convertible_formats().values()], format_is_named=bool(said)))
    if not selection.format.converts:
        raise UsageError(f"{folder.path} is in our own format. To store it anew, use pyloader.save(Dataset(...), ...)")
    if not selection.format.reads_folders:
        for entry, _ in selection.left_out(folder):
            report.skip("subfolder" if entry.is_folder else "stray file", entry.path)
    return selection.format, selection.listing


def _format_of_files(listing: Listing, named: type[Format] | None) -> type[Format]:
    if not listing:
        raise DatasetNotFoundError(f"{listing.name} does not exist")
    if os.path.exists(listing.paths[0]) and not os.path.isfile(listing.paths[0]):
        raise UsageError(f"{listing.name} is not a regular file. A source is read twice, so it cannot be a pipe")
    check_named(listing)
    known = convertible_formats()
    format, *others = {named or likely_format_of(path, [*known.values()]) for path in listing.paths}
    if others or not format:
        raise UsageError(f"cannot tell the format of {listing.name} by its name. Pass --format: {', '.join(known)}")
    if format.reads_folders:
        raise UsageError(f"the format {format.name} is converted from its folder")
    return format
