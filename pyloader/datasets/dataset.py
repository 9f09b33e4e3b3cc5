"""`Dataset`, which opens stored data of any format."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pyloader import _core
from pyloader._util.arguments import byte_count, one_of, paths
from pyloader.datasets.file_fields import open_fields
from pyloader.datasets.impl import StoredImpl
from pyloader.datasets.native import NativeDataset, impl_of
from pyloader.datasets.retyping import with_keys
from pyloader.datasets.views import FixedRows
from pyloader.errors import UsageError
from pyloader.formats import lerobot
from pyloader.formats.opening import open_source
from pyloader.formats.options import OpenOptions
from pyloader.formats.provider import KEY, ChunkProvider
from pyloader.formats.templates import Template
from pyloader.formats.token_files import TokenFiles
from pyloader.schema.types import as_type
from pyloader.storage.remote.urls import local_path

_Native = TypeVar("_Native", bound=NativeDataset)


class Dataset(FixedRows):
    """Opens stored data, which a `Loader` then reads natively. `dataset[i]` equals what was written, in the same types.

    It has a `len`, gives a list for a slice, can be pickled, and works in torch's `DataLoader` too.

    A subclass may have its own `__getitem__`, `__getitems__` or `__len__`. A `Loader` then reads it on the per-sample
    path, and subsets, `mix` and `pack` refuse it.

    Args:
        source: The folder or URL of a dataset; an image folder; Arrow, Parquet, CSV, JSON Lines, tar or .npy files, as
            a path, a folder, a pattern or a list; a LeRobot folder; an Arrow table; or a Hugging Face dataset.
        files: Fields that are read from the files which the rows name, as in {"image": "images/{id}.jpg"}. A template
            is relative to the source's folder. For a folder, {key} ranges over the first template's files, and the
            ending .* stands for any extension.
        types: Says that a column of bytes holds images, as in {"jpg": Image()}, or gives images a mode. For a field of
            `files`, it replaces the type that the extension gives.
        cache_dir: For a URL: where chunks are kept. The processes of a machine can share it. By default
            `$XDG_CACHE_HOME/pyloader/chunks`, else under `~/.cache`.
        cache_bytes: For a URL: the most that this folder holds. By default half the room on its disk, up to 100 GB.
        storage_options: For a URL: credentials, endpoint, timeout and attempts.
        verify: Whether to check each block against its checksum when it is first read. Later reads pay nothing.
        access: "mmap" maps the chunks and "pread" reads them by system calls. "auto" maps, except on network mounts.
        memory_bytes: The most memory that decoded or fetched data keeps, beside the blocks that a loop has open. Larger
            data is read in ranges, where its format allows. Joined datasets share the largest of theirs.
        columns: The only fields to open. Rows that come from files also offer "__key__", their name.
        split: For a folder or a dataset on the Hub that has several, such as "train".
        partitioning: "hive" reads the files in folders such as day=1 too, and gives those as columns.
        merge: For tars, the extensions that make one field, as in {"image": ["jpg", "png"]}. For .npy files, their
            names.
        classes: For an image folder: the names of its classes, in the order of their labels. It also says that
            subfolders which look like splits, or like images and masks, are classes. An empty list takes each image of
            a folder with no subfolders as a sample.

    Attributes:
        metadata: The dict that the writer was given.
        classes: The name of each value of `label`, or of the only field that has names. `metadata["classes"]` has all.
        skipped: On the result of `optimize`: the numbers of the inputs that it left out. Each has a `reason`.
    """

    skipped: Sequence[int] = ()
    _dataset_impl: StoredImpl

    def __init__(
        self,
        source: Any,
        *,
        files: Mapping[str, str | os.PathLike[str]] | None = None,
        types: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        verify: bool = True,
        access: str = "auto",
        memory_bytes: int | str = "512MB",
        columns: Iterable[str] | None = None,
        split: str | None = None,
        partitioning: str | None = None,
        merge: Mapping[str, Iterable[str]] | None = None,
        classes: Iterable[str] | None = None,
    ) -> None:
        if not isinstance(files, Mapping | None) or KEY in (files or ()):
            raise UsageError(f'files maps a field to a template, as in {{"image": "images/{{id}}.jpg"}}, not {files!r}')
        if not isinstance(types, Mapping | None):
            raise UsageError(f'types maps a field to its type, as in {{"jpg": Image()}}, not {types!r}')
        one_of("partitioning", partitioning, (None, "hive"))
        if not isinstance(merge, Mapping | None):
            raise UsageError(f'merge maps a field to its extensions, as in {{"image": ["jpg", "png"]}}, not {merge!r}')
        one_of("access", access, _core.Access.__members__)
        options = OpenOptions(
            cache_dir=None if cache_dir is None else local_path(cache_dir),
            cache_bytes=None if cache_bytes is None else byte_count("cache_bytes", cache_bytes),
            storage_options=storage_options,
            columns=None if columns is None else paths(columns),
            access=access,
            verify=bool(verify),
            memory_bytes=byte_count("memory_bytes", memory_bytes),
            split=None if split is None else str(split),
            partitioning=partitioning,
            merge={str(name): list(paths(ends)) for name, ends in merge.items()} if merge else None,
            classes=None if classes is None else list(paths(classes)),
        )
        templates = [Template.parse(str(field), template) for field, template in (files or {}).items()]
        kinds = {str(field): as_type(kind) for field, kind in (types or {}).items()}
        texts = {field: os.fsdecode(template) for field, template in (files or {}).items()}
        given = {"files": texts, "types": kinds, "columns": options.columns and list(options.columns)}
        self._dataset_impl = open_fields(source, replace(options, given=given), templates, kinds)

    @property
    def _provider(self) -> ChunkProvider:
        return self._dataset_impl.provider


def open_columns(source: Any, columns: Sequence[str] | None) -> Dataset:
    """Opens a source with these columns, and with the others too unless those would cost time."""
    options = OpenOptions(columns=columns, columns_are_a_hint=True)
    if lerobot.folder_of(source, options):
        return Dataset(source, columns=columns)
    return _over(open_source(source, options))


def offering(dataset: _Native, columns: Sequence[str] | None) -> _Native:
    """The dataset, or if these columns name `__key__` and its rows have one, a copy that has that field."""
    if KEY not in (columns or ()):
        return dataset
    keyed = copy.copy(dataset)
    keyed._dataset_impl = with_keys(impl_of(dataset))
    return keyed


def _over(provider: ChunkProvider) -> Dataset:
    dataset = Dataset.__new__(Dataset)
    dataset._dataset_impl = StoredImpl(provider)
    return dataset


def token_files(
    paths: Any, *, dtype: Any = None, separator: int | None = None, separator_at: str | None = None
) -> Dataset:
    """Opens Megatron's .bin and .idx, llm.c's shards, .npy files or bare tokens as documents, in the field `tokens`.

    The files must be local. A document keeps its separator, so give none to `pack`.

    Args:
        paths: A file, Megatron's prefix, a folder, a pattern, or a list of them.
        dtype: The type of a bare file's tokens, which are little-endian.
        separator: For a file with no index: the token between documents. Without it, the file is one document.
        separator_at: Whether that token is at the "start" or the "end" of its document. By default "start" for llm.c's
            shards, and else "end".
    """
    return _over(TokenFiles(paths, dtype, separator, separator_at))
