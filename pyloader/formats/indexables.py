"""Files that have an index, local or at a URL. Each kind can tell whether its index is stale."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader.errors import DatasetNotFoundError, StorageError
from pyloader.formats import foreign_tables
from pyloader.formats.base import ConversionReport
from pyloader.formats.chunk_files import cache_for
from pyloader.formats.index import Index, Indexable, IndexedPath, Scan, settle
from pyloader.formats.listing import REQUESTS_AT_ONCE, Listing
from pyloader.formats.options import OpenOptions
from pyloader.storage.cancellation import IsCancelled, never
from pyloader.storage.manifest import digest
from pyloader.storage.ranges import RangedTar
from pyloader.storage.remote.backend import Stat
from pyloader.storage.remote.downloads import SEAL_BYTES, Copy, Sealed
from pyloader.storage.remote.ranged_file import RemoteFile
from pyloader.storage.remote.store import Store

# A format's own `Indexable.scan`. It must be picklable.
Scanner = Callable[["IndexableFiles", ConversionReport, Path], Scan]
_UNCHECKED = "unchecked"  # It ends the stamp of a file at a URL whose content was never compared with the index.
_ALWAYS_COMPARED = 64 << 20  # Up to so many bytes at a URL are downloaded again sooner than trusted by their times.


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class IndexableFiles(Indexable):
    """Local files. One whose times have changed, as by copying, is compared by its checksum."""

    key_field: str | None = None  # The field whose values name the rows, if the format has one.

    def __init__(self, listing: Listing, settings: Mapping[str, Any], scan: Scanner) -> None:
        """`settings` are the options that shape the index, so each choice of them has an index of its own."""
        self.name, self.paths, self.settings, self._scan = listing.name, listing.paths, settings, scan
        self.place, self.names, self.beside = self._locate()
        self.contents = [self.names, settings]

    def _locate(self) -> tuple[str, list[str], Store]:
        """The folder that holds all the files, their names below it, and where a saved index lies."""
        place = os.path.commonpath([os.path.dirname(path) for path in self.paths])
        return place, [os.path.relpath(path, place) for path in self.paths], Store.local(place)

    def scan(self, report: ConversionReport, scratch: Path) -> Scan:
        return self._scan(self, report, scratch)

    def scanned_by(self, scan: Scanner, label: Any) -> IndexableFiles:
        """The same files with another index, which the JSON value `label` tells apart."""
        other = copy.copy(self)
        other.contents, other._scan = [*self.contents, label], scan
        return other

    def stamps(self) -> list[Any]:
        try:
            return [stamp_of(os.stat(path)) for path in self.paths]
        except FileNotFoundError as error:
            raise DatasetNotFoundError(f"{error.filename} does not exist") from None
        except OSError as error:
            raise StorageError(f"cannot read {error.filename}: {error.strerror}") from None

    def obtain(self, number: int, is_cancelled: IsCancelled = never) -> tuple[Path, IndexedPath, object]:
        """A local path to read a file from, its entry in the index with no rows yet, and what keeps it there."""
        with foreign_tables.reading(path := self.paths[number]):
            settle(status := os.stat(path))
            content = [status.st_size, foreign_tables.checksum_of(path)]
        return Path(path), IndexedPath(self.names[number], stamp_of(status), content, 0), None

    def _is_same(self, number: int, part: IndexedPath, stamp: Any) -> bool:
        return bool(stamp[0] == part.content[0] and self.obtain(number)[1].content == part.content)

    def restamped(self, index: Index, *, compares: bool = True) -> list[IndexedPath] | None:
        if [part.name for part in index.parts] != self.names:
            return None
        pairs = list(zip(index.parts, self.stamps(), strict=True))
        if not all(
            stamp == part.stamp or (compares and self._is_same(number, part, stamp))
            for number, (part, stamp) in enumerate(pairs)
        ):
            return None
        return [part._replace(stamp=stamp) for part, stamp in pairs]


class CopiedFiles(IndexableFiles):
    """Local files whose index is a copy of their rows, and has no links into them."""


class RemoteFiles(IndexableFiles):
    """Files at a URL. Each is checked against the index whenever it is downloaded."""

    remote = True

    def __init__(self, listing: Listing, settings: Mapping[str, Any], scan: Scanner, options: OpenOptions) -> None:
        self._places = listing.in_stores()
        super().__init__(listing, settings, scan)
        sizes = [(stat.size or 0) + SEAL_BYTES for stat in self.stats]
        self.disk = cache_for(sizes, options)
        trusts_times = sum(sizes) > _ALWAYS_COMPARED
        unknown = uuid.uuid4().hex  # No earlier copy or index has this version, so the content decides.
        self._versions = [stat.version or (trusts_times and stat.modified) or unknown for stat in self.stats]

    @property
    def key(self) -> str:
        """URLs that differ in their queries, or that have been redirected elsewhere, do not share an index."""
        selectors = [store.address.selector for store, _ in self._places]
        choices = [*selectors, *(stat.redirect for stat in self.stats)]
        return digest([super().key, choices])[:32] if any(choices) else super().key

    def _locate(self) -> tuple[str, list[str], Store]:
        folders = zip(*(path.split("/")[:-1] for path in self.paths), strict=False)
        place = "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, folders))
        beside = self._places[0][0].at(place if place.count("/") > 1 else self.paths[0].rpartition("/")[0])
        return place, [path[len(place) + 1 :] for path in self.paths], beside

    @functools.cached_property
    def stats(self) -> list[Stat]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            found = list(threads.map(lambda place: place[0].stat(place[1]), self._places))
        if unknown := [path for path, stat in zip(self.paths, found, strict=True) if stat.size is None]:
            raise StorageError(f"the server does not tell the size of {unknown[0]}")
        return found

    def stamps(self) -> list[Any]:
        return [[stat.size, version] for stat, version in zip(self.stats, self._versions, strict=True)]

    def restamped(self, index: Index, *, compares: bool = True) -> list[IndexedPath] | None:
        """An index that was uploaded with its files knows no versions of them. It goes by their sizes, and says so."""
        if index.remote and self.vouches_for(index):
            return super().restamped(index, compares=compares)
        if [part.name for part in index.parts] != self.names or not (index.remote or compares):
            return None
        pairs = list(zip(index.parts, self.stamps(), strict=True))
        if index.remote:
            return index.parts if all(part.stamp == [*stamp, _UNCHECKED] for part, stamp in pairs) else None
        if any(stamp[0] != part.content[0] for part, stamp in pairs):
            return None
        return [part._replace(stamp=[*stamp, _UNCHECKED]) for part, stamp in pairs]

    def vouches_for(self, index: Index) -> bool:
        """Whether a current index was made from these very files. If not, only downloading them can tell."""
        return all(len(part.stamp) == 2 for part in index.parts)

    def _download(self, number: int, checksum: int | None) -> Sealed:
        (store, name), stat = self._places[number], self.stats[number]
        advice = f"has changed since it was indexed. Run pyloader index again, or delete {self.cache}"
        size = stat.size or 0
        fetch = functools.partial(store.pieces, name, size)
        return Sealed(store, name, self._versions[number] + stat.redirect, size, fetch, checksum, advice)

    def copy(self, number: int, checksum: int | None, is_cancelled: IsCancelled) -> tuple[Copy, object]:
        return self.disk.obtain(self._download(number, checksum), is_cancelled)

    def forget_damage(self) -> None:
        for store, _ in self._places:
            store.damage.clear()

    def open_tar(self, number: int, checksum: int, members: NDArray[np.uint64]) -> RangedTar:
        """One file, to be read in ranges. It makes no request."""
        whole = self._download(number, checksum)
        advice = f"If it has changed since it was indexed, run pyloader index again, or delete {self.cache}"
        return RangedTar(RemoteFile(whole.store, whole.name, whole.content_bytes, self.disk, whole, advice), members)

    def obtain(self, number: int, is_cancelled: IsCancelled = never) -> tuple[Path, IndexedPath, object]:
        found, holder = self.copy(number, None, is_cancelled)
        stamp, content = [self.stats[number].size, self._versions[number]], [len(found.content), found.checksum]
        return found.path, IndexedPath(self.names[number], stamp, content, 0), holder
