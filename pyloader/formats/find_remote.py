"""Works out what lies at a URL."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pyloader.errors import DatasetNotFoundError, StorageError, UsageError
from pyloader.formats.chunk_files import Remote, cache_for
from pyloader.formats.indexables import RemoteTars
from pyloader.formats.indexed import open_indexed
from pyloader.formats.options import Options
from pyloader.formats.parquet import ParquetFile
from pyloader.formats.partitions import in_partitions
from pyloader.formats.patterns import expanded, has_braces, matching
from pyloader.formats.provider import ChunkProvider
from pyloader.formats.row_groups import RowGroups
from pyloader.formats.splits import by_card, by_names
from pyloader.formats.suffixes import PARQUET_SUFFIXES, data_names, format_of, in_natural_order, warn_of_splits
from pyloader.storage.manifest import MANIFEST_NAME, Manifest
from pyloader.storage.remote.chunks import fetch_manifest
from pyloader.storage.remote.sealed import SEAL_BYTES
from pyloader.storage.remote.store import Store
from pyloader.storage.remote.urls import HUB_PATH

Place = tuple[Store, str]
_CACHED = ("cache_dir", "cache_bytes", "storage_options", "columns")


def at_urls(name: str, urls: Sequence[str], options: Options) -> ChunkProvider:
    """Files in one folder share a connection, and those of one repository a commit."""
    stores: dict[str, Store] = {}
    commits: dict[str, str] = {}
    places = []
    for url in urls:
        path, mark, query = url.partition("?")
        folder, _, file = path.rpartition("/") if path.count("/") > 2 and "::" not in url else (path, "", "")
        if (key := folder + mark + query) not in stores:
            stores[key] = Store(key, options.storage_options)
            stores[key].pin(commits)
        places.append((stores[key], file))
    return _files(name, places, options)


def at_url(url: str, options: Options) -> ChunkProvider:
    store = Store(url, options.storage_options)
    if has_braces(store.address.path):
        path, mark, query = url.partition("?")
        return at_urls(str(store), [one + mark + query for one in expanded(path)], options)
    card, parts = store.pin({}), store.address.path.split("/")
    if stars := [number for number, part in enumerate(parts) if "*" in part]:
        folder = store.at(f"{store.address.scheme}://{'/'.join(parts[: stars[0]])}")
        names = matching(
            folder.names(below=len(parts) - stars[0] > 1 or parts[-1] == "**"), "/".join(parts[stars[0] :])
        )
        names = by_names(names, options.split, str(store)) if options.split else names
        return _files(str(store), [(folder, name) for name in names], replace(options, split=None))
    if format_of(parts[-1]) == "webdataset" or parts[-1].lower().endswith(PARQUET_SUFFIXES):
        with contextlib.suppress(DatasetNotFoundError):  # Spark gives folders such names.
            return _files(str(store), [(store, "")], options)
    if options.split:
        return _below(store, card, options)
    try:
        manifest = fetch_manifest(store)
    except DatasetNotFoundError:
        with contextlib.suppress(DatasetNotFoundError):
            names = store.names(below=bool(options.partitioning))
            if names := _readable(filter(in_partitions, names)):
                return _files(str(store), [(store, name) for name in names], options)
            if store.commit:
                return _below(store, card, options)
        raise
    return _own(store, manifest, options)


def _own(store: Store, manifest: Manifest, options: Options) -> ChunkProvider:
    options.allow("a dataset in our own format", "cache_dir", "cache_bytes", "storage_options", "access")
    return Remote(
        store, manifest, options.verify, options.access, options.memory_bytes, options.cache_dir, options.cache_bytes
    )


def _readable(names: Iterable[str]) -> list[str]:
    names = list(names)
    return data_names(names, PARQUET_SUFFIXES) or [
        name for name in data_names(names, ("",)) if format_of(name) == "webdataset"
    ]


def _below(store: Store, card: object, options: Options) -> ChunkProvider:
    """One split among all that lies below the URL."""
    everything, where = store.names(below=True), str(store)
    names = _readable(everything) or in_natural_order(name for name in everything if name.endswith(f"/{MANIFEST_NAME}"))
    is_repository = (found := HUB_PATH.fullmatch(store.address.path)) and not found["path"]
    chosen = by_card(card, names, options.split, where) if is_repository else None
    chosen, options = by_names(names, options.split, where) if chosen is None else chosen, replace(options, split=None)
    if chosen and chosen[0].endswith(MANIFEST_NAME):
        inner = store.at(store.where(chosen[0].rpartition("/")[0]))
        return _own(inner, fetch_manifest(inner), options)
    return _files(where, [(store, name) for name in chosen], options)


def _files(name: str, places: list[Place], options: Options) -> ChunkProvider:
    if not places:
        raise DatasetNotFoundError(f"there is no Parquet file or tar at {name}")
    paths = [store.where(file) for store, file in places]
    warn_of_splits(paths)
    if len(forms := {format_of(path) == "webdataset" for path in paths}) > 1:
        raise UsageError(f"{name} has both tars and other files. Open one kind")
    if True in forms:
        options.allow("tars at a URL", *_CACHED, "merge")
        tars = RemoteTars(name, places, options.merge or {}, cache_for([], options.cache_dir, options.cache_bytes))
        tars.disk = cache_for(
            [(stat.size or 0) + SEAL_BYTES for stat in tars.stats], options.cache_dir, options.cache_bytes
        )
        return open_indexed(tars, options.only_columns, options.memory_bytes, anew=options.indexes_anew)
    options.allow("Parquet files at a URL", *_CACHED, "partitioning")
    try:
        disk = cache_for([], options.cache_dir, options.cache_bytes)
    except StorageError:  # They can do without, as on a machine with no disk to write to.
        if options.cache_dir:
            raise
        disk = None
    openers = [functools.partial(ParquetFile, place, verify=options.verify, disk=disk) for place in places]
    return RowGroups(name, paths, openers, options, remote=True)
