"""Files of tokens, mapped where they lie: Megatron's, llm.c's, numpy's, and bare ones."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer, one_of
from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError, DatasetNotFoundError, SchemaError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.arrow import ArrowBatches
from pyloader.formats.base import Format
from pyloader.formats.groups import Query
from pyloader.formats.listing import Folder, find
from pyloader.formats.npy import NpyFormat
from pyloader.formats.selection import check_named, select
from pyloader.schema.dtypes import find_dtype
from pyloader.schema.types import Array, Schema
from pyloader.storage.derived import derived
from pyloader.storage.manifest import digest
from pyloader.storage.remote.urls import is_url, local_path

_MEGATRON_HEAD = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLMC_HEAD_BYTES = 1024
_LLMC_FORMS = {20240520: ("uint16", (1,)), 20240801: ("uint32", (7, 1))}  # By magic: the dtype and the versions.
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".npz")
_PIECE_TOKENS, _WORTH_KEEPING_BYTES = 1 << 22, 64 << 20
_END_ADVICE = '. If an earlier release saved it on shards of llm.c, give token_files separator_at="end"'

Tokens = NDArray[np.integer[Any]]
Offsets = NDArray[np.int64]


class _BinaryTokens(Format):
    """Only `token_files` reads these, so the registry does not have them."""

    name = "tokens"
    suffixes = (".bin", ".idx")
    has_columns = False


class TokenFiles(ArrowBatches):
    """Gives each document of the files as a sample, with the field `tokens`."""

    def __init__(self, places: Any, dtype: Any, separator: int | None, separator_at: str | None = None) -> None:
        one_of("separator_at", separator_at, (None, "start", "end"))
        if separator_at and separator is None:
            raise UsageError("separator_at says where a document has its separator, so it needs a separator")
        alone = isinstance(places, str | os.PathLike) or not isinstance(places, Iterable)
        found = None if dtype is None else find_dtype(dtype)
        given = {"dtype": found and found.name, "separator": separator, "separator_at": separator_at}
        kept = {name: value for name, value in given.items() if value is not None}
        query = Query("token_files", [_BinaryTokens, NpyFormat], kept=kept)
        paths = [path for place in ([places] if alone else places) for path in _files(place, query)]
        self._paths = _without_indices(paths)
        if not self._paths:
            raise UsageError("token_files needs at least one file")
        swapped = isinstance(dtype, str | np.dtype) and found and found.kind in "iu" and not np.dtype(dtype).isnative
        if dtype is not None and (not found or found.kind not in "iu" or swapped):
            raise UsageError(f"{self._paths[0]}: tokens are little-endian integers, so dtype cannot be {dtype!r}")
        self.name = str(places) if alone else f"{len(self._paths)} token files"
        self._dtype, self._separator, self._separator_at = found.name if found else None, separator, separator_at
        self._load()

    def _load(self) -> None:
        batches, files, dtype = [], [], self._dtype
        for path in self._paths:
            with foreign_tables.reading(path):
                status = os.stat(path)
                files.append(_core.MappedFile(os.fsencode(path)))
                tokens, offsets = self._documents(path, files[-1], status)
            if tokens.dtype != (dtype := dtype or tokens.dtype.name):
                wanted = f"dtype is {dtype}" if self._dtype else f"{self._paths[0]} has {dtype}. Join them with concat"
                raise SchemaError(f"{path} has tokens of {tokens.dtype}, and {wanted}")
            if len(offsets) > 1:
                documents = pa.LargeListArray.from_arrays(offsets, tokens)
                batches.append((path, pa.StructArray.from_arrays([documents], ["tokens"])))
        self.schema, self.metadata = Schema({"tokens": Array(dtype, (None,))}), {}
        self._hold(batches, files)

    def _documents(self, path: str, file: _core.MappedFile, status: os.stat_result) -> tuple[Tokens, Offsets]:
        data, index = np.frombuffer(memoryview(file), np.uint8), path.removesuffix(".bin") + ".idx"
        if os.path.exists(index):
            if self._separator is not None:
                raise UsageError(f"{index} tells where the documents end, so separator cannot apply")
            return _megatron(path, data, index)
        tokens, usual_side = _tokens(path, data, self._dtype)
        if self._separator is None:
            return tokens, np.unique([0, len(tokens)])
        if usual_side == "start" and not self._separator_at:
            self.state_advice = _END_ADVICE
        limits, side = np.iinfo(tokens.dtype), self._separator_at or usual_side
        separator = integer(f"the separator of {path}", self._separator, limits.min, limits.max)
        cut = functools.partial(_cut, file, tokens, separator, side)
        stamp = [foreign_tables.stamp_of(status), status.st_ctime_ns]
        key = ["documents", path, stamp, tokens.dtype.name, separator, side]
        return tokens, derived(key, cut) if tokens.nbytes >= _WORTH_KEEPING_BYTES else cut()

    @functools.cached_property
    def identity(self) -> str:
        """From where all documents end, and from runs of tokens that are spread over the files."""
        parts, runs = [], max(4, 256 // max(1, len(self._batches)))
        for _, batch in self._batches:
            offsets, tokens = batch.field(0).offsets.to_numpy(), batch.field(0).values.to_numpy()
            starts = (number * max(0, len(tokens) - 64) // (runs - 1) for number in range(runs))
            parts.append([_core.crc32c(offsets), *(_core.crc32c(tokens[start:][:64]) for start in starts)])
        self._check_files()
        return digest(["tokens", str(self.schema["tokens"]), parts])[:32]

    def extents(self) -> tuple[Sequence[int], Sequence[int]]:
        return [len(batch) for _, batch in self._batches], [batch.field(0).values.nbytes for _, batch in self._batches]

    def chunk_bytes(self) -> Sequence[int]:
        rows, sizes = map(sum, self.extents())
        return [count * sizes // rows for count in self.chunk_rows]


def _files(place: Any, query: Query) -> list[str]:
    if not isinstance(place, str | os.PathLike) or is_url(place):
        raise UsageError(f"token_files maps local files, and cannot take {repr(place)[:100]}")
    path = str(local_path(place))
    if not os.path.isfile(path) and (os.path.isfile(f"{path}.idx") or os.path.isfile(f"{path}.bin")):
        return [f"{path}.bin"]  # Megatron names its pair of files by their prefix.
    found = find(path)
    if isinstance(found, Folder):
        return select(found, query).listing.paths
    if not found:
        raise DatasetNotFoundError(f"there is no token file at {path}")
    check_named(found)
    return found.paths


def _without_indices(paths: Sequence[str]) -> list[str]:
    """An index stands for its tokens, unless those are listed too."""
    listed, found = set(paths), []
    for path in paths:
        tokens = path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else path
        if tokens.lower().endswith(_COMPRESSED):
            raise UsageError(f"{path} is compressed, and token files are read in place. Unpack it first")
        if not os.path.isfile(tokens):
            raise DatasetNotFoundError(f"{tokens} is missing, and its index is there")
        found += [tokens] * (tokens == path or tokens not in listed)
    return found


def _tokens(path: str, data: NDArray[np.uint8], given: str | None) -> tuple[Tokens, str]:
    """The tokens of a file that has no index, and the side of a document on which its writer puts the separator."""
    head = data[:12].tobytes()
    magic, version, count = struct.unpack("<iiI", head.ljust(12, b"\0"))
    if magic in _LLMC_FORMS:
        (name, versions), start = _LLMC_FORMS[magic], _LLMC_HEAD_BYTES
        if version not in versions:
            raise ValueError(f"it begins as a shard of llm.c, and has the unknown version {version}")
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        array = np.lib.format.open_memmap(Path(path), "r")
        if array.dtype.kind not in "iu" or not array.dtype.isnative or array.ndim != 1:
            raise SchemaError(f"{path} holds {array.dtype} of the shape {array.shape}, and not one run of integers")
        name, start, count = array.dtype.name, array.offset, len(array)
    elif given is None:
        raise UsageError(
            f'{path} has no header, and no .idx beside it. If it is bare tokens, pass a dtype, as "uint16"'
        )
    else:
        name, start, count = given, 0, -(-len(data) // np.dtype(given).itemsize)
    if len(data) != (size := start + count * np.dtype(name).itemsize):
        raise ValueError(f"it has {len(data)} bytes, and {count} tokens of {name} would make {size}")
    return data[start:].view(name), "start" if magic in _LLMC_FORMS else "end"


def _cut(file: _core.MappedFile, tokens: Tokens, separator: int, side: str) -> Offsets:
    """The offsets of documents that each have the separator on this side. The first or the last may lack it."""
    starts, shift = range(0, len(tokens), _PIECE_TOKENS), side == "end"
    cuts = [start + shift + np.flatnonzero(tokens[start:][:_PIECE_TOKENS] == separator) for start in starts]
    inner = [piece[(piece > 0) & (piece < len(tokens))] for piece in cuts]
    file.check()  # Before the result is cached.
    return np.concatenate([[0], *inner, [len(tokens)] * bool(len(tokens))], dtype=np.int64, casting="unsafe")


def _megatron(path: str, data: NDArray[np.uint8], index: str) -> tuple[Tokens, Offsets]:
    """The tokens and the documents of Megatron's files. A document is a run of sequences, nearly always just one."""
    with foreign_tables.reading(index):
        file = _core.MappedFile(os.fsencode(index))
        whole = np.frombuffer(memoryview(file), np.uint8)
        if len(whole) < _MEGATRON_HEAD.size or whole[:9].tobytes() != b"MMIDIDX\0\0":
            raise ValueError("it does not begin with the header of Megatron's mapped index")
        _, version, code, count, bound_count = _MEGATRON_HEAD.unpack_from(whole.data)
        if version != 1 or code not in _MEGATRON_DTYPES:
            raise ValueError(f"it has the version {version} and the dtype code {code}, and tokens need 1 and integers")
        dtype, size = np.dtype(_MEGATRON_DTYPES[code]), _MEGATRON_HEAD.size + 12 * count + 8 * bound_count
        if len(whole) not in (size, size + count):  # A multimodal index ends in a byte for each sequence.
            raise ValueError(f"it has {len(whole)} bytes, and its counts call for {size}")
        lengths, places, bounds = np.split(whole[_MEGATRON_HEAD.size : size], [4 * count, 12 * count])
        edges = np.zeros(count + 1, np.int64)
        np.cumsum(lengths.view("<i4"), out=edges[1:])
        for odd in np.flatnonzero((lengths.view("<i4") < 0) | (places.view("<i8") != edges[:-1] * dtype.itemsize))[:1]:
            raise ValueError(
                f"its sequence {odd} has {lengths.view('<i4')[odd]} tokens from byte {places.view('<i8')[odd]} of "
                f"{path}, and those before it end at byte {edges[odd] * dtype.itemsize}"
            )
        if bound_count > 1:  # Else its writer marked no documents.
            firsts = bounds.view("<i8")
            if firsts[0] != 0 or firsts[-1] != count or (firsts[1:] < firsts[:-1]).any():
                raise ValueError(f"its documents do not go in order through its {count} sequences")
            edges = edges[firsts]
        file.check()
    if len(data) != edges[-1] * dtype.itemsize:
        raise CorruptDataError(f"{path} has {len(data)} bytes, and {index} describes {edges[-1] * dtype.itemsize}")
    return data.view(dtype), edges
