"""Reads the members of a tar from a stream.

`tarfile` spends some 30 µs on a header, mostly on owners, modes and times. So the headers that ordinary files and
folders have are parsed here, and it gets only the rare ones: links, sparse and huge files, and all that is damaged.
"""

from __future__ import annotations

import io
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

# Its name; its content, which a link lacks; where its archive starts; and its offset, if it lies in one piece.
Member = tuple[str, bytes | None, int, int | None]

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(_BLOCK)
_HEADER = struct.Struct("100s24x12s12x8sc188x155s12x")  # The name, size, checksum, type, and the name's prefix.
_GNU_MAGIC = b"ustar  \0"  # Such a header has times where others have the prefix.
_GNU_NO_FILES = (b"V", b"D")  # A volume's label, and a folder of an incremental archive.
_RECORDS = (1, 20, 32, 64, 128, 256, 512, 1024, 2048)  # Writers pad an archive to a multiple of so many blocks.
_LONGEST_END = 42  # In blocks. tar -A copies the usual end of an archive, and adds its own.
_LONGEST_EXTENSION, _PIECE = 1 << 16, 1 << 24
# Extended records that say nothing of the content. The groups are a path's whole record, its length, and the path.
_PLAIN_RECORDS = re.compile(rb"(?:\d+ (?:[amc]time|[ug]id|[ug]name)=.*\n|((\d{1,5}) path=(.*)\n))*")


class TarReader:
    """Gives all members but folders. It reads on past end markers, since `cat` may have joined several archives."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.has_rest = False  # Whether it has skipped bytes that follow an end marker, and are no archive.

    def __iter__(self) -> Iterator[Member]:
        read, position, archive = self._file.read, 0, 0
        while True:
            if (header := read(_BLOCK)) == _END:
                header, position = self._next_archive(archive, position)
                archive = position
                if not header:
                    return
            headers, name, size, kind = self._plain_headers(header)
            if kind in (tarfile.REGTYPE, tarfile.DIRTYPE):
                is_folder, info = kind == tarfile.DIRTYPE, None
                start, size = len(headers), 0 if is_folder else size
            else:
                start, size, info = self._rare_headers(headers)
                name, is_folder = info.name, info.isdir() or info.type in _GNU_NO_FILES
            content, padding = read(size) if size <= _PIECE else self._read_long(size), -size % _BLOCK
            if len(content) + len(read(padding)) != size + padding:
                raise ValueError("it is cut short")
            if info and not is_folder:
                yield _rare_member(info, content, archive, position + start)
            elif not is_folder:
                yield name, content, archive, position + start
            position += start + size + padding

    def _next_archive(self, start: int, end: int) -> tuple[bytes, int]:
        """Reads on from the block of zeros at `end`, to the next archive's first header, if any, and its offset.

        Zeros that have replaced members look like an end marker, but are seldom as many as a writer would put there.
        """
        zeros = 1
        while (block := self._file.read(_BLOCK)) == _END:
            zeros += 1
        blocks, is_joined = (end - start) // _BLOCK, _is_header(block)
        is_sound = any(zeros == 2 + -(blocks + 2) % record for record in _RECORDS)
        is_sound |= not start and not block and zeros <= _LONGEST_END  # A lone archive may have any short padding.
        if block and not is_joined:
            self.has_rest = True
            is_sound &= not any(map(_is_header, iter(lambda: self._file.read(_BLOCK), b"")))
        after = end + zeros * _BLOCK
        if not is_sound:
            places = f"{start} or {after}" if start else after  # The earlier zeros may have been the false end.
            raise ValueError(
                f"the zeros before byte {places} are no archive's end, so members may be lost. Get the file again. "
                "To use what it has, unpack it with tar --ignore-zeros -xf, and pack that with tar --sort=name -cf"
            )
        return block * is_joined, after

    def _read_long(self, size: int) -> bytes:
        """Reads in pieces, so that a false size takes no more memory than the file has bytes."""
        content = io.BytesIO()
        while content.write(self._file.read(min(_PIECE, size - content.tell()))):
            pass
        return content.getvalue()

    def _plain_headers(self, header: bytes) -> tuple[bytes, str, int, bytes]:
        """All blocks that it has read, and the member's name, size and type. The type is empty if it cannot tell."""
        name, size, kind = _parsed(header)
        if kind in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME) and size <= _LONGEST_EXTENSION:
            rest = self._file.read(size + -size % _BLOCK + _BLOCK)
            long_name = _name_in(rest[:size], kind) if len(rest) == size + -size % _BLOCK + _BLOCK else None
            name, size, kind = _parsed(b"" if long_name is None else rest[-_BLOCK:])
            header, name = header + rest, long_name or name
        return header, name.decode("utf-8", "surrogateescape"), size, kind

    def _rare_headers(self, blocks: bytes) -> tuple[int, int, tarfile.TarInfo]:
        """Has `tarfile` read a member's headers, which begin with these blocks. Also gives their size and its own."""
        stream = cast(Any, _Rejoined(blocks, self._file))
        try:
            with tarfile.open(fileobj=stream, mode="r|", bufsize=_BLOCK, encoding="utf-8") as archive:
                info = archive.next()
        except tarfile.ReadError as error:
            raise ValueError(f"it is cut short or damaged ({error})") from None
        if info is None or info.size < 0 or archive.offset < info.offset_data:
            raise ValueError("it is damaged")
        return info.offset_data, archive.offset - info.offset_data, info


class _Rejoined:
    """A stream, with the bytes that were last taken from it put back."""

    def __init__(self, taken: bytes, rest: IO[bytes]) -> None:
        self._taken, self._rest = io.BytesIO(taken), rest

    def read(self, size: int) -> bytes:
        return self._taken.read(size) or self._rest.read(size)


def _is_header(block: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    except tarfile.HeaderError:
        return False


def _parsed(header: bytes) -> tuple[bytes, int, bytes]:
    """A header's name, size and type. The type is empty unless it has octal numbers and the usual checksum."""
    try:
        name, size, checksum, kind, prefix = _HEADER.unpack(header)
        size, stated = int(size.rstrip(b"\0"), 8), int(checksum.rstrip(b"\0 "), 8)
    except (struct.error, ValueError):
        return b"", 0, b""
    # The low half of Adler-32 is one more than the sum of the bytes. The checksum's own bytes count as spaces.
    if size < 0 or stated != (zlib.adler32(header) & 0xFFFF) - 1 - sum(checksum) + 8 * ord(" "):
        return b"", 0, b""
    name = name.partition(b"\0")[0]
    if prefix[0] and not header.startswith(_GNU_MAGIC, 257):
        name = prefix.partition(b"\0")[0] + b"/" + name
    return name, size, kind


def _name_in(extension: bytes, kind: bytes) -> bytes | None:
    """The name that an extended header gives, or an empty one. None if it may say more that matters."""
    if kind == tarfile.GNUTYPE_LONGNAME:
        return extension.partition(b"\0")[0]
    records = _PLAIN_RECORDS.fullmatch(extension)
    if not records or (records[1] and int(records[2]) != len(records[1])):
        return None
    return (records[3] or b"").rstrip(b"/")


def _rare_member(info: tarfile.TarInfo, stored: bytes, archive: int, offset: int) -> Member:
    if not info.isfile():
        return info.name, None, archive, None
    if not info.issparse():
        return info.name, stored[: info.size], archive, offset
    whole, pieces = bytearray(info.size), io.BytesIO(stored)
    for start, size in cast(list[tuple[int, int]], info.sparse):
        if not 0 <= start <= start + size <= info.size or pieces.readinto(memoryview(whole)[start:][:size]) < size:
            raise ValueError(f"the sparse member {info.name!r} is damaged")
    return info.name, bytes(whole), archive, None
