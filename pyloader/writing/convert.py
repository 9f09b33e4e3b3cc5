"""Works out the format of a source, and the files that belong to it."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats.conversion import Options, Report, Source, decoding, is_stray
from pyloader.formats.csv import Delimited
from pyloader.formats.find import files_at
from pyloader.formats.image_folder import ImageFolder
from pyloader.formats.json_lines import JsonLines
from pyloader.formats.litdata import Litdata
from pyloader.formats.mds import INDEX_NAME, Mds
from pyloader.formats.npy import Arrays
from pyloader.formats.partitions import PARTITION
from pyloader.formats.suffixes import (
    LESSER_SUFFIXES,
    format_of,
    has_images,
    in_natural_order,
    warn_of_splits,
)
from pyloader.formats.webdataset import Tars
from pyloader.storage.remote.urls import is_url, local_path
from pyloader.writing.convert_tables import ArrowTables

FORMATS: dict[str, type[Source]] = {
    "csv": Delimited,
    "jsonl": JsonLines,
    "parquet": ArrowTables,
    "npy": Arrays,
    "webdataset": Tars,
    "images": ImageFolder,
    "litdata": Litdata,
    "mds": Mds,
}
_FOLDERS = ("images", "litdata", "mds")


def open_source(place: str, form: str | None, options: Options, report: Report) -> Source:
    if is_url(place):
        raise UsageError("the source must be local: download it first")
    form, paths = _find(local_path(place), form, report)
    for option in dataclasses.fields(options):
        value = getattr(options, option.name)
        if option.name not in ("shuffle", *FORMATS[form].takes) and (value or type(value) is int):
            raise UsageError(f"--{option.name.replace('_', '-')} cannot apply to the format {form}")
    if form != "parquet":  # Opening those warns.
        warn_of_splits(list(map(str, paths)))
    return FORMATS[form](paths, options, report)


def _find(path: Path, form: str | None, report: Report) -> tuple[str, list[Path]]:
    if path.is_dir():
        return _in_folder(path, form, report)
    names = [str(path)] if path.exists() else files_at(path)
    if missing := [name for name in names or [str(path)] if not os.path.exists(name)]:
        raise DatasetNotFoundError(f"{missing[0]} does not exist")
    if not os.path.isfile(names[0]):
        raise UsageError(f"{path} is not a regular file. A source is read twice, so it cannot be a pipe")
    forms = {form or format_of(name) or format_of(name, LESSER_SUFFIXES) for name in names}
    if forms & set(_FOLDERS):
        raise UsageError("images, litdata and mds are converted from their folder")
    if len(forms) > 1 or (form := forms.pop()) is None:
        raise UsageError(f"cannot tell the format of {path} by its name. Pass --format: {', '.join(FORMATS)}")
    return form, list(map(Path, names))


def _indexed_parts(folder: Path) -> list[Path]:
    """The folder, if it has an index. Else those below it that have, as writers in parallel leave them."""
    if (folder / INDEX_NAME).is_file():
        return [folder]
    entries = [folder / name for name in in_natural_order(os.listdir(folder)) if not is_stray(name)]
    inner = [entry for entry in entries if entry.is_dir()]
    parts = [part for part in inner if (part / INDEX_NAME).is_file()]
    if not parts or any(format_of(entry.name) for entry in entries):
        return []
    try:
        if not _writer_of(parts[0]):
            return []
    except CorruptDataError:  # Another program's file of that name.
        return []
    if unfinished := [part for part in inner if not (part / INDEX_NAME).is_file()]:
        raise CorruptDataError(
            f"{unfinished[0]} has no {INDEX_NAME}, unlike the folders beside it. It may be unfinished"
        )
    return parts


def _writer_of(folder: Path) -> str | None:
    with decoding(folder / INDEX_NAME):
        index = json.loads((folder / INDEX_NAME).read_bytes())
        return "mds" if "shards" in index else "litdata" if "chunks" in index and "config" in index else None


def _partitions_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if PARTITION.fullmatch(name) and (folder / name).is_dir()]


def _entries(folder: Path, *, partitioned: bool) -> list[str]:
    """Its names, with the paths inside a folder such as day=1 in place of that."""
    inner = _partitions_in(folder) if partitioned else []
    below = [f"{name}/{entry}" for name in inner for entry in _entries(folder / name, partitioned=True)]
    return in_natural_order([*set(os.listdir(folder)).difference(inner), *below])


def _in_folder(folder: Path, form: str | None, report: Report) -> tuple[str, list[Path]]:
    if (
        form in (None, "litdata", "mds")
        and (parts := _indexed_parts(folder))
        and (found := form or _writer_of(parts[0]))
    ):
        return found, parts
    if form is None and (folder / "state.json").is_file() and (listed := files_at(folder)):
        return "parquet", list(map(Path, listed))
    entries = _entries(
        folder, partitioned=form != "images" and not has_images(folder / name for name in _partitions_in(folder))
    )
    names = [name for name in entries if not is_stray(base := os.path.basename(name)) and not base.startswith("_")]
    if form is None:
        forms = {format_of(name) for name in names if (folder / name).is_file()} - {None}
        forms |= {"images"} if has_images(folder / name for name in names) else set()
        forms = forms or {format_of(name, LESSER_SUFFIXES) for name in names} - {None} or {"images"}
        if len(forms) > 1:
            raise UsageError(
                f"{folder} holds several formats: {', '.join(sorted(map(str, forms)))}. Pick one with --format"
            )
        form = str(forms.pop())
    if form in _FOLDERS:
        return form, [folder]
    files = [name for name in names if (folder / name).is_file()]
    chosen = [name for name in files if format_of(name) == form] or [
        n for n in files if format_of(n, LESSER_SUFFIXES) == form
    ]
    for name in sorted(set(entries).difference(chosen)):
        report.skip("subfolder" if (folder / name).is_dir() else "stray file", folder / name)
    if not chosen:
        raise DatasetNotFoundError(f"{folder} has no file of the format {form}")
    return form, [folder / name for name in chosen]
