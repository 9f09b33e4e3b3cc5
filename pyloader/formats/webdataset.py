"""WebDataset's tar files. The members of a sample share their path up to the first dot of the file's name.

They are decoded as the webdataset library does, and opened in place through an index that links to their large members.
"""

from __future__ import annotations

import collections
import functools
import gzip
import io
import itertools
import marshal
import pickle
import posixpath
import re
import struct
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch

from pyloader import _core
from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.base import Advance, ConversionReport, Format, Samples, decoding, stored_image
from pyloader.formats.index import IndexedPath, Scan
from pyloader.formats.indexables import IndexableFiles, RemoteFiles
from pyloader.formats.indexed import Indexed, open_indexed
from pyloader.formats.json_lines import parse_json
from pyloader.formats.listing import Listing, is_stray
from pyloader.formats.options import URL_OPTIONS, ConvertOptions, OpenOptions
from pyloader.formats.text_files import decompressed, opener_for
from pyloader.media.image import Image
from pyloader.schema.media import media_of_file

KEY = "__key__"  # The field that holds the path which the members of a sample share.
_MEANINGS = {
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "integer"),
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("pkl", "pickle", "pyd"), "pickle"),
    **dict.fromkeys(("pth", "pt"), "torch"),
    "npy": "npy",
    "npz": "npz",
}
_LEFT_AS_BYTES = ("ten", "tb", "mp", "msg", "cbor")  # WebDataset decodes these with code that we do not have.
_LARGEST_MEMBER = 1 << 30
_METADATA = re.compile(r"__[^/]*__($|/)")
_MEMBER = struct.Struct("<cIIQQ")  # A link to a member. csrc/chunk/links.cpp reads it.


class _Archive(tarfile.TarFile):
    """A tar that is read on past its end markers, since `cat` may have joined several."""

    ends = 0  # The blocks of zeros so far.
    after_end = has_rest = False


class _CheckedHeader(tarfile.TarInfo):
    """A header that raises if it is missing or damaged. tarfile would take it for the end, or skip it."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            member = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.ends, archive.after_end = archive.ends + 1, True
            raise
        except tarfile.HeaderError as error:
            if not archive.after_end:
                raise ValueError(f"it is cut short or damaged ({error})") from None
            archive.has_rest |= not isinstance(error, tarfile.EmptyHeaderError)  # type: ignore[attr-defined]
            raise
        archive.after_end = False
        return member


class TarMember(NamedTuple):
    name: str
    key: str
    field: str
    content: bytes
    archive: int  # It differs between the archives of one file.
    offset: int | None  # Of its content, if that lies in one piece.


def is_zipped(field: str) -> bool:
    return f".{field.lower()}".endswith(".gz")


def _suffix_of(field: str) -> str:
    return field.lower().removesuffix(".gz").rpartition(".")[2]


@functools.lru_cache(1024)
def meaning_of(field: str) -> str:
    """How a member is decoded, which its last extension tells."""
    suffix = _suffix_of(field)
    return "image" if media_of_file(f".{suffix}") is Image else _MEANINGS.get(suffix, "bytes")


class WebDatasetFormat(Format):
    name = "webdataset"
    suffixes = url_suffixes = (".tar", ".tgz")
    opens_in_place = True
    takes = ("allow_pickle", "text", "on_error", "merge")

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        if listing.is_remote:
            options.allow("tars at a URL", *URL_OPTIONS, "columns", "merge")
            files: IndexableFiles = RemoteFiles(listing, options.merge or {}, _scan, options)
        else:
            options.allow("local tars", "columns", "merge")
            files = IndexableFiles(listing, options.merge or {}, _scan)
        files.key_field = KEY
        return open_indexed(files, options)

    def prepare(self) -> None:
        self._spellings: dict[str, set[str]] = collections.defaultdict(set)  # By the field's name in lower case.
        self._told_apart: set[str] = set()  # One sample has two spellings of these.
        self._folded: set[str] = set()
        self._merged = {field.lower(): name for name, fields in self.options.merge.items() for field in fields}
        self._needs_image = False
        self.survey()
        if absent := [
            name for name, fields in self.options.merge.items() if not self._spellings.keys() & map(str.lower, fields)
        ]:
            raise UsageError(f"no sample has a member for the merged field {absent[0]!r}")
        self._folded = {name for name, found in self._spellings.items() if len(found) > 1} - self._told_apart
        self._needs_image = self.options.on_error == "skip" and "image" in map(meaning_of, self._spellings)
        if self._folded or self._needs_image:
            self.survey()

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for path in self.paths:
            earlier: dict[str, frozenset[str]] = {}  # The fields of each key's latest sample.
            kinds: dict[frozenset[str], frozenset[str]] = {}
            members = self._members(path, advance, surveying)
            for (_, key), group in itertools.groupby(members, lambda member: (member.archive, member.key)):
                own = list(group)
                for member in own:
                    self._spellings[member.field.lower()].add(member.field)
                lower = [member.field.lower() for member in own]
                fields = kinds.setdefault(frozenset(lower), frozenset(lower))
                if len(fields) < len(lower):
                    self._told_apart.update(field for field in fields if lower.count(field) > 1)
                if key in earlier and fields.isdisjoint(earlier[key]):  # Else it is another sample of that name.
                    raise CorruptDataError(
                        f"{path}: the sample {key!r} is split: its member {own[-1].name!r} is not next to the others. "
                        "Pack the archive in order, as tar --sort=name does"
                    )
                earlier[key] = fields
                try:
                    sample = self._sample(path, key, own, surveying)
                except CorruptDataError as error:
                    self.report.bad(error, self.options, counts=not surveying)
                else:
                    yield f"{path}, sample {key!r}", sample

    def _sample(self, path: Path, key: str, members: list[TarMember], surveying: bool) -> dict[str, Any]:
        if self._needs_image and not any(meaning_of(member.field) == "image" for member in members):
            raise CorruptDataError(f"{path}: the sample {key!r} has no image")
        sample: dict[str, Any] = {KEY: key}
        for member in members:
            lower = member.field.lower()
            name = self._merged.get(lower) or (lower if lower in self._folded else member.field)
            if name in sample:
                raise CorruptDataError(f"{path}: the member {member.name!r} comes twice, as the field {name!r}")
            sample[name] = self._decode(
                name, member.field, member.content, f"{path}, member {member.name!r}", surveying
            )
        return sample

    def _members(self, path: Path, advance: Advance, surveying: bool) -> Iterator[TarMember]:
        return self.read(path, str(path), advance, ConversionReport() if surveying else self.report)

    @staticmethod
    def read(
        path: Path, place: str, advance: Advance | None, report: ConversionReport, size: int | None = None
    ) -> Iterator[TarMember]:
        """The members of one tar, which errors call `place`. Anything past `size` is not the tar's."""
        with (
            decoding(place),
            decompressed(path, advance, size) as file,
            _Archive.open(fileobj=file, mode="r|", tarinfo=_CheckedHeader, ignore_zeros=True) as tar,
        ):
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                name = member.name.removeprefix("./")
                folder, base = posixpath.split(name)
                stem, _, field = base.partition(".")
                if member.isdir():
                    continue
                if not field or is_stray(base) or "__MACOSX" in folder or _METADATA.match(name):
                    report.skip("stray file", f"{name} in {place}")
                elif not member.isfile():
                    raise CorruptDataError(
                        f"{place}: {name!r} is a link. Pack it with tar --dereference --hard-dereference"
                    )
                else:
                    content = tar.extractfile(member)
                    assert content
                    offset = None if member.issparse() else member.offset_data
                    yield TarMember(name, posixpath.join(folder, stem), field, content.read(), tar.ends, offset)
            if tar.has_rest:
                report.notes.append(f"{place} has bytes after an end marker that are no archive. They are skipped")

    def _decode(self, name: str, field: str, content: bytes, place: str, surveying: bool) -> Any:
        """`name` is the field's in the sample, and `field` the member's."""
        meaning = "text" if name in self.options.text else meaning_of(field)
        content = unzipped(content, place) if is_zipped(field) else content
        with decoding(place):
            is_left = _suffix_of(field) in _LEFT_AS_BYTES
            if is_left and surveying and (note := f"the field {name!r} is stored as bytes") not in self.report.notes:
                self.report.notes.append(note)
            if meaning == "text":
                return content.decode("utf-8-sig")
            if meaning == "json":
                return parse_json(content.decode("utf-8-sig"), place)
            if meaning == "integer":
                if not content.strip().lstrip(b"-").isdigit():
                    raise ValueError(
                        f"{content[:20]!r} is not an integer. To store it as text, convert it with --text {name}"
                    )
                return int(content)
            if meaning in ("pickle", "torch"):
                self.require_pickle(place)
            if surveying:
                return b""
            if meaning == "image":
                return stored_image(content, self.options)
            if meaning in ("npy", "npz"):
                loaded = np.load(io.BytesIO(content), allow_pickle=self.options.allow_pickle)
                return dict(loaded) if meaning == "npz" else loaded
            if meaning == "torch":
                return torch.load(io.BytesIO(content), "cpu", weights_only=False)
            return pickle.loads(content) if meaning == "pickle" else content


def unzipped(content: bytes, place: str) -> bytes:
    whole = io.BytesIO()
    with decoding(place), gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        while whole.write(file.read(1 << 20)):
            if whole.tell() > _LARGEST_MEMBER:
                raise ValueError(f"it decompresses to more than {_LARGEST_MEMBER} bytes")
    return whole.getvalue()


def _scan(files: IndexableFiles, report: ConversionReport, scratch: Path) -> Scan:
    reader = _LinkReader(files, ConvertOptions(merge=files.settings), report, scratch)
    if not any(part.rows for part in reader.parts):
        raise DatasetNotFoundError(f"there are no samples in {files.name}")
    images = [name for name, meanings in reader.links.items() if meanings == {"image"}]
    return Scan(reader, reader.parts, list(reader.links), images)


class _LinkReader(WebDatasetFormat):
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
                self.parts.append(part._replace(rows=self._keep(number, path, files.paths[number], part, report)))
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
