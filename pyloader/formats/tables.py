"""Parquet and Arrow files. `arrow` reads those that can be mapped, and `row_groups` those that must be decoded."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from dataclasses import replace
from pathlib import Path

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import DatasetNotFoundError, StorageError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.arrow import ArrowTables, arrow_reader, of_files
from pyloader.formats.base import Advance, Format, Samples
from pyloader.formats.chunk_files import cache_for
from pyloader.formats.listing import Listing
from pyloader.formats.options import URL_OPTIONS, OpenOptions
from pyloader.formats.parquet import ParquetFile
from pyloader.formats.partitions import partition_keys
from pyloader.formats.row_groups import CompressedArrowFile, RowGroups
from pyloader.schema.arrow import to_batch

_PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_SUFFIXES = (*_PARQUET_SUFFIXES, ".arrow", ".arrows", ".feather", ".ipc")


class TablesFormat(Format):
    name = "parquet"
    suffixes = _SUFFIXES
    url_suffixes = _PARQUET_SUFFIXES
    opens_in_place = True
    takes = ("columns",)
    unit = " rows"

    @classmethod
    def claim_folder(cls, listing: Listing) -> Listing | None:
        return _saved_by_hugging_face(listing)

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> ArrowTables | RowGroups:
        return (
            _open_remote(listing, options) if listing.is_remote else _open_local(listing.name, listing.paths, options)
        )

    def prepare(self) -> None:
        opening = OpenOptions(columns=tuple(self.options.columns) or None, partitioning="hive")
        self._provider = _open_local(f"{len(self.paths)} files", list(map(str, self.paths)), opening)
        self.metadata, self.schema = self._provider.metadata, self._provider.schema.root
        self.total = sum(self._provider.chunk_rows)
        for key in partition_keys(self.paths):
            if key in list(self._provider.schema):
                self.report.notes.append(f"the column {key!r} comes from the names of folders")

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for name, samples in self._provider.stream():
            with foreign_tables.reading(name):
                samples.validate(full=True)
                batch = to_batch(foreign_tables.widest(samples, self.schema), self.schema)
            yield name, batch
            advance(len(samples))


def _saved_by_hugging_face(listing: Listing) -> Listing | None:
    """A folder of `save_to_disk` lists its files. It may also hold the cached results of `map`."""
    if listing.folder and not listing.folder.store:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            listed = json.loads(Path(listing.folder.path, "state.json").read_bytes())["_data_files"]
            return replace(listing, entries=[listing.folder.entry(Path(file["filename"]).name) for file in listed])
    return None


def _open_remote(listing: Listing, options: OpenOptions) -> RowGroups:
    options.allow("Parquet files at a URL", *URL_OPTIONS, "columns", "partitioning")
    try:
        disk = cache_for([], options)
    except StorageError:  # They can do without, as on a machine with no disk to write to.
        if options.cache_dir:
            raise
        disk = None
    openers = [functools.partial(ParquetFile, file, verify=options.verify, disk=disk) for file in listing.in_stores()]
    return RowGroups(listing.name, listing.paths, openers, options, remote=True)


def _open_local(name: str, paths: list[str], options: OpenOptions) -> ArrowTables | RowGroups:
    options.allow("local Arrow or Parquet files", "columns", "partitioning")
    kinds = list(map(_kind_of, paths))
    if set(kinds) <= {"mapped", "stream"}:
        return ArrowTables(
            name, functools.partial(of_files, paths, name if options.partitioning else None), options.columns
        )
    if "stream" in kinds:
        stream = paths[kinds.index("stream")]
        raise UsageError(f"{stream} is an Arrow stream, which cannot be read with compressed files")
    openers = [
        functools.partial(ParquetFile, path, verify=options.verify)
        if kind == "parquet"
        else functools.partial(CompressedArrowFile, path)
        for path, kind in zip(paths, kinds, strict=True)
    ]
    return RowGroups(name, paths, openers, options, remote=False)


def _kind_of(path: str) -> str:
    """Tells by its content whether a file is "parquet", an Arrow "stream", or Arrow's "mapped" or "compressed" file."""
    with foreign_tables.reading(path):
        with open(path, "rb") as file:
            start = file.read(6)
        if start.startswith(b"PAR1") or path.lower().endswith(_PARQUET_SUFFIXES):
            return "parquet"
        if start != b"ARROW1":
            if not start.startswith(b"\xff\xff\xff\xff") and not path.lower().endswith(_SUFFIXES):
                raise DatasetNotFoundError(f"{path} is not in a format that is read in place. Try: pyloader convert")
            return "stream"
        whole = pa.py_buffer(_core.MappedFile(os.fsencode(path)))
        reader = arrow_reader(whole)
        columns = reader.get_batch(0).columns if reader.num_record_batches else []
        buffers = [buffer for column in columns for buffer in column.buffers() if buffer]
        return "mapped" if all(0 <= buffer.address - whole.address < whole.size for buffer in buffers) else "compressed"
