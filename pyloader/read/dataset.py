"""A stored dataset, sample by sample."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

import torch.utils.data

from pyloader import _core
from pyloader._arguments import one_of
from pyloader.read.reader import SampleReader
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Schema
from pyloader.store.manifest import read_manifest
from pyloader.store.transaction import local_folder


class Dataset(torch.utils.data.Dataset[Any]):
    """A dataset in a folder. `dataset[i]` equals what was written, in the same types.

    Args:
        source: The folder.
        verify: Whether to check each block of a chunk against its checksum when it is first read.
        access: "mmap" maps the chunks and "pread" reads them by system calls. "auto" maps, except on network mounts.
            If another program cuts a mapped file short, the reader dies of SIGBUS; with "pread" that is an error.
    """

    def __init__(self, source: str | os.PathLike[str], *, verify: bool = True, access: str = "auto") -> None:
        one_of("access", access, _core.Access.__members__)
        self._folder = local_folder(source)
        self._manifest = read_manifest(self._folder)
        self._verify, self._access = bool(verify), access

    @property
    def schema(self) -> Schema:
        return self._manifest.schema

    @property
    def identity(self) -> str:
        """A digest of the content. Copies of a dataset share it."""
        return self._manifest.identity

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(chunk.bytes for chunk in self._manifest.chunks)

    @functools.cached_property
    def _source(self) -> _core.Source:
        folder = os.fsencode(self._folder) + b"/"
        chunks = [(folder + c.name.encode(), c.rows, c.bytes, c.index, c.checksum) for c in self._manifest.chunks]
        schema = _core.CompiledSchema(lay_out(self.schema.root))
        return _core.file_table(schema, chunks, _core.Access.__members__[self._access], self._verify)

    @functools.cached_property
    def _reader(self) -> SampleReader:
        return SampleReader(self._source, lay_out(self.schema.root, "samples"))

    def __len__(self) -> int:
        return self._manifest.rows

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """One sample, or a list of them for a slice."""
        if isinstance(index, slice):
            return self._reader.read(range(len(self))[index])
        return self._reader.read([self._position(index)])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        return self._reader.read([self._position(index) for index in indices])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _position(self, index: SupportsIndex) -> int:
        position, size = operator.index(index), len(self)
        if not -size <= position < size:
            raise IndexError(f"index {position} is out of range for {size} samples")
        return position % size

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_source", "_reader")}

    def __repr__(self) -> str:
        return f"Dataset({str(self._folder)!r}, {len(self)} samples, {self.schema})"
