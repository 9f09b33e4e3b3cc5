"""Matches the rows of a folder's metadata files, as Hugging Face has them, to its images, videos or audio."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pyloader._util.arrow import pa, pq
from pyloader.errors import CorruptDataError, SchemaError, UsageError
from pyloader.formats.base import ConversionReport, decoding
from pyloader.formats.csv.format import CsvFormat
from pyloader.formats.json_lines import JsonLinesFormat
from pyloader.formats.media_tree import METADATA_NAMES, MediaTree, Subfolder
from pyloader.formats.options import ConvertOptions

Row = dict[str, Any]

_FILE_COLUMN = re.compile(r"(?:(.*)_)?file_names?")


class UnfitMetadata(UsageError):
    """A metadata file cannot be read, or does not give each image one row at most."""

    columns: Collection[str] = ()  # Those that it has, as far as they are known.


class MediaMetadata:
    """The metadata files of all folders of a tree. `taken` are the fields that the images have without them."""

    def __init__(self, tree: MediaTree, taken: Collection[str], report: ConversionReport) -> None:
        self.rows: dict[str, Row] = {}  # By the image's path below the root.
        self.columns: dict[str, None] = {}  # In order.
        self._tree, self._taken, self._report = tree, taken, report
        self._has_classes = tree.has_classes and len(tree.classes) > 1
        described = [folder for folder in tree.folders if folder.metadata]
        self._images = {one.below_root(name) for one in tree.folders for name in one.media} if described else set()
        for folder in described:
            names = [name for name in folder.metadata if not self._is_stray(Path(folder.path, name))]
            if not names:
                continue
            self.path = os.path.join(folder.path, names[0])  # Of the latest.
            try:
                if len(names) > 1:
                    raise UsageError(f"{folder.path} has both {' and '.join(names)}. Keep one")
                self._add(folder)
            except (CorruptDataError, SchemaError, UsageError) as error:
                unfit = UnfitMetadata(
                    f'{error}. To open the {tree.plural} without it, name their fields, as in columns=["{tree.field}"]'
                )
                unfit.columns = self.columns
                raise unfit from None

    def call(self, files: dict[str, str] | None = None) -> str:
        """The call that opens the latest metadata file by its own rows."""
        return f"Dataset({self.path!r}, files={files or {self._tree.field: '{file_name}'}!r})"

    def _is_stray(self, path: Path) -> bool:
        """Whether it is another file of that name among class folders. It is then not read, and need not be valid."""
        if is_stray := self._has_classes and not _file_columns(path):
            self._report.skip("stray file", path)
        return is_stray

    def _add(self, folder: Subfolder) -> None:
        rows = list(_rows_of(Path(self.path), self._report))
        columns = list(rows[0]) if rows else []
        field, plural = self._tree.field, self._tree.plural
        key = next((column for column in _key_columns(field) if column in columns), None)
        files = {
            found[1] or field: f"{{{column}}}"
            for column in columns
            if (found := _FILE_COLUMN.fullmatch(column))
            and (column == key or any(self._names_an_image(folder, row[column]) for row in rows))
        }
        if not files and self._has_classes:
            return self._report.skip("stray file", self.path)
        self.columns |= dict.fromkeys(column for column in columns if column != key)
        if not files:
            raise UsageError(
                f"{self.path} has no column file_name. To open its rows, say which column names the {plural}, as in "
                f"{self.call({field: '{column}'})}"
            )
        if not key or len(files) > 1:
            raise UsageError(
                f"{self.path} has several {plural} for a row, or other ones. Open it as {self.call(files)}"
            )
        advice = f"To open its own rows, use {self.call(files)}"
        if clash := [column for column in columns if column in self._taken]:
            raise UsageError(f"{self.path} has a column {clash[0]!r}, and the {plural} have such a field. {advice}")
        for row in rows:
            name = row.pop(key)
            image = self._image_named(folder, name)
            if image is None:
                raise UsageError(f"{self.path} names {name!r}, which is no {field} in {self._tree.root}. {advice}")
            if image in self.rows:
                raise UsageError(f"{self.path} gives the {field} {name!r} a second row. {advice}")
            self.rows[image] = row

    def _image_named(self, folder: Subfolder, name: object) -> str | None:
        """The path below the root of the image that a value of this folder's metadata names."""
        spellings = (name, name.replace("\\", "/")) if isinstance(name, str) else ()
        paths = (posixpath.normpath(posixpath.join(folder.name, one)) for one in spellings)
        return next((path for path in paths if path in self._images), None)

    def _names_an_image(self, folder: Subfolder, value: object) -> bool:
        return any(self._image_named(folder, name) for name in (value if isinstance(value, list) else [value]))


def _key_columns(field: str) -> tuple[str, str]:
    return "file_name", f"{field}_file_name"


def _file_columns(path: Path) -> set[str]:
    """The columns such as file_name that a metadata file may have, by its start alone."""
    if path.suffix == ".parquet":
        with contextlib.suppress(OSError, ValueError):
            return set(filter(_FILE_COLUMN.fullmatch, pq.read_schema(path).names))
        return set()
    with decoding(path), open(path, "rb") as file:
        start = file.read(1 << 20).replace(b"\0", b"")  # It may be UTF-16.
    return {name.decode() for name in set(re.findall(rb"\b\w*file_names?\b", start))}


def is_hugging_faces(root: str, files: Iterable[str]) -> bool:
    """Whether these files below an image folder show that library's layout, whose images follow their EXIF."""
    paths = (Path(root, name) for name in files if os.path.basename(name) in METADATA_NAMES)
    return any(_file_columns(path).intersection(_key_columns("image")) for path in paths)


def refuse_metadata_above(split: str, field: str) -> None:
    """Refuses one metadata file for all splits, which lies beside this split's folder and would be left out."""
    for path in filter(Path.is_file, (Path(split).with_name(name) for name in METADATA_NAMES)):
        if _file_columns(path):
            raise UsageError(
                f"{path} describes all splits, and split reads only the metadata within a split's folder. Use "
                f"Dataset({str(path)!r}, files={{{field!r}: '{{file_name}}'}}) and filter it, or open {split} "
                "without it"
            )


def _rows_of(path: Path, report: ConversionReport) -> Iterator[Row]:
    """The rows that `pyloader convert` gives."""
    if path.suffix == ".parquet":
        with decoding(path):
            yield from pq.read_table(path, partitioning=None).to_pylist()
        return
    reader = (CsvFormat if path.suffix == ".csv" else JsonLinesFormat)([path], ConvertOptions(), report)
    for place, sample in reader.samples(lambda _: None, surveying=False):
        if isinstance(sample, pa.RecordBatch):
            yield from sample.to_pylist()
        elif isinstance(sample, dict):
            yield reader.completed(sample)
        else:
            raise SchemaError(f"{place}: this is not an object")
