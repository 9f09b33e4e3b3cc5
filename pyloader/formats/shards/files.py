"""Shards that are files, local or at a URL: lines of JSON or text, or Parquet."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyloader._util.arrow import pa, pq
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError, SchemaError, StorageError
from pyloader.formats.base import decoding
from pyloader.formats.json_lines import MARGIN, REMARKS
from pyloader.formats.json_text import parse_json
from pyloader.formats.listing import REQUESTS_AT_ONCE, Entry, Listing
from pyloader.formats.shards.base import BLOCK_BYTES, NO_SAMPLE, RECORD_BYTES, Block, Shards, damaged_from, weight
from pyloader.formats.text_files import MAX_LINE, encoding_shown, opener_for
from pyloader.storage.cancellation import IsCancelled
from pyloader.storage.remote.sequential import SeekingFile, SequentialFile

_READ_BYTES = 1 << 20
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")


class FileShards(Shards):
    def __init__(self, listing: Listing, columns: Sequence[str] | None) -> None:
        self.name, self.names, self.is_remote = listing.name, listing.paths, listing.is_remote
        self._entries, self._columns = listing.entries, columns
        self._sizes = sizes_of(listing)
        self.sizes = [1] * len(listing) if None in self._sizes else [size or 0 for size in self._sizes]
        self.identity = [[os.path.basename(path) for path in self.names], self.sizes, columns]

    def _open(self, shard: int, is_cancelled: IsCancelled, *, seeks: bool) -> _Watched:
        (path, name, store, *_), size = self._entries[shard], self._sizes[shard]
        if not store:
            return _Watched(path, _LocalFile(path, size or 0))
        return _Watched(path, (SeekingFile if seeks else SequentialFile)(store, name, size, is_cancelled))


class _LocalFile(io.RawIOBase):
    """It holds no descriptor, since a mix of streams reads thousands of files side by side."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        with io.FileIO(self._path) as file:
            if os.fstat(file.fileno()).st_size != self._size:
                raise StorageError(f"{self._path} has changed since its stream was made")
            file.seek(self._position)
            count = file.readinto(buffer) or 0
        self._position += count
        return count


def sizes_of(listing: Listing) -> list[int | None]:
    def ask(entry: Entry) -> int | None:
        return entry.store.stat(entry.name).size if entry.store else None

    if not listing.is_remote:
        return list(map(os.path.getsize, listing.paths))
    sizes = [store.listed_size(name) for store, name in listing.in_stores()]
    if None not in sizes:
        return sizes
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return list(threads.map(ask, listing.entries))


class _Watched(io.RawIOBase):
    """A file that remembers a failed read, which a decoder may report as damage."""

    def __init__(self, path: str, raw: Any) -> None:
        self._path, self._raw = path, raw
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return int(self._raw.seek(offset, whence))

    def readinto(self, buffer: Any, /) -> int:
        try:
            return int(self._raw.readinto(buffer))
        except Exception as error:
            is_bare = isinstance(error, OSError | CorruptDataError) and not isinstance(error, StorageError)
            reason = getattr(error, "strerror", None) or error
            self._failure = StorageError(f"cannot read {self._path}: {reason}") if is_bare else error
            raise

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure from None

    def close(self) -> None:
        self._raw.close()
        super().close()


class TextLines(FileShards):
    """Each line that is not blank is a sample, `{"text": line}`."""

    unit, first_number = "line", 1

    def blocks(self, shard: int, start: int, is_cancelled: IsCancelled) -> Iterator[Block]:
        first, begun, length = 0, list[str](), 0  # The pieces of a line that has not ended, and their characters.
        with self._open(shard, is_cancelled, seeks=False) as file:
            try:
                for piece in _pieces_of_text(file, self.names[shard]):
                    ended, newline, rest = piece.rpartition("\n")
                    if length + (piece.find("\n") if newline else len(piece)) >= MAX_LINE:
                        raise CorruptDataError(f"it is past the limit of {MAX_LINE} characters")
                    if newline:
                        yield (block := _of_lines(first, "".join([*begun, ended])))
                        first, begun, length = block.end, [], 0
                    begun.append(rest)
                    length += len(rest)
                ending = [_of_lines(first, "".join(begun))] if length else []
            except (MemoryError, ImportError):
                raise
            except Exception as error:
                file.raise_failure()
                reason = f"{self.place(shard, first)}: this and the rest of the shard cannot be read: {error}"
                ending = [damaged_from(first, CorruptDataError(reason))]
        yield from ending

    def sample(self, record: str, place: str) -> Any:
        line = _checked(record, place).removeprefix("\ufeff")
        return self._chosen({"text": line}, place) if line.strip(MARGIN) else NO_SAMPLE

    def _chosen(self, sample: dict[str, Any], place: str) -> dict[str, Any]:
        try:
            return sample if self._columns is None else {name: sample[name] for name in self._columns}
        except KeyError as error:
            raise CorruptDataError(f"{place} lacks the column {error}. It has: {', '.join(sample)[:500]}") from None


class JsonLines(TextLines):
    def sample(self, record: str, place: str) -> Any:
        line = _checked(record, place).strip(MARGIN)
        if not line or line.startswith(REMARKS):
            return NO_SAMPLE
        value = parse_json(line.removesuffix(","), place)
        if not isinstance(value, dict):
            raise CorruptDataError(f"{place} is a {type(value).__name__}, and a stream takes a JSON object a line")
        if value and all(isinstance(column, dict) and "0" in column for column in value.values()):
            raise CorruptDataError(
                f'{place} is a whole table, as from pandas\' to_json. Save it with orient="records", lines=True'
            )
        return self._chosen(value, place)


def _pieces_of_text(raw: io.RawIOBase, name: str) -> Iterator[str]:
    """CR LF and CR become LF. Bytes that do not decode become lone surrogates, so that only their line is bad."""
    file = io.BufferedReader(raw, _READ_BYTES)
    start = file.peek(10)
    if not start and name.lower().endswith(_COMPRESSED):
        raise CorruptDataError("it is empty, as a failed download leaves it")
    with (opener_for(start) or contextlib.nullcontext)(file) as content:
        decoder = codecs.getincrementaldecoder(encoding_shown("it", content.peek(4096)[:4096]))("surrogateescape")
        text = io.IncrementalNewlineDecoder(decoder, translate=True)
        yield from map(text.decode, iter(functools.partial(content.read1, BLOCK_BYTES), b""))
        yield text.decode(b"", final=True)


def _of_lines(first: int, text: str) -> Block:
    """It is split only when a lane wants its lines, which a resume does not on its way to a hint."""

    def pick(offsets: list[int]) -> list[tuple[str, int]]:
        lines = text.split("\n") if offsets else []
        return [(lines[offset], len(lines[offset]) + 1 + RECORD_BYTES) for offset in offsets]

    return Block(first, first + text.count("\n") + 1, sys.getsizeof(text), pick)


def _checked(line: str, place: str) -> str:
    try:
        line.isascii() or line.encode()
    except UnicodeError:
        raise CorruptDataError(f"{place} is not valid UTF-8. For another encoding, give stream a read=") from None
    return line


class ParquetShards(FileShards):
    """Reads a page at a time, so that a row group may be of any size. Damage costs the rest of its row group."""

    unit = "row"

    def blocks(self, shard: int, start: int, is_cancelled: IsCancelled) -> Iterator[Block]:
        with self._open(shard, is_cancelled, seeks=True) as raw:
            try:
                with decoding(self.names[shard]), without_forks():
                    options = {"buffer_size": _READ_BYTES, "pre_buffer": False, "page_checksum_verification": True}
                    file = pq.ParquetFile(pa.PythonFile(raw, "r"), **options)
            except CorruptDataError as error:
                raw.raise_failure()
                yield damaged_from(0, error)
                return
            if missing := [name for name in self._columns or () if name not in file.schema_arrow.names]:
                known = ", ".join(file.schema_arrow.names)[:500]
                raise SchemaError(f"{self.names[shard]} lacks the column {missing[0]!r}. It has: {known}")
            end = 0
            for number in range(file.num_row_groups):
                first, end = end, end + file.metadata.row_group(number).num_rows
                if end > max(start, first):
                    yield from self._of_row_group(shard, file, raw, number, range(first, end))

    def _of_row_group(self, shard: int, file: Any, raw: _Watched, number: int, rows: range) -> Iterator[Block]:
        first, stored = rows.start, file.metadata.row_group(number).total_byte_size
        step = max(1, min(BLOCK_BYTES * len(rows) // max(1, stored), 1024))
        batches = file.iter_batches(step, [number], self._columns, use_threads=False)
        try:
            while first < rows.stop:
                with decoding(f"{self.place(shard, first)}: this and the rest of its row group"), without_forks():
                    batch = next(batches)
                    batch.validate(full=True)
                yield Block(first, first + len(batch), batch.nbytes, functools.partial(_pick_rows, batch))
                first += len(batch)
        except CorruptDataError as error:
            raw.raise_failure()
            yield Block(first, rows.stop, damage=error)


def _pick_rows(batch: pa.RecordBatch, offsets: list[int]) -> list[tuple[Any, int]]:
    with without_forks():
        rows = batch.to_pylist() if len(offsets) == len(batch) else [batch.slice(n, 1).to_pylist()[0] for n in offsets]
    return [(row, weight(row) + RECORD_BYTES) for row in rows]
