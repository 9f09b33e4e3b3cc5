"""Works out what a user's source is."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pyloader.base.arrow import is_table
from pyloader.errors import DatasetNotFoundError, StorageError, UsageError
from pyloader.origins import foreign, hugging_face
from pyloader.origins.origin import Origin
from pyloader.origins.row_groups import CompressedArrowFile, ParquetFile, RowGroups
from pyloader.origins.stored import CompressedFolder, MappedFolder, Remote
from pyloader.origins.tables import Tables, of_files, of_table, open_arrow_file
from pyloader.readers.formats import PARQUET_SUFFIXES, TABLE_SUFFIXES, in_natural_order, warn_of_splits
from pyloader.remote.address import is_url, local_path
from pyloader.remote.chunks import fetch_manifest
from pyloader.remote.store import Store
from pyloader.store.manifest import read_manifest

# Without their manifest, these are part of a dataset, or of one that was never published.
_OUR_CHUNK = re.compile(r"chunk-[0-9a-f]{6,}-[0-9a-f]{12,}\.arrow")


@dataclass(frozen=True)
class Options:
    cache_dir: Path | None = None
    cache_bytes: int | None = None
    storage_options: Mapping[str, Any] | None = None
    columns: Sequence[str] | None = None
    access: str = "auto"
    verify: bool = True
    memory_bytes: int = 512 * 10**6
    columns_are_a_hint: bool = False  # As from a loader, which picks its fields from any dataset.

    def allow(self, what: str, *names: str) -> None:
        allowed = {*names, "verify", "memory_bytes", "columns_are_a_hint", *["columns"] * self.columns_are_a_hint}
        for option in fields(self):
            if option.name not in allowed and getattr(self, option.name) != option.default:
                raise UsageError(f"{option.name} cannot apply to {what}")


def is_file_list(source: object) -> bool:
    def is_file(place: object) -> bool:
        if not isinstance(place, str | os.PathLike):
            return False
        return os.fsdecode(place).partition("?")[0].lower().endswith(TABLE_SUFFIXES)

    return isinstance(source, list | tuple) and bool(source) and all(map(is_file, source))


def find_origin(source: Any, options: Options) -> Origin:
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
            return _remote_parquet(name, [(Store(url, options.storage_options), "") for url in source], options)
        if any(map(is_url, source)):
            raise UsageError("a list of files holds paths or URLs, and not both")
        return _local_files(name, [str(local_path(path)) for path in source], options)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "Dataset opens a folder, a URL, Arrow or Parquet files, an Arrow table or a Hugging Face dataset, "
            f"not {type(source).__name__}"
        )
    return _at_url(str(source), options) if is_url(source) else _at_path(local_path(source), options)


def _at_path(path: Path, options: Options) -> Origin:
    try:
        manifest = read_manifest(path)
    except DatasetNotFoundError:
        if files := table_files_at(path):
            return _local_files(str(path), files, options)
        raise
    options.allow("a local dataset in our own format", "access")
    if manifest.compressed:
        return CompressedFolder(path, manifest, options.verify, options.access, options.memory_bytes)
    return MappedFolder(path, manifest, options.verify, options.access)


def table_files_at(path: Path) -> list[str]:
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        return in_natural_order(filter(os.path.isfile, glob.glob(str(path), recursive=True)))
    # A folder of Hugging Face's save_to_disk may also hold the cached results of map.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((path / "state.json").read_bytes())["_data_files"]
        return [str(path / Path(file["filename"]).name) for file in listed]
    return [str(path / name) for name in _table_names(os.listdir(path), TABLE_SUFFIXES)]


def _table_names(names: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    found = [name for name in names if name.lower().endswith(suffixes) and not name.startswith((".", "_"))]
    return [] if any(map(_OUR_CHUNK.fullmatch, found)) else in_natural_order(found)


def _local_files(name: str, paths: list[str], options: Options) -> Origin:
    options.allow("local Arrow or Parquet files", "columns")
    forms = list(map(_form_of, paths))
    warn_of_splits(paths)
    if set(forms) <= {"mapped", "stream"}:
        return Tables(name, functools.partial(of_files, paths), options.columns)
    if "stream" in forms:
        raise UsageError(
            f"{paths[forms.index('stream')]} is an Arrow stream, which cannot be read with compressed files"
        )
    openers = [
        functools.partial(ParquetFile, path, options.columns, options.verify)
        if form == "parquet"
        else functools.partial(CompressedArrowFile, path, options.columns)
        for path, form in zip(paths, forms, strict=True)
    ]
    return RowGroups(name, openers, options.memory_bytes, remote=False)


def _form_of(path: str) -> str:
    if os.path.isdir(path):
        raise UsageError(
            f"{path} is a folder, and a list holds Arrow or Parquet files. To join datasets, use mix or concat"
        )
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
            raise DatasetNotFoundError(f"{path} is not a dataset, or an Arrow or Parquet file. Try: pyloader convert")
        return "stream"
    with foreign.reading(path):
        reader, whole = open_arrow_file(path)
        columns = reader.get_batch(0).columns if reader.num_record_batches else []
        buffers = [buffer for column in columns for buffer in column.buffers() if buffer]
        return "mapped" if all(0 <= buffer.address - whole.address < whole.size for buffer in buffers) else "compressed"


def _at_url(url: str, options: Options) -> Origin:
    store = Store(url, options.storage_options)
    last = store.address.path.rpartition("/")[2]
    if "*" in last:
        folder = Store("".join(url.rpartition(f"/{last}")[::2]), options.storage_options)
        names = in_natural_order(fnmatch.filter(folder.names(), last))
        return _remote_parquet(str(store), [(folder, name) for name in names], options)
    if last.lower().endswith(PARQUET_SUFFIXES):
        with contextlib.suppress(DatasetNotFoundError):  # Spark gives folders such names.
            return _remote_parquet(str(store), [(store, "")], options)
    try:
        manifest = fetch_manifest(store)
    except DatasetNotFoundError:
        with contextlib.suppress(DatasetNotFoundError):
            return _remote_parquet(
                str(store), [(store, n) for n in _table_names(store.names(), PARQUET_SUFFIXES)], options
            )
        raise
    options.allow("a dataset in our own format", "cache_dir", "cache_bytes", "storage_options", "access")
    return Remote(
        store, manifest, options.verify, options.access, options.memory_bytes, options.cache_dir, options.cache_bytes
    )


def _remote_parquet(name: str, places: list[tuple[Store, str]], options: Options) -> Origin:
    if not places:
        raise DatasetNotFoundError(f"there is no Parquet file at {name}")
    options.allow("Parquet files at a URL, which are read in ranges and not cached", "columns", "storage_options")
    warn_of_splits([store.where(name) for store, name in places])
    openers = [functools.partial(ParquetFile, place, options.columns, options.verify) for place in places]
    return RowGroups(name, openers, options.memory_bytes, remote=True)
