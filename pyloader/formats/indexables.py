"""What can be indexed, each through the reader that also converts it: image folders, tars, and odd .npy files."""

from __future__ import annotations

import functools
import hashlib
import itertools
import marshal
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, cast

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import DatasetNotFoundError, StorageError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.conversion import Advance, Options, Report, Sample, is_stray
from pyloader.formats.image_folder import ImageFolder
from pyloader.formats.index import Index, Indexable, Part, Scan, settle
from pyloader.formats.npy import Arrays
from pyloader.formats.suffixes import IMAGE_SUFFIXES, format_of
from pyloader.formats.text_files import opener_for
from pyloader.formats.webdataset import Member, Tars, is_zipped, meaning_of, unzipped
from pyloader.storage.remote.backend import Stat
from pyloader.storage.remote.cache import DiskCache
from pyloader.storage.remote.sealed import Copy, Sealed
from pyloader.storage.remote.store import IsCancelled, Store, never

Merge = Mapping[str, Sequence[str]]
REQUESTS_AT_ONCE = 32
_MEMBER = struct.Struct("<cIIQQ")  # csrc/chunk/links.cpp reads it.


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest_of(entries: Iterable[os.DirEntry[str]]) -> list[int]:
    """Of the names in a folder that decide what it holds."""
    names = sorted(
        entry.name + "/" * entry.is_dir()
        for entry in entries
        if not is_stray(entry.name)
        and (
            entry.name.lower().endswith(IMAGE_SUFFIXES)
            or entry.is_dir()
            or format_of(entry.name) in ("parquet", "npy", "webdataset")
        )
    )
    return [len(names), int.from_bytes(hashlib.sha256(os.fsencode("\0".join(names))).digest()[:7], "little")]


class _LinkedFolder(ImageFolder):
    def __init__(self, root: Path, report: Report) -> None:
        self.parts: list[Part] = []
        self._prefix = len(os.path.join(root, ""))
        super().__init__([root], Options(), report)

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        settle(status := os.stat(folder))
        entries = super()._entries(folder)
        self.parts.append(Part(str(folder)[self._prefix :], _stamp(status), _digest_of(entries), 0))
        return entries

    def estimated_bytes(self) -> int:
        some = [path for path, _ in self._images[:: 1 + self.total // 64]]
        return sum(map(os.path.getsize, filter(os.path.isfile, some))) * self.total // len(some)

    def _image(self, path: str) -> bytes:
        return b"F" + os.fsencode(path[self._prefix :])


class Folder(Indexable):
    """Its index has the names, and a file is read as it is when its turn comes."""

    contents = "images"

    def __init__(self, root: Path) -> None:
        self.name = self.place = str(root)
        self.beside = Store.local(self.place)

    def scan(self, report: Report, scratch: Path) -> Scan:
        with foreign_tables.reading(self.name):
            source = _LinkedFolder(Path(self.place), report)
        parts = [source.parts[0]._replace(rows=source.total), *source.parts[1:]]
        return Scan(source, parts, ["image"], ["image"], source.estimated_bytes())

    def restamped(self, index: Index, *, compares: bool = True) -> list[Part] | None:
        parts = []
        for part in index.parts:
            if ".." in part.name.split("/") or "\0" in part.name:
                return None
            try:
                if _stamp(status := os.stat(folder := f"{self.place}/{part.name}")) != part.stamp:
                    settle(status)
                    if not compares or _digest_of(os.scandir(folder)) != part.content:
                        return None
            except (OSError, ValueError):
                return None
            parts.append(part._replace(stamp=_stamp(status)))
        return parts


class Files(Indexable):
    """Local ones. One whose times have changed, as by copying, is compared by its checksum."""

    def __init__(self, name: str, paths: Sequence[str], merge: Merge) -> None:
        self.name, self.paths, self._merge = name, list(paths), merge
        self.place = os.path.commonpath([os.path.dirname(path) for path in paths])
        self.beside, self.names = Store.local(self.place), [os.path.relpath(path, self.place) for path in paths]

    @property
    def contents(self) -> Any:
        return [self.names, self._merge]

    def where(self, number: int) -> str:
        return self.paths[number]

    def stamps(self) -> list[Any]:
        try:
            return [_stamp(os.stat(path)) for path in self.paths]
        except FileNotFoundError as error:
            raise DatasetNotFoundError(f"{error.filename} does not exist") from None
        except OSError as error:
            raise StorageError(f"cannot read {error.filename}: {error.strerror}") from None

    def obtain(self, number: int) -> tuple[Path, Part, object]:
        """Where it can be read, all but its rows, and what keeps it there."""
        with foreign_tables.reading(path := self.paths[number]), pa.memory_map(os.fsencode(path)) as file:
            settle(status := os.stat(path))
            content = [status.st_size, _core.crc32c(file.read_buffer())]
        return Path(path), Part(self.names[number], _stamp(status), content, 0), None

    def _is_same(self, number: int, part: Part, stamp: Any, index: Index) -> bool:
        return bool(stamp[0] == part.content[0] and self.obtain(number)[1].content == part.content)

    def restamped(self, index: Index, *, compares: bool = True) -> list[Part] | None:
        if [part.name for part in index.parts] != self.names:
            return None
        pairs = list(zip(index.parts, self.stamps(), strict=True))
        if not all(
            stamp == part.stamp or (compares and self._is_same(number, part, stamp, index))
            for number, (part, stamp) in enumerate(pairs)
        ):
            return None
        return [part._replace(stamp=stamp) for part, stamp in pairs]

    def scan(self, report: Report, scratch: Path) -> Scan:
        source = _LinkedTars(self, Options(merge=self._merge), report, scratch)
        if not any(part.rows for part in source.parts):
            raise DatasetNotFoundError(f"there are no samples in {self.name}")
        images = [name for name, meanings in source.links.items() if meanings == {"image"}]
        return Scan(source, source.parts, list(source.links), images)


class OddArrays(Files):
    """Their rows are not stored as the engine reads them, so the index is a copy."""

    def scan(self, report: Report, scratch: Path) -> Scan:
        parts = [self.obtain(number)[1] for number in range(len(self.paths))]
        source = Arrays(list(map(Path, self.paths)), Options(), report)
        report.notes = ["its rows are not plain numbers in C order, so they are copied into the machine's cache"]
        return Scan(source, [parts[0]._replace(rows=source.total), *parts[1:]], [], [])


class RemoteTars(Files):
    """Each is checked against the index whenever it is downloaded."""

    remote = True

    def __init__(self, name: str, places: Sequence[tuple[Store, str]], merge: Merge, disk: DiskCache) -> None:
        self.name, self._places, self._merge, self.disk = name, list(places), merge, disk
        self.paths = [store.where(name) for store, name in places]
        folders = zip(*(path.split("/")[:-1] for path in self.paths), strict=False)
        self.place = "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, folders))
        self.names = [path[len(self.place) + 1 :] for path in self.paths]
        self.beside = places[0][0].at(self.place if self.place.count("/") > 1 else self.paths[0].rpartition("/")[0])

    @functools.cached_property
    def stats(self) -> list[Stat]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            found = list(threads.map(lambda place: place[0].stat(place[1]), self._places))
        if unknown := [path for path, stat in zip(self.paths, found, strict=True) if stat.size is None]:
            raise StorageError(f"the server does not tell the size of {unknown[0]}")
        return found

    def stamps(self) -> list[Any]:
        return [[stat.size, stat.version or stat.modified] for stat in self.stats]

    def _is_same(self, number: int, part: Part, stamp: Any, index: Index) -> bool:
        """An index that was uploaded with its tars knows no versions of them."""
        return bool(not index.remote and stamp[0] == part.content[0])

    def copy(self, number: int, checksum: int | None, is_cancelled: IsCancelled, make_room: Any) -> tuple[Copy, object]:
        (store, name), stat = self._places[number], self.stats[number]
        advice = f"has changed since it was indexed. Run pyloader index again, or delete {self.cache}"
        size = stat.size or 0
        fetch = functools.partial(store.pieces, name, size)
        item = Sealed(store, name, stat.version or stat.modified, size, fetch, checksum, advice)
        return self.disk.obtain(item, is_cancelled, make_room)

    def obtain(self, number: int) -> tuple[Path, Part, object]:
        copy, holder = self.copy(number, None, never, bool)
        stat = self.stats[number]
        stamp, content = [stat.size, stat.version or stat.modified], [len(copy.content), copy.checksum]
        return copy.path, Part(self.names[number], stamp, content, 0), holder


class _LinkedTars(Tars):
    """Reads each tar once, and its members again from a spool."""

    unit = " tars"

    def __init__(self, files: Files, options: Options, report: Report, scratch: Path) -> None:
        self.parts: list[Part] = []
        self.links: dict[str, set[str]] = {}  # What each field that has links holds.
        self._spool: IO[bytes] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        with report.bar("reading", len(files.paths), self.unit) as advance, ThreadPoolExecutor(4) as threads:
            coming = (threads.submit(files.obtain, number) for number in range(len(files.paths)))
            ahead = list(itertools.islice(coming, 3 if files.remote else 1))
            for number in range(len(files.paths)):
                path, part, _holder = ahead.pop(0).result()
                ahead += itertools.islice(coming, 1)
                self.parts.append(part._replace(rows=self._keep(number, path, files.where(number), part, report)))
                advance(1)
        super().__init__(cast(list[Path], files.paths), options, report)  # They are only printed.

    def _keep(self, number: int, path: Path, name: str, part: Part, report: Report) -> int:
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
    def _linked(number: int, member: Member) -> tuple[Any, ...]:
        if meaning_of(member.field) in ("image", "bytes"):
            content = member.content
            inline = member.offset is None or is_zipped(member.field)
            link = (
                b"I" + content
                if inline
                else _MEMBER.pack(b"M", number, _core.crc32c(content), member.offset, len(content))
            )
            member = member._replace(content=link)
        return tuple(member)

    @property
    def total(self) -> int:
        return len(self.paths)

    def samples(self, advance: Advance, *, surveying: bool) -> Iterator[Sample]:
        self._spool.seek(0)
        self.links.clear()
        yield from super().samples(advance, surveying=surveying)
        if not surveying:
            self._spool.close()

    def _members(self, path: Path, advance: Advance, surveying: bool) -> Iterator[Member]:
        while batch := marshal.load(self._spool):
            yield from itertools.starmap(Member, batch)
        advance(1)

    def _decode(self, name: str, field: str, content: bytes, place: str, surveying: bool) -> Any:
        if (meaning := meaning_of(field)) not in ("image", "bytes"):
            return super()._decode(name, field, content, place, surveying)
        self.links.setdefault(name, set()).add(meaning)
        return b"I" + unzipped(content[1:], place) if is_zipped(field) else content
