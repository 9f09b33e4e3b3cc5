"""The manifest: a dataset's schema and its list of chunks. docs/format.md specifies it."""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import hashlib
import json
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, overload

import numpy as np

from pyloader.errors import CorruptDataError, FormatVersionError, SchemaError, StorageError
from pyloader.schema.serialization import from_json, to_json
from pyloader.schema.types import Schema

MANIFEST_NAME = "manifest.json"
FORMAT_NAME = "pyloader"
FORMAT_VERSION = 2  # Only a manifest that has a framed chunk needs it. The others keep version 1.
MAX_MANIFEST_BYTES = 1 << 30
COMPRESSIONS = (None, "zstd", "lz4")
MAX_ROWS = 2**56

CHUNK_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}\.arrow")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Many entries would set off collections of all that torch has imported, which take as long as the work."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class ChunkEntry:
    """It is never changed. It is not frozen, since that would triple the time to make each of a million."""

    name: str
    rows: int
    bytes: int
    index: int  # Where the chunk's index starts.
    checksum: int  # CRC32C of the file from `index` on. The index holds the checksums of all that comes before it.
    elements: dict[str, int]
    compression: str | None
    decoded: int  # The size of its buffers in memory.
    framed: bool = False  # Whether it is compressed in pieces that decode alone.


class ChunkEntries(Sequence[ChunkEntry]):
    """Keeps entries in arrays. As objects, those of 4 TB would take 80 MB in each process."""

    _NUMBERS = ("rows", "bytes", "index", "checksum", "decoded", "kind", "first count")

    def __init__(self, entries: Iterable[ChunkEntry] = ()) -> None:
        kinds: dict[tuple[str | None, bool, tuple[str, ...]], int] = {}
        names, numbers, self._counts = [], array.array("q"), array.array("q")
        for one in entries:
            kind = kinds.setdefault((one.compression, one.framed, tuple(one.elements)), len(kinds))
            numbers.extend((one.rows, one.bytes, one.index, one.checksum, one.decoded, kind, len(self._counts)))
            self._counts.extend(one.elements.values())
            names.append(one.name)
        self.kinds = list(kinds)  # Each compression, framing and list of counted columns that occurs.
        self.names = np.array(names, "S")
        self._numbers = np.array(numbers).reshape(-1, len(self._NUMBERS))

    def each(self, number: str) -> list[int]:
        """That member of every entry."""
        return cast("list[int]", self._numbers[:, self._NUMBERS.index(number)].tolist())

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, place: int) -> ChunkEntry: ...
    @overload
    def __getitem__(self, place: slice) -> list[ChunkEntry]: ...
    def __getitem__(self, place: int | slice) -> ChunkEntry | list[ChunkEntry]:
        if isinstance(place, slice):
            return [self[number] for number in range(len(self))[place]]
        rows, size, index, checksum, decoded, kind, first = self._numbers[place].tolist()
        compression, framed, columns = self.kinds[kind]
        elements = dict(zip(columns, self._counts[first : first + len(columns)], strict=True))
        name = self.names[place].decode()
        return ChunkEntry(name, rows, size, index, checksum, elements, compression, decoded, framed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChunkEntries) and list(self) == list(other)


@dataclass(frozen=True)
class Manifest:
    schema: Schema
    chunks: ChunkEntries = field(default_factory=ChunkEntries)
    metadata: dict[str, Any] = field(default_factory=dict)
    made_by: dict[str, Any] = field(default_factory=dict)  # What `optimize` records of its call.

    @functools.cached_property
    def rows(self) -> int:
        return sum(self.chunks.each("rows"))

    @property
    def compressed(self) -> bool:
        return any(compression for compression, _, _ in self.chunks.kinds)

    @property
    def has_ranges(self) -> bool:
        """Whether its chunks can be read in ranges, all in the same way."""
        return not self.compressed or all(framed for _, framed, _ in self.chunks.kinds)

    @functools.cached_property
    @_without_collections()
    def identity(self) -> str:
        """A digest of the content. It depends neither on the dataset's place nor on its chunks' names."""
        chunks = list(zip(*map(self.chunks.each, ("rows", "bytes", "checksum")), strict=True))
        return digest([to_json(self.schema.root), chunks])[:32]

    def encode(self) -> bytes:
        version = FORMAT_VERSION if any(framed for _, framed, _ in self.chunks.kinds) else 1
        head = {"format": FORMAT_NAME, "version": version, "schema": to_json(self.schema.root)}
        head |= {"metadata": self.metadata} if self.metadata else {}
        head |= {"made_by": self.made_by} if self.made_by else {}
        chunks = [{k: v for k, v in vars(chunk).items() if k != "framed" or v} for chunk in self.chunks]
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
        lines.append('"chunks": [\n' + ",\n".join(map(json.dumps, chunks)) + "\n]")
        lines.append(f'"checksum": "{digest({**head, "chunks": chunks})}"')
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder holds no dataset."""
    path = folder / MANIFEST_NAME
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_MANIFEST_BYTES:
            raise CorruptDataError(f"{path} is not a regular file of at most {MAX_MANIFEST_BYTES} bytes")
        return decode_manifest(path.read_bytes(), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


@_without_collections()
def decode_manifest(text: bytes, name: str) -> Manifest:
    try:
        data = json.loads(text)
        if not isinstance(data, dict) or data.get("format") != FORMAT_NAME:
            raise CorruptDataError(f'{name} is damaged, or is not ours: it lacks "format": "{FORMAT_NAME}"')
        sound = data.pop("checksum", None) == digest(data)
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"{name} is damaged: it is not valid JSON ({error})") from None

    version = data.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise FormatVersionError(
            f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade pyloader"
        )
    try:
        if version not in (1, FORMAT_VERSION) or not isinstance(data.get("chunks"), list):
            raise ValueError("it lacks its format version or its list of chunks")
        notes = {key: data.get(key, {}) for key in ("metadata", "made_by")}
        for key, note in notes.items():
            if not isinstance(note, dict):
                raise ValueError(f"its {key} is not an object")
        manifest = Manifest(
            Schema(from_json(data.get("schema"))), ChunkEntries(map(_chunk_entry, data["chunks"])), **notes
        )
        if not sound:
            raise ValueError("its content does not match its checksum")
        if len(set(manifest.chunks.names.tolist())) < len(manifest.chunks) or manifest.rows >= MAX_ROWS:
            raise ValueError("it lists a chunk twice, or impossibly many rows")
    except SchemaError as error:
        raise CorruptDataError(f"{name} is damaged: its schema is invalid: {error}") from None
    except ValueError as error:
        raise CorruptDataError(f"{name} is damaged: {error}") from None
    return manifest


def _chunk_entry(data: Any) -> ChunkEntry:
    try:
        chunk = ChunkEntry(**data)
        numbers = (chunk.rows, chunk.bytes, chunk.index, chunk.checksum, chunk.decoded, *chunk.elements.values())
    except (TypeError, AttributeError):
        raise ValueError(f"{str(data)[:200]} is not a chunk entry") from None
    if not isinstance(chunk.name, str) or not CHUNK_NAME.fullmatch(chunk.name):
        raise ValueError(f"the chunk name {chunk.name!r} is not that of an .arrow file inside the dataset's folder")
    if chunk.compression not in COMPRESSIONS:
        raise ValueError(f"{chunk.name} has the unknown compression {chunk.compression!r}")
    if type(chunk.framed) is not bool or (chunk.framed and not chunk.compression):
        raise ValueError(f"{chunk.name} cannot have framed={chunk.framed!r}")
    for number in numbers:
        if type(number) is not int or not 0 <= number < MAX_ROWS:
            raise ValueError(f"the entry of {chunk.name} has an impossible number")
    if chunk.rows == 0 or chunk.index >= chunk.bytes or chunk.checksum >= 2**32:
        raise ValueError(f"the entry of {chunk.name} has an impossible number")
    return chunk
