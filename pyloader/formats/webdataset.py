"""WebDataset's tar files. The members of a sample share their path up to the first dot of the file's name.

They are decoded as the webdataset library does, and opened in place through an index that links to their large members.
"""

from __future__ import annotations

import codecs
import collections
import functools
import gzip
import io
import itertools
import marshal
import operator
import os
import pickle
import re
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import torch

from pyloader import _core
from pyloader._util.tree import lies_in
from pyloader.errors import CorruptDataError, DatasetNotFoundError, SchemaError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.base import Advance, ConversionReport, Format, Samples, decoding, stored_image
from pyloader.formats.index import IndexedPath, Scan, cached
from pyloader.formats.indexables import IndexableFiles, RemoteFiles
from pyloader.formats.indexed import Indexed, open_indexed
from pyloader.formats.json_text import parse_json
from pyloader.formats.listing import Listing, is_stray
from pyloader.formats.options import URL_OPTIONS, ConvertOptions, OpenOptions
from pyloader.formats.provider import KEY
from pyloader.formats.tar_reader import TarReader
from pyloader.formats.text_files import decompressed, opener_for
from pyloader.media.image import Image
from pyloader.schema.media import media_of_file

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
_LINKED = ("image", "bytes")  # An index links to the members that have these meanings.
_LARGEST_MEMBER = 1 << 30
_METADATA = re.compile(r"__[^/]*__($|/)")
_MEMBER = struct.Struct("<cIIQQ")  # A link to a member. csrc/chunk/links.cpp reads it.
_THREADS = 4  # The cache on disk has room for this many downloads, however small it is.
_BATCH_BYTES = 1 << 14

Fields = tuple[str, ...]  # What follows the key in the name of each member of a sample.
TarSample = tuple[str, Fields, list[bytes]]  # Its key, its fields and their contents.


@functools.lru_cache(1024)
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
    has_columns = False
    takes = ("allow_pickle", "text", "on_error", "merge")

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        """A member that cannot be decoded is no obstacle if `columns` leaves its field out."""
        if listing.is_remote:
            options.allow("tars at a URL", *URL_OPTIONS, "columns", "merge")
            files: IndexableFiles = RemoteFiles(listing, options.merge or {}, _scan, options)
        else:
            options.allow("local tars", "columns", "merge")
            files = IndexableFiles(listing, options.merge or {}, _scan)
        files.key_field = KEY
        if not options.columns:
            return open_indexed(files, options)
        wanted = sorted(options.columns)
        some = files.scanned_by(functools.partial(_scan, columns=wanted), wanted)
        try:
            return open_indexed(some if cached(some) else files, options)
        except (CorruptDataError, SchemaError):
            return open_indexed(some, options)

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
        names_of = functools.lru_cache(1024)(self._names_of)  # Most samples have the same members.
        for number, path in enumerate(map(str, self.paths)):
            for key, fields, contents in self._read(number, advance, surveying):
                try:
                    sample = self._sample(path, key, names_of(fields), contents, surveying)
                except CorruptDataError as error:
                    self.report.bad(error, self.options, counts=not surveying)
                else:
                    yield f"{path}, sample {key!r}", sample

    def _read(self, number: int, advance: Advance, surveying: bool) -> Iterator[TarSample]:
        path, report = self.paths[number], ConversionReport() if surveying else self.report
        with decoding(path), decompressed(path, advance) as file:
            yield from _samples_in(file, str(path), report, lambda field, content, offset: content)

    def _names_of(self, fields: Fields) -> list[tuple[str, str]]:
        """Each of these fields, with its name in the sample, or none if it is left out. It notes their spellings."""
        lower = [field.lower() for field in fields]
        self._told_apart.update(name for name, count in collections.Counter(lower).items() if count > 1)
        names = []
        for field, name in zip(fields, lower, strict=True):
            self._spellings[name].add(field)
            names.append((field, self._merged.get(name) or (name if name in self._folded else field)))
            if _suffix_of(field) in _LEFT_AS_BYTES:
                self.report.notes.append(f"the field {names[-1][1]!r} is stored as bytes")
        return names

    def _sample(
        self, path: str, key: str, names: list[tuple[str, str]], contents: list[bytes], surveying: bool
    ) -> dict[str, Any]:
        if self._needs_image and not any(meaning_of(field) == "image" for field, _ in names):
            raise CorruptDataError(f"{path}: the sample {key!r} has no image")
        sample: dict[str, Any] = {KEY: key}
        for (field, name), content in zip(names, contents, strict=True):
            if not name:
                continue
            member = f"{key}.{field}"
            if name in sample:
                raise CorruptDataError(f"{path}: the member {member!r} comes twice, as the field {name!r}")
            place = f"{path}, member {member!r}"
            try:
                sample[name] = self._decode(name, field, content, place, surveying)
            except Exception:
                with decoding(place):  # Entering it for each member would take longer than decoding most.
                    raise
        return sample

    def _decode(self, name: str, field: str, content: bytes, place: str, surveying: bool) -> Any:
        """`name` is the field's in the sample, and `field` the member's."""
        meaning = "text" if name in self.options.text else meaning_of(field)
        content = unzipped(content, place) if is_zipped(field) else content
        if meaning == "text":
            return content.removeprefix(codecs.BOM_UTF8).decode()
        if meaning == "json":
            return parse_json(content.removeprefix(codecs.BOM_UTF8).decode(), place)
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


def _samples_in(
    file: IO[bytes], place: str, report: ConversionReport, kept: Callable[[str, bytes, int | None], bytes]
) -> Iterator[TarSample]:
    """The samples of one tar. `kept` takes a member's field, content and offset, and gives what is to stand for it."""
    earlier: dict[str, Fields] = {}  # The fields of each key's latest sample.
    known: dict[Fields, Fields] = {}  # So that equal tuples are one object.
    for (_, key), members in itertools.groupby(_members_in(file, place, report), operator.itemgetter(0)):
        own, contents = [], []
        for _, field, content, offset in members:
            own.append(field)
            contents.append(kept(field, content, offset))
        fields = known.setdefault(tuple(own), tuple(own))
        # If they share a field, it is another sample of that name.
        if key in earlier and set(map(str.lower, fields)).isdisjoint(map(str.lower, earlier[key])):
            raise CorruptDataError(
                f"{place}: the sample {key!r} is split: its member {key + '.' + fields[-1]!r} is not next to the "
                "others. Pack the archive in order, as tar --sort=name does"
            )
        earlier[key] = fields
        yield key, fields, contents


def _members_in(
    file: IO[bytes], place: str, report: ConversionReport
) -> Iterator[tuple[tuple[int, str], str, bytes, int | None]]:
    """For each member that is data: its archive's offset and its key, its field, its content and its offset."""
    tar = TarReader(file)
    for name, content, archive, offset in tar:
        name = name.removeprefix("./")
        folder, slash, base = name.rpartition("/")
        stem, _, field = base.partition(".")
        if not field or is_stray(base) or "__MACOSX" in folder or _METADATA.match(name):
            report.skip("stray file", f"{name} in {place}")
        elif content is None:
            raise CorruptDataError(f"{place}: {name!r} is a link. Pack it with tar --dereference --hard-dereference")
        else:
            yield (archive, (folder.rstrip("/") or folder) + slash + stem), field, content, offset
    if tar.has_rest:
        report.notes.append(f"{place} has bytes after an end marker that are no archive. They are skipped")


def unzipped(content: bytes, place: str) -> bytes:
    whole = io.BytesIO()
    with decoding(place), gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        while whole.write(file.read(1 << 20)):
            if whole.tell() > _LARGEST_MEMBER:
                raise ValueError(f"it decompresses to more than {_LARGEST_MEMBER} bytes")
    return whole.getvalue()


def _scan(files: IndexableFiles, report: ConversionReport, scratch: Path, columns: Sequence[str] = ()) -> Scan:
    reader = _LinkReader(files, ConvertOptions(merge=files.settings, columns=columns), report, scratch)
    if not any(part.rows for part in reader.parts):
        raise DatasetNotFoundError(f"there are no samples in {files.name}")
    images = [name for name, meanings in reader.links.items() if meanings == {"image"}]
    texts = sorted(reader.linked_texts)
    return Scan(reader, reader.parts, list(dict.fromkeys([*reader.links, *texts])), images, None, texts)


class _LinkReader(WebDatasetFormat):
    """Gives links in place of large members. It reads each tar once, and the samples again from a temporary file."""

    unit = " samples"

    def __init__(self, files: IndexableFiles, options: ConvertOptions, report: ConversionReport, scratch: Path) -> None:
        self.links: dict[str, set[str]] = {}  # What each field that has links holds.
        self.linked_texts: set[str] = set()  # Text is kept as links too where some of it is not UTF-8.
        self._spool: IO[bytes] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._spooled: list[list[tuple[int, int]]] = [[] for _ in files.paths]  # Each tar's sizes and offsets in it.
        self._turn, self._stopped = threading.Lock(), threading.Event()
        reports = [ConversionReport() for _ in files.paths]
        size = sum(stamp[0] for stamp in files.stamps())
        with report.bar("reading", size) as advance, ThreadPoolExecutor(_THREADS) as threads:
            try:
                self.parts = list(
                    threads.map(functools.partial(self._keep, files, advance), itertools.count(), reports)
                )
            finally:
                self._stopped.set()
                threads.shutdown(cancel_futures=True)
        report.notes += [note for own in reports for note in own.notes]
        self.total = sum(part.rows for part in self.parts)
        super().__init__(cast(list[Path], files.paths), options, report)  # They are only printed.

    def _keep(self, files: IndexableFiles, advance: Advance, number: int, report: ConversionReport) -> IndexedPath:
        """Writes one tar's samples to the temporary file, and returns its entry in the index."""
        name, rows = files.paths[number], 0
        path, part, _holder = files.obtain(number, self._stopped.is_set)
        with foreign_tables.reading(name), open(path, "rb") as start:
            if opener_for(start.read(10)):
                raise UsageError(
                    f"{name} is compressed, so it cannot be read in place. Run pyloader convert, or unpack it"
                )
        with decoding(name), decompressed(path, advance, part.content[0]) as file:  # A download's seal follows.
            samples = _samples_in(file, name, report, functools.partial(_linked, number))
            while not self._stopped.is_set() and (batch := _next_batch(samples)):
                rows += len(batch)
                with self._turn:
                    offset = self._spool.tell()
                    self._spooled[number].append((self._spool.write(marshal.dumps(batch)), offset))
        return part._replace(rows=rows)

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        self.links.clear()
        if surveying:  # Another survey may give fields other names.
            self.linked_texts.clear()
        try:
            yield from super().samples(advance, surveying=surveying)
        except (CorruptDataError, SchemaError) as error:
            raise type(error)(f"{error}. To open the other fields, name them in columns") from None
        if not surveying:
            self._spool.close()

    def _read(self, number: int, advance: Advance, surveying: bool) -> Iterator[TarSample]:
        for size, offset in self._spooled[number]:
            self._spool.seek(offset)
            yield from (batch := marshal.loads(self._spool.read(size)))
            advance(len(batch))

    def _names_of(self, fields: Fields) -> list[tuple[str, str]]:
        names, wanted = super()._names_of(fields), self.options.columns
        names = [
            (field, name if not wanted or any(lies_in(one, [name]) for one in wanted) else "") for field, name in names
        ]
        for field, name in names:
            if name and meaning_of(field) in _LINKED:
                self.links.setdefault(name, set()).add(meaning_of(field))
        return names

    def _decode(self, name: str, field: str, content: bytes, place: str, surveying: bool) -> Any:
        meaning = meaning_of(field)
        if meaning in _LINKED:
            return b"I" + unzipped(content[1:], place) if is_zipped(field) else content
        try:
            value = super()._decode(name, field, content, place, surveying)
        except UnicodeDecodeError as error:
            if meaning != "text":
                raise
            self.linked_texts.add(name)  # The engine raises the error when this sample's field is read.
            return "" if surveying else b"E" + os.fsencode(f"{place} is not UTF-8: {error}")
        return b"I" + value.encode() if meaning == "text" and name in self.linked_texts and not surveying else value


def _next_batch(samples: Iterator[TarSample]) -> list[TarSample]:
    """Many small samples, or a large one."""
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += sum(map(len, sample[2]), len(sample[0]))
        if size >= _BATCH_BYTES:
            break
    return batch


def _linked(number: int, field: str, content: bytes, offset: int | None) -> bytes:
    """A link in place of a member of this tar, unless Python must decode it."""
    if meaning_of(field) not in _LINKED:
        return content
    if offset is None or is_zipped(field):
        return b"I" + content  # It cannot be read from the tar in one piece, so the index holds it.
    return _MEMBER.pack(b"M", number, _core.crc32c(content), offset, len(content))
