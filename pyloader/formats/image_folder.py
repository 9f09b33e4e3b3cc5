"""A folder of images, with a subfolder for each class. Labels are numbered as torchvision's ImageFolder does."""

from __future__ import annotations

import hashlib
import os
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats import foreign_tables, indexables
from pyloader.formats.base import Advance, ConversionReport, Evidence, Format, Samples, decoding, stored_image
from pyloader.formats.index import Index, Indexable, IndexedPath, Scan, cached, settle
from pyloader.formats.indexed import Indexed, open_indexed
from pyloader.formats.listing import Entry, Folder, Listing, is_stray
from pyloader.formats.options import ConvertOptions, OpenOptions
from pyloader.formats.patterns import has_suffix
from pyloader.formats.splits import SPLIT
from pyloader.media.image import Image
from pyloader.storage.remote.store import Store

# Other data, whose arrival makes an index stale. These names enter a folder's identity, so the list cannot change.
_OTHER_DATA = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".npy", ".tar", ".tgz")


class ImageFolderFormat(Format):
    name = "images"
    suffixes = Image.suffixes
    reads_folders = opens_in_place = True
    takes = ("shuffle", "on_error")
    unit = " images"

    @classmethod
    def claim(cls, listing: Listing, evidence: Evidence) -> Listing | None:
        # The name of a class may start with an underscore, which otherwise hides a folder.
        entries = {Evidence.NAMES: listing.visible, Evidence.WEAK_NAMES: listing.entries}.get(evidence, ())
        return listing.whole_folder() if not listing.is_remote and any(map(_has_images, entries)) else None

    @classmethod
    def open_without_listing(cls, folder: Folder, options: OpenOptions) -> Indexed | None:
        if folder.store or options.indexes_anew or options.partitioning:
            return None
        images = _IndexedImages(folder.path)
        if not (index := cached(images)):
            return None
        options.allow("an image folder", "columns")
        return Indexed(images, index, options.only_columns)

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        options.allow("an image folder", "columns")
        return open_indexed(_IndexedImages(listing.paths[0]), options)

    def prepare(self) -> None:
        (root,) = self.paths
        with self.report.bar("scanning", None, self.unit) as self._advance:
            self._find(root)
        self.total = len(self._images)
        if self.options.shuffle:
            random.Random(0).shuffle(self._images)

    def _find(self, root: Path) -> None:
        loose, classes = self._list(root)
        self._images: list[tuple[str, int | None]] = []
        if classes and all(SPLIT.fullmatch(folder.name.lower()) for folder in classes):
            raise UsageError(f"{root} holds splits, and not classes. Take each by itself, as in {classes[0]}")
        for label, folder in enumerate(classes):
            found = self._walk(folder, {os.path.realpath(root)})
            self._images += [(path, label) for _, paths in sorted(found) for path in paths]
        if self._images:
            self.metadata = {"classes": {"label": [folder.name for folder in classes]}}
            for path in loose:
                self.report.skip("unclassed image", path)
        else:
            self._images = [(path, None) for path in loose]
        if not self._images:
            raise DatasetNotFoundError(f"there are no images in {root}")

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)

    def _list(self, folder: Path) -> tuple[list[str], list[Path]]:
        images, folders = [], []
        for entry in self._entries(folder):
            if not is_stray(entry.name) and entry.is_dir():
                folders.append(Path(entry.path))
            elif not is_stray(entry.name) and entry.name.lower().endswith(Image.suffixes):
                images.append(entry.path)
            else:
                self.report.skip("stray file", entry.path)
        self._advance(len(images))
        return images, folders

    def _walk(self, folder: Path, above: set[str]) -> Iterator[tuple[str, list[str]]]:
        if (real := os.path.realpath(folder)) in above:
            self.report.skip("looping link", folder)
            return
        images, folders = self._list(folder)
        yield str(folder), images
        for inner in folders:
            yield from self._walk(inner, above | {real})

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for path, label in self._images:
            try:
                image = self._image(path)
            except CorruptDataError as error:
                self.report.bad(error, self.options)
            else:
                yield path, {"image": image} if label is None else {"image": image, "label": label}
            advance(1)

    def _image(self, path: str) -> Any:
        with decoding(path):
            if not os.path.isfile(path):
                raise ValueError("it is not a regular file")
            return stored_image(Path(path).read_bytes(), self.options)


class _LinkReader(ImageFolderFormat):
    """Gives a link to each image in place of its bytes, and notes the state of each subfolder."""

    def __init__(self, root: Path, report: ConversionReport) -> None:
        self.parts: list[IndexedPath] = []
        self._prefix = len(os.path.join(root, ""))
        super().__init__([root], ConvertOptions(), report)

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        status = os.stat(folder)
        settle(status)
        entries = super()._entries(folder)
        name = str(folder)[self._prefix :]
        self.parts.append(IndexedPath(name, indexables.stamp_of(status), _IndexedImages.digest_of(entries), 0))
        return entries

    def estimated_bytes(self) -> int:
        some = [path for path, _ in self._images[:: 1 + self.total // 64]]
        return sum(map(os.path.getsize, filter(os.path.isfile, some))) * self.total // len(some)

    def _image(self, path: str) -> bytes:
        return b"F" + os.fsencode(path[self._prefix :])


class _IndexedImages(Indexable):
    """A local folder of images. A file is read as it is when its turn comes."""

    contents = "images"
    is_folder = True

    def __init__(self, root: str) -> None:
        self.name = self.place = root
        self.beside = Store.local(root)

    @staticmethod
    def digest_of(entries: Iterable[os.DirEntry[str]]) -> list[int]:
        """A digest of those names in one subfolder that decide what it holds."""
        names = sorted(
            entry.name + "/" * entry.is_dir()
            for entry in entries
            if not is_stray(entry.name)
            and (entry.name.lower().endswith(Image.suffixes) or entry.is_dir() or has_suffix(entry.name, _OTHER_DATA))
        )
        return [len(names), int.from_bytes(hashlib.sha256(os.fsencode("\0".join(names))).digest()[:7], "little")]

    def restamped(self, index: Index, *, compares: bool = True) -> list[IndexedPath] | None:
        parts = []
        for part in index.parts:
            if ".." in part.name.split("/") or "\0" in part.name:
                return None
            folder = f"{self.place}/{part.name}"
            try:
                status = os.stat(folder)
                if indexables.stamp_of(status) != part.stamp:
                    settle(status)
                    if not compares or self.digest_of(os.scandir(folder)) != part.content:
                        return None
            except (OSError, ValueError):
                return None
            parts.append(part._replace(stamp=indexables.stamp_of(status)))
        return parts

    def scan(self, report: ConversionReport, scratch: Path) -> Scan:
        with foreign_tables.reading(self.name):
            reader = _LinkReader(Path(self.place), report)
        parts = [reader.parts[0]._replace(rows=reader.total), *reader.parts[1:]]
        return Scan(reader, parts, ["image"], ["image"], reader.estimated_bytes())


def _has_images(entry: Entry) -> bool:
    """Whether this is an image, or a folder with one below it. It stops at the first."""
    names = (name for _, _, files in os.walk(entry.path) for name in files) if entry.is_folder else [entry.name]
    return not is_stray(entry.name) and any(name.lower().endswith(Image.suffixes) for name in names)
