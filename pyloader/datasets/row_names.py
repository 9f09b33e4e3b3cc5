"""The names that a split goes by, and the rows of a manifest that share files."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import cast

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader.datasets.hashing import hashes
from pyloader.datasets.impl import DatasetImpl, StoredImpl
from pyloader.datasets.reshaped import ReshapedImpl, filled
from pyloader.formats.file_roots import FileRoot
from pyloader.schema.projection import Indices
from pyloader.schema.types import Bytes, List, Optional

_NONE = np.empty(0, np.uint64)


def has_names(dataset: DatasetImpl) -> bool:
    return any(leaf.provider.row_names() is not None or _root_of_lists(leaf) for leaf in dataset.leaves())


def name_hashes(source: DatasetImpl) -> Indices | None:
    """A list's first path stands for its row. A row that lists no file is called by its number."""
    if _root_of_lists(source):
        found = hashes(pa.array(np.arange(source.size)).cast(pa.large_string())).copy()
        for rows, files in _listed(source):
            own, firsts = np.unique(rows, return_index=True)
            found[own] = files[firsts]
        return found
    names = source.provider.row_names() if isinstance(source, StoredImpl) else None
    return None if names is None else np.concatenate([_NONE, *map(hashes, names)])


def shared_files(dataset: DatasetImpl) -> Indices | None:
    """A hash of each row's file, if some rows of a manifest name the same one."""
    if all(_folder_hash(leaf) is None for leaf in dataset.leaves()):
        return None
    files, names_of = np.arange(dataset.size, dtype=np.uint64), functools.cache(name_hashes)
    for source, numbers, places in dataset.origins(files.copy()):
        if (folder := _folder_hash(source)) is not None and (names := names_of(source)) is not None:
            files[places] = _core.derive_each(folder, names[numbers.view(np.int64)])
    return files if (np.diff(np.sort(files)) == 0).any() else None


def lists_overlap(dataset: DatasetImpl) -> bool:
    """Whether a file is in the lists of two rows whose names differ."""
    if not any(map(_root_of_lists, dataset.leaves())):
        return False
    pairs = [np.stack([_NONE, _NONE])]
    for source, numbers, _ in dataset.origins(np.arange(dataset.size, dtype=np.uint64)):
        if _root_of_lists(source):
            folder, names = cast(Indices, _folder_hash(source)), cast(Indices, name_hashes(source))
            is_used = np.zeros(source.size, bool)
            is_used[numbers] = True
            for rows, files in _listed(source):
                pairs.append(np.stack([_core.derive_each(folder, files), names[rows]])[:, is_used[rows]])
    files, names = np.concatenate(pairs, axis=1)
    order = np.argsort(files)
    return bool(((np.diff(files[order]) == 0) & (np.diff(names[order]) != 0)).any())


def _root_of_lists(source: DatasetImpl) -> FileRoot | None:
    return source.provider.root_of_lists if isinstance(source, ReshapedImpl) else None


def _listed(source: DatasetImpl) -> Iterator[tuple[Indices, Indices]]:
    """For each path in those lists, in pieces: its row's number, and its hash."""
    root = _root_of_lists(source)
    assert root and isinstance(source, ReshapedImpl)
    for indices, lists in filled(source.provider.inner, root.keys, Optional(List(Optional(Bytes())))):
        paths = lists.flatten()
        yield indices[pc.list_parent_indices(lists).filter(paths.is_valid()).to_numpy()], hashes(paths.drop_null())


def _folder_hash(source: DatasetImpl) -> Indices | None:
    """That of the folder that a manifest's names are relative to."""
    if root := _root_of_lists(source):
        return hashes(pa.array([os.fsencode(root.keys_folder)]))
    folder = source.provider.folder_of_names if isinstance(source, StoredImpl) else None
    return None if folder is None else hashes(pa.array([os.fsencode(folder)]))
