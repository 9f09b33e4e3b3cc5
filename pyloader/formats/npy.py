"""numpy's .npy files. Each row along the first axis is a sample."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from pyloader._util.arrow import pa
from pyloader.errors import SchemaError
from pyloader.formats import foreign_tables
from pyloader.formats.arrow import ArrowBatches
from pyloader.formats.base import Advance, ConversionReport, Format, Samples, decoding
from pyloader.formats.index import Scan
from pyloader.formats.indexables import CopiedFiles, IndexableFiles
from pyloader.formats.indexed import open_indexed
from pyloader.formats.listing import Listing
from pyloader.formats.options import ConvertOptions, OpenOptions
from pyloader.formats.provider import ChunkProvider
from pyloader.schema.arrow import from_elements
from pyloader.schema.dtypes import find_dtype
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Array, Schema, Struct, Type, as_type


class NpyFormat(Format):
    """Files whose names differ only in their numbers are shards, and follow one another. Others are fields."""

    name = "npy"
    suffixes = (".npy",)
    opens_in_place = True
    takes = ("allow_pickle", "on_error")
    unit = " rows"

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> ChunkProvider:
        options.allow(".npy files")
        reader = _reader(listing.paths)
        kinds = [_mapped_type(reader.load(path)) for path in reader.paths]
        if None not in kinds and (not reader.are_shards or all(kind == kinds[0] for kind in kinds)):
            return MappedArrays(listing.name, listing.paths)
        files = CopiedFiles(listing, {}, _copy_rows)
        return open_indexed(files, options)

    def prepare(self) -> None:
        rows = {path: len(self.load(path)) for path in self.paths}
        stems = {path.stem for path in self.paths}
        self.are_shards = len({re.sub(r"\d+", "0", stem) for stem in stems}) == 1
        self.total = sum(rows.values()) if self.are_shards else rows[self.paths[0]]
        if self.are_shards and len(self.paths) > 1:
            self.report.notes.append(f"the {len(self.paths)} files are joined along their first axis")
        if not self.are_shards and (len(set(rows.values())) > 1 or len(stems) < len(self.paths)):
            sizes = ", ".join(f"{path.name} has {count}" for path, count in list(rows.items())[:10])
            raise SchemaError(f"each file becomes a field, so all need names of their own and the same rows: {sizes}")

    def load(self, path: Path) -> Any:
        with decoding(path):
            try:
                array = np.lib.format.open_memmap(path, "r").view(np.ndarray)
            except ValueError as error:
                if "Python objects" not in str(error):
                    raise
                self.require_pickle(str(path))
                array = np.load(path, allow_pickle=True)
        if array.ndim == 0:
            raise SchemaError(f"{path} holds one value, and has no rows")
        return array

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for paths in [[path] for path in self.paths] if self.are_shards else [self.paths]:
            names = [path.stem for path in paths]
            for number, rows in enumerate(zip(*map(self.load, paths), strict=True)):
                with decoding(place := f"{paths[0]}, row {number}"):
                    values = list(map(_plain, rows))
                yield place, values[0] if self.are_shards else dict(zip(names, values, strict=True))
                advance(1)


class MappedArrays(ArrowBatches):
    """Gives the rows of files that the engine can read where they lie."""

    def __init__(self, name: str, paths: list[str]) -> None:
        self.name, self._paths, self.metadata = name, paths, {}
        self._load()

    def _load(self) -> None:
        files = [(path, os.stat(path)) for path in self._paths]
        reader, kinds, columns = _reader(self._paths), [], []
        for path in reader.paths:
            array = reader.load(path)
            if (kind := _mapped_type(array)) is None:
                raise foreign_tables.changed(str(path))
            kinds.append(kind)
            columns.append(from_elements(lay_out(kind), len(array), array.reshape(-1).view(np.uint8)))
        if reader.are_shards:
            self.schema, batches = Schema(kinds[0]), list(zip(self._paths, columns, strict=True))
        else:
            names = [path.stem for path in reader.paths]
            self.schema = Schema(Struct(dict(zip(names, kinds, strict=True))))
            batches = [(self.name, pa.StructArray.from_arrays(columns, names))]
        self._hold([(name, batch) for name, batch in batches if len(batch)], files)


def _reader(paths: list[str]) -> NpyFormat:
    return NpyFormat(list(map(Path, paths)), ConvertOptions(), ConversionReport(progress=False))


def _mapped_type(array: Any) -> Type | None:
    """The type of an array's rows, or None unless they lie as the engine reads them."""
    if not (find_dtype(array.dtype) and array.dtype.isnative and array.flags.c_contiguous and all(array.shape[1:])):
        return None
    return Array(array.dtype.name, array.shape[1:]) if array.ndim > 1 else as_type(array.dtype.type)


def _copy_rows(files: IndexableFiles, report: ConversionReport, scratch: Path) -> Scan:
    parts = [files.obtain(number)[1] for number in range(len(files.paths))]
    reader = NpyFormat(list(map(Path, files.paths)), ConvertOptions(), report)
    report.notes = ["its rows are not plain numbers in C order, so they are copied into the machine's cache"]
    return Scan(reader, [parts[0]._replace(rows=reader.total), *parts[1:]], [], [])


def _plain(row: Any) -> Any:
    if isinstance(row, np.void) and row.dtype.names:
        return {name: _plain(row[name]) for name in row.dtype.names}
    return row.tolist() if isinstance(row, np.ndarray | np.generic) and row.dtype.kind in "OSU" else row
