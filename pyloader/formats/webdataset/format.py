"""Opens tars in place, through an index that links to their images and other bytes."""

from __future__ import annotations

import itertools
import marshal
import struct
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, cast

from pyloader import _core
from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.base import Advance, ConversionReport, Samples
from pyloader.formats.index import IndexedPath, Scan
from pyloader.formats.indexables import IndexableFiles, RemoteFiles
from pyloader.formats.indexed import Indexed, open_indexed
from pyloader.formats.listing import Listing
from pyloader.formats.options import URL_OPTIONS, ConvertOptions, OpenOptions
from pyloader.formats.text_files import opener_for
from pyloader.formats.webdataset.samples import KEY, TarMember, TarReader, is_zipped, meaning_of, unzipped

_MEMBER = struct.Struct("<cIIQQ")  # A link to a member. csrc/chunk/links.cpp reads it.


class WebDatasetFormat(TarReader):
    name = "webdataset"
    suffixes = url_suffixes = (".tar", ".tgz")
    opens_in_place = True

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        if listing.is_remote:
            options.allow("tars at a URL", *URL_OPTIONS, "columns", "merge")
            files: IndexableFiles = RemoteFiles(listing, options.merge or {}, _scan, options)
        else:
            options.allow("local tars", "columns", "merge")
            files = IndexableFiles(listing, options.merge or {}, _scan)
        files.key_field = KEY
        return open_indexed(files, options.only_columns, options.memory_bytes, anew=options.indexes_anew)


def _scan(files: IndexableFiles, report: ConversionReport, scratch: Path) -> Scan:
    reader = _LinkReader(files, ConvertOptions(merge=files.settings), report, scratch)
    if not any(part.rows for part in reader.parts):
        raise DatasetNotFoundError(f"there are no samples in {files.name}")
    images = [name for name, meanings in reader.links.items() if meanings == {"image"}]
    return Scan(reader, reader.parts, list(reader.links), images)


class _LinkReader(TarReader):
    """Gives links in place of large members. It reads each tar once, and the members again from a temporary file."""

    unit = " tars"

    def __init__(self, files: IndexableFiles, options: ConvertOptions, report: ConversionReport, scratch: Path) -> None:
        self.total = len(files.paths)
        self.parts: list[IndexedPath] = []
        self.links: dict[str, set[str]] = {}  # What each field that has links holds.
        self._spool: IO[bytes] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        with report.bar("reading", self.total, self.unit) as advance, ThreadPoolExecutor(4) as threads:
            coming = (threads.submit(files.obtain, number) for number in range(len(files.paths)))
            ahead = list(itertools.islice(coming, 3 if files.remote else 1))
            for number in range(len(files.paths)):
                path, part, _holder = ahead.pop(0).result()
                ahead += itertools.islice(coming, 1)
                self.parts.append(part._replace(rows=self._keep(number, path, files.where(number), part, report)))
                advance(1)
        super().__init__(cast(list[Path], files.paths), options, report)  # They are only printed.

    def _keep(self, number: int, path: Path, name: str, part: IndexedPath, report: ConversionReport) -> int:
        """Writes one tar's members to the temporary file, and returns the number of its samples."""
        with foreign_tables.reading(name), open(path, "rb") as file:
            if opener_for(file.read(10)):
                raise UsageError(
                    f"{name} is compressed, so it cannot be read in place. Run pyloader convert, or unpack it"
                )
        members, rows, last = self.read(path, name, None, report, part.content[0]), 0, None
        while batch := [self._linked(number, member) for member in itertools.islice(members, 256)]:
            marshal.dump(batch, self._spool)
            for _, key, _, _, archive, _ in batch:
                rows, last = rows + ((archive, key) != last), (archive, key)
        marshal.dump([], self._spool)
        return rows

    @staticmethod
    def _linked(number: int, member: TarMember) -> tuple[Any, ...]:
        if meaning_of(member.field) in ("image", "bytes"):
            if member.offset is None or is_zipped(member.field):
                link = b"I" + member.content  # It cannot be read from the tar in one piece, so the index holds it.
            else:
                link = _MEMBER.pack(b"M", number, _core.crc32c(member.content), member.offset, len(member.content))
            member = member._replace(content=link)
        return tuple(member)

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        self._spool.seek(0)
        self.links.clear()
        yield from super().samples(advance, surveying=surveying)
        if not surveying:
            self._spool.close()

    def _members(self, path: Path, advance: Advance, surveying: bool) -> Iterator[TarMember]:
        while batch := marshal.load(self._spool):
            yield from itertools.starmap(TarMember, batch)
        advance(1)

    def _decode(self, name: str, field: str, content: bytes, place: str, surveying: bool) -> Any:
        if (meaning := meaning_of(field)) not in ("image", "bytes"):
            return super()._decode(name, field, content, place, surveying)
        self.links.setdefault(name, set()).add(meaning)
        return b"I" + unzipped(content[1:], place) if is_zipped(field) else content
