"""Text files as people save them: compressed or not, in any of the usual encodings, with any line ends."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import functools
import importlib
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from pyloader._util.arrow import pa, pc
from pyloader.errors import CorruptDataError, UsageError
from pyloader.formats.base import Advance, ConversionReport, decoding

MAX_LINE = 1 << 28  # Characters.
_PIECE, _COMPRESSED_PIECE = 1 << 20, 1 << 17
BLOCK = 1 << 21  # Characters.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has its accents a few at a time. Runs of high bytes are another script, and these pairs are UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]")
_OTHER_FORMATS = {  # By how they start.
    rb"PK\x03\x04": "a zip archive or an Excel workbook, and not text. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook, and not text. Save it as CSV",
    rb"version https://git-lfs\.": "a Git LFS pointer, and not the data. Run git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>]|\?xml )": "a web page or XML, as a failed download leaves",
}


class _Counted(io.FileIO):
    advance: Advance | None = None
    size: int | None = None

    def readinto(self, buffer: Any, /) -> int | None:
        count = super().readinto(buffer if self.size is None else memoryview(buffer)[: self.size - self.tell()])
        if self.advance and count:
            self.advance(count)
        return count


class _Members(io.RawIOBase):
    """Compressed streams, one after another.

    `bz2.open` and `lzma.open` take damage in a later one for the end, and `gzip.open` retakes the GIL for every 8 KB.
    """

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._pieces = iter(functools.partial(file.read, _COMPRESSED_PIECE), b"")
        self._new, self._decompressor = new_decompressor, new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        while True:
            last = self._decompressor
            data = getattr(last, "unconsumed_tail", b"")  # zlib hands back what the others keep.
            if last.eof:
                unpadded = (piece.lstrip(b"\0") for piece in itertools.chain([last.unused_data], self._pieces))
                if not (data := next(filter(None, unpadded), b"")):
                    return 0
                self._decompressor = self._new()
            elif getattr(last, "needs_input", not data) and not (data := next(self._pieces, b"")):
                raise EOFError("the compressed file is cut short")
            if content := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(content)] = content
                return len(content)


def opener_for(start: bytes) -> Any:
    """What decompresses a file that starts with these bytes, or None if it is not compressed."""
    if start.startswith(b"\x1f\x8b"):
        return lambda file: io.BufferedReader(_Members(file, functools.partial(zlib.decompressobj, 31)))
    if re.match(rb"BZh\d1AY&SY", start):
        return lambda file: io.BufferedReader(_Members(file, bz2.BZ2Decompressor))
    if start.startswith(b"\xfd7zXZ\0"):
        return lambda file: io.BufferedReader(_Members(file, lzma.LZMADecompressor))
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):  # pzstd begins with a frame to skip.
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        return functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
    return None


@contextlib.contextmanager
def decompressed(path: Path, advance: Advance | None = None, size: int | None = None) -> Iterator[IO[bytes]]:
    """Opens a file, and decompresses it if its content calls for that. `advance` counts the file's bytes to `size`."""
    raw = _Counted(path)
    raw.advance, raw.size = advance, size
    with io.BufferedReader(raw, _PIECE) as file, (opener_for(file.peek(10)) or contextlib.nullcontext)(file) as stream:
        yield stream


def encoding_shown(path: object, start: bytes) -> str:
    """The encoding that a file's first bytes show, or else UTF-8. Raises if they are those of another format."""
    for pattern, other in _OTHER_FORMATS.items():
        if re.match(pattern, start):
            raise CorruptDataError(f"{path} is {other}")
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    return marked or _by_zeros(start) or "utf-8"


class TextFile:
    """A text file whose encoding is known. Making one reads it once through, to check that."""

    def __init__(self, path: Path, encoding: str | None, report: ConversionReport) -> None:
        self.path = path
        with decoding(path), decompressed(path) as file:
            start = file.read(4096)
        shown = encoding_shown(path, start)
        self.encoding = encoding or shown
        try:
            "".encode(self.encoding)
            codecs.lookup(self.encoding)
        except LookupError:
            raise UsageError(f"there is no encoding called {encoding!r}") from None
        if line := self._first_bad_line():
            if encoding or self.encoding != "utf-8" or not self._looks_western():
                raise CorruptDataError(
                    f"{path}, line {line}: this is not valid {self.encoding}. If the file has another encoding, name "
                    "it, as in --encoding cp1251"
                )
            self.encoding = "cp1252"
            report.notes.append(
                f"{path}, line {line} is not UTF-8: read as Windows-1252. If it is not, pass --encoding"
            )

    def _pieces(self) -> Iterator[bytes]:
        with decoding(self.path), decompressed(self.path) as file:
            yield from iter(functools.partial(file.read, _PIECE), b"")

    def _first_bad_line(self) -> int:
        decoder, line = codecs.getincrementaldecoder(self.encoding)(), 1
        state, piece = decoder.getstate(), b""
        try:
            for piece in self._pieces():
                state = decoder.getstate()
                line += decoder.decode(piece).count("\n")
            piece = b""
            decoder.decode(piece, True)
        except UnicodeError:
            decoder = codecs.getincrementaldecoder(self.encoding)("replace")
            decoder.setstate(state)
            with contextlib.suppress(UnicodeError):
                line += decoder.decode(piece).partition("\ufffd")[0].count("\n")
            return line
        return 0

    def _looks_western(self) -> bool:
        return not any(map(_NOT_WESTERN.search, self._pieces()))

    @contextlib.contextmanager
    def opened(self, advance: Advance | None = None) -> Iterator[IO[str]]:
        """Line ends are left as they are."""
        with decompressed(self.path, advance) as file:
            text = io.TextIOWrapper(file, self.encoding, newline="")
            try:
                yield text
            finally:
                text.detach()

    def lines(self) -> Iterator[str]:
        with self.opened() as file:
            for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE), ""), 1):
                self._check_length(line, number)
                yield line.removeprefix("\ufeff") if number == 1 else line

    def blocks(self, advance: Advance, skip: int = 0, *, pairs_quotes: bool = False) -> Iterator[tuple[range, str]]:
        """The lines after `skip`, many at a time, with their numbers. The first, which may be a header, comes alone.

        With `pairs_quotes`, a block goes on for a while if it has an odd number of quotes.
        """
        with self.opened(advance) as file:
            lines = iter(functools.partial(file.readline, MAX_LINE), "")
            number, size = 1 + sum(1 for _ in itertools.islice(lines, skip)), 0
            while text := file.read(size) + (last := next(lines, "")):
                parts, extra = [text], 0
                is_open = pairs_quotes and text.count('"') % 2
                while is_open and extra < BLOCK and (last := next(lines, "")):
                    parts.append(last)
                    is_open, extra = last.count('"') % 2 == 0, extra + len(last)
                text = "".join(parts)
                end = number + line_ends_in(text) + (not text.endswith(("\n", "\r")))
                self._check_length(last, end - 1)
                yield range(number, end), text.removeprefix("\ufeff") if number == 1 else text
                number, size = end, BLOCK

    def _check_length(self, line: str, number: int) -> None:
        if len(line) == MAX_LINE:
            raise CorruptDataError(f"{self.path}, line {number} is past the limit of {MAX_LINE} characters")


def lines_in(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


def line_ends_in(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def fits(text: str, pattern: str) -> bool:
    """Whether all of a long text matches. Arrow's expressions are many times faster at that than Python's."""
    return bool(pc.match_substring_regex(pa.scalar(text, pa.large_string()), f"^(?:{pattern})$").as_py())


def _by_zeros(start: bytes) -> str | None:
    """Recognises UTF-16 that has no byte-order mark."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) * 8 < len(start) or min(even, odd) * 8 >= max(even, odd):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
