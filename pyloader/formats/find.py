"""Works out what a user's source is."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyloader._util.arrow import is_table
from pyloader.errors import DatasetNotFoundError, StorageError, UsageError
from pyloader.formats import foreign_tables, hugging_face
from pyloader.formats.arrow import Tables, of_files, of_table, open_arrow_file
from pyloader.formats.chunk_files import CompressedFolder, MappedFolder
from pyloader.formats.find_remote import at_url, at_urls
from pyloader.formats.index import cached
from pyloader.formats.indexables import Files, Folder, OddArrays
from pyloader.formats.indexed import Indexed, open_indexed
from pyloader.formats.npy_mapped import ArrayFiles, can_be_mapped
from pyloader.formats.options import Options
from pyloader.formats.parquet import ParquetFile
from pyloader.formats.partitions import PARTITION, in_partitions
from pyloader.formats.patterns import expanded, has_braces
from pyloader.formats.provider import ChunkProvider
from pyloader.formats.row_groups import CompressedArrowFile, RowGroups
from pyloader.formats.splits import by_names, spellings
from pyloader.formats.suffixes import (
    COMPRESSED_SUFFIXES,
    PARQUET_SUFFIXES,
    SPLIT,
    TABLE_SUFFIXES,
    data_names,
    format_of,
    has_images,
    in_natural_order,
    warn_of_splits,
)
from pyloader.storage.manifest import read_manifest
from pyloader.storage.remote.urls import is_url, local_path

_IN_PLACE = ("parquet", "webdataset", "npy")


def is_file_list(source: object) -> bool:
    def is_file(place: object) -> bool:
        if not isinstance(place, str | os.PathLike):
            return False
        return format_of(os.fsdecode(place).partition("?")[0]) in _IN_PLACE

    return isinstance(source, list | tuple) and bool(source) and all(map(is_file, source))


def open_source(source: Any, options: Options) -> ChunkProvider:
    if is_table(source):
        options.allow("a table", "columns")
        return Tables("a table", functools.partial(of_table, source), options.columns)
    if hugging_face.is_dataset(source):
        options.allow("a Hugging Face dataset", "columns")
        if reason := hugging_face.needs_python(source, options.columns):
            raise UsageError(f"this Hugging Face dataset cannot be read natively: {reason}. Give it to Loader as it is")
        return Tables("a Hugging Face dataset", functools.partial(hugging_face.of_dataset, source), options.columns)
    if isinstance(source, list | tuple) and source:
        name = f"{len(source)} files"
        if odd := [one for one in source if not isinstance(one, str | os.PathLike)]:
            raise UsageError(f"a list holds files, not a {type(odd[0]).__name__}. To join datasets, use mix or concat")
        if all(map(is_url, source)):
            return at_urls(name, source, options)
        if any(map(is_url, source)):
            raise UsageError("a list of files holds paths or URLs, and not both")
        return _local_files(name, [str(local_path(path)) for path in source], options)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "Dataset opens a folder, a URL, files, an Arrow table or a Hugging Face dataset, "
            f"not {type(source).__name__}"
        )
    return at_url(str(source), options) if is_url(source) else _at_path(local_path(source), options)


def _at_path(path: Path, options: Options) -> ChunkProvider:
    if options.split is not None:
        return _split_at(path, options.split, replace(options, split=None))
    try:
        manifest = read_manifest(path)
    except DatasetNotFoundError as error:
        manifest, absent = None, error
    if manifest is None:
        if path.is_dir():
            found = _in_folder(path, options)
        else:
            found = _local_files(str(path), files, options) if (files := files_at(path)) else None
        if found is None:
            raise absent
        return found
    options.allow("a local dataset in our own format", "access")
    if manifest.compressed:
        return CompressedFolder(path, manifest, options.verify, options.access, options.memory_bytes)
    return MappedFolder(path, manifest, options.verify, options.access)


def _split_at(path: Path, split: str, options: Options) -> ChunkProvider:
    for name in spellings(split):
        if "/" not in name and name.strip(".") and (path / name).is_dir():
            return _at_path(path / name, options)
    if path.is_dir():
        below = data_names(_below(path), ("",))
        names = [name for name in below if format_of(name) in _IN_PLACE]
        if not names:
            found = ", ".join(sorted({name.partition("/")[0] for name in below if "/" in name})[:20])
            raise DatasetNotFoundError(f"{path} has no split {split!r}. Its folders are: {found or 'none'}")
        return _local_files(str(path), [str(path / name) for name in by_names(names, split, str(path))], options)
    if not (files := files_at(path)):
        raise DatasetNotFoundError(f"{path} does not exist")
    root = os.path.commonpath([os.path.dirname(file) for file in files])
    chosen = by_names([os.path.relpath(file, root) for file in files], split, str(path))
    return _local_files(str(path), [os.path.join(root, name) for name in chosen], options)


def _below(folder: Path) -> Iterator[str]:
    return (name for name in glob.iglob("**", root_dir=folder, recursive=True) if (folder / name).is_file())


def _in_folder(path: Path, options: Options) -> ChunkProvider | None:
    images = Folder(path)
    if options.partitioning:
        names = data_names(filter(in_partitions, _below(path)), TABLE_SUFFIXES)
        return _local_files(str(path), [str(path / name) for name in names], options) if names else None
    if not options.indexes_anew and (index := cached(images)):  # Before a listing, which may be long.
        options.allow("an image folder", "columns")
        return Indexed(images, index, options.only_columns)
    if files := files_at(path):
        return _local_files(str(path), files, options)
    everything = os.listdir(path)
    names = [
        name
        for name in data_names(everything, (".npy", ".tar", ".tgz", *COMPRESSED_SUFFIXES))
        if format_of(name) in _IN_PLACE
    ]
    pictured = has_images([path]) or has_images(path / name for name in everything)  # The second follows links.
    if names and pictured:
        raise UsageError(f"{path} holds both {names[0]} and images. Name the files with a pattern, or a folder")
    if names:
        return _local_files(str(path), [str(path / name) for name in names], options)
    if pictured:
        options.allow("an image folder", "columns")
        return open_indexed(images, options.only_columns, options.memory_bytes, anew=options.indexes_anew)
    if split := min((name for name in everything if SPLIT.fullmatch(name) and (path / name).is_dir()), default=None):
        raise DatasetNotFoundError(f"{path} is not a dataset, and holds splits. Pick one, as in split={split!r}")
    if partition := min(filter(PARTITION.fullmatch, everything), default=None):
        raise DatasetNotFoundError(f'{path} has its files in folders such as {partition}. Pass partitioning="hive"')
    return None


def files_at(path: Path) -> list[str]:
    """A file, those that a pattern names, or a folder's tables."""
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        patterns = expanded(str(path)) if has_braces(str(path)) else [str(path)]
        found = [in_natural_order(filter(os.path.isfile, glob.glob(one, recursive=True))) for one in patterns]
        if len(patterns) > 1:  # What braces name must be there.
            return [name for one, names in zip(patterns, found, strict=True) for name in names or [one]]
        return found[0]
    # A folder of Hugging Face's save_to_disk may also hold the cached results of map.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((path / "state.json").read_bytes())["_data_files"]
        return [str(path / Path(file["filename"]).name) for file in listed]
    return [str(path / name) for name in data_names(os.listdir(path), TABLE_SUFFIXES)]


def _local_files(name: str, paths: list[str], options: Options) -> ChunkProvider:
    kinds = {format_of(path) for path in paths}
    if kinds in ({"webdataset"}, {"npy"}):
        if missing := [path for path in paths if not os.path.isfile(path)]:
            raise DatasetNotFoundError(f"{missing[0]} does not exist, or is not a regular file")
        warn_of_splits(paths)
        options.allow(*(("local tars", "columns", "merge") if kinds == {"webdataset"} else (".npy files",)))
        if kinds == {"npy"} and can_be_mapped(paths):
            return ArrayFiles(name, paths)
        files = (OddArrays if kinds == {"npy"} else Files)(name, paths, options.merge or {})
        return open_indexed(files, options.only_columns, options.memory_bytes, anew=options.indexes_anew)
    if kinds & {"webdataset", "npy"}:
        raise UsageError(f"{name} has files of several formats. Name those of one, with a pattern")
    options.allow("local Arrow or Parquet files", "columns", "partitioning")
    forms = list(map(_form_of, paths))
    warn_of_splits(paths)
    if set(forms) <= {"mapped", "stream"}:
        return Tables(name, functools.partial(of_files, paths, bool(options.partitioning)), options.columns)
    if "stream" in forms:
        raise UsageError(
            f"{paths[forms.index('stream')]} is an Arrow stream, which cannot be read with compressed files"
        )
    openers = [
        functools.partial(ParquetFile, path, verify=options.verify)
        if form == "parquet"
        else functools.partial(CompressedArrowFile, path)
        for path, form in zip(paths, forms, strict=True)
    ]
    return RowGroups(name, paths, openers, options, remote=False)


def _form_of(path: str) -> str:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder, and a list holds files. To join datasets, use mix or concat")
    if not os.path.isfile(path):
        raise DatasetNotFoundError(f"{path} does not exist, or is not a regular file")
    try:
        with open(path, "rb") as file:
            start = file.read(6)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
    if start.startswith(b"PAR1") or path.lower().endswith(PARQUET_SUFFIXES):
        return "parquet"
    if start != b"ARROW1":
        if not start.startswith(b"\xff\xff\xff\xff") and not path.lower().endswith(TABLE_SUFFIXES):
            raise DatasetNotFoundError(f"{path} is not in a format that is read in place. Try: pyloader convert")
        return "stream"
    with foreign_tables.reading(path):
        reader, whole = open_arrow_file(path)
        columns = reader.get_batch(0).columns if reader.num_record_batches else []
        buffers = [buffer for column in columns for buffer in column.buffers() if buffer]
        return "mapped" if all(0 <= buffer.address - whole.address < whole.size for buffer in buffers) else "compressed"
