"""Lists a folder of images, videos or audio: which files are samples, captions and metadata, and which are not."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pyloader import _core
from pyloader.errors import StorageError
from pyloader.formats.base import Advance, ConversionReport
from pyloader.formats.index import IndexedPath, settle
from pyloader.formats.indexables import stamp_of
from pyloader.formats.listing import is_stray, no_data
from pyloader.formats.patterns import has_suffix
from pyloader.media.image import Image
from pyloader.schema.media import Media, media_of_file

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# Names with these endings enter a folder's identity, as those of samples and subfolders do, so the list cannot change.
_OTHER_DATA = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".npy", ".tar", ".tgz")


class Subfolder:
    """The entries of one folder, without those of its subfolders. Each list of names is sorted."""

    def __init__(self, root: str, name: str, kind: type[Media], *, settles: bool) -> None:
        """`name` is its path below `root`. With `settles`, any later change is sure to alter its stamp."""
        self.name, self.path, self._settles = name, os.path.join(root, name), settles
        self._kind, self._stamp = kind, self._stamp_of("")
        self.media: list[str] = []  # The files of that kind.
        self.folders: list[str] = []
        self.strays: list[str] = []
        files, links = [], []
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name):
            if is_stray(entry.name):
                self.strays.append(entry.name)
            elif entry.is_dir():
                self.folders.append(entry.name)
            elif entry.name.lower().endswith(kind.suffixes):
                self.media.append(entry.name)
            else:
                files.append(entry.name)
                links += [entry.name] * entry.is_symlink()
        self.metadata = [name for name in files if name in METADATA_NAMES]
        self.captions = _captions_of(self.media, files)  # By the name of their image.
        read = {*self.metadata, *self.captions.values()}
        self.others = [name for name in files if name not in read]
        # A link may come to lead to a folder, or nowhere, while this one is unchanged. An image's own files are spared.
        stems = set(map(_stem, self.media)) if links else ()
        watched = [*self.metadata, *(name for name in links if name not in read and _stem(name) not in stems)]
        self._watched = {name: self._stamp_of(name) for name in watched}

    def _stamp_of(self, name: str) -> list[int]:
        status = os.stat(os.path.join(self.path, name))
        if self._settles:
            settle(status)
        return stamp_of(status)

    def below_root(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name

    @property
    def unread_data(self) -> list[str]:
        """Beside videos or audio, the selection has already accounted for other media."""
        return [name for name in self.others if not no_data(name) and (self._kind is Image or not media_of_file(name))]

    def as_part(self, *, in_classes: bool) -> IndexedPath:
        """Its entry in an index, with no rows.

        The content, from which the dataset's identity follows, covers its media and subfolders. All else that bears
        on what is read is in the stamp: the folder's own stamp, a digest of the rest, the stamps of some files, and
        `in_classes`, which says that the tree has several class folders, so that other files do not matter.
        """
        names = [*self.media, *(f"{name}/" for name in self.folders)]
        names += [name for name in (*self.others, *self.metadata) if has_suffix(name, _OTHER_DATA)]
        rest = [*self.captions.values(), *([] if in_classes else self.unread_data)]
        for name in self.metadata:
            with open(os.path.join(self.path, name), "rb") as file:
                rest.append(f"{name}/{_core.crc32c(file.read())}")
        stamp = [*self._stamp, _digest(rest), self._watched, in_classes]
        return IndexedPath(self.name, stamp, [len(names), _digest(names)], 0)


def is_untouched(root: str, part: IndexedPath) -> bool:
    """Whether the stamps alone show that a folder is as it was when `as_part` gave this."""
    watched: dict[str, Any] = {"": part.stamp[:3], **part.stamp[4]}
    return all(stamp_of(os.stat(os.path.join(root, part.name, name))) == stamp for name, stamp in watched.items())


def has_same_files(part: IndexedPath, other: IndexedPath) -> bool:
    return bool(part.content == other.content and part.stamp[3] == other.stamp[3])


class MediaTree:
    """All the folders of a folder of media of one kind."""

    def __init__(
        self, root: str, kind: type[Media], report: ConversionReport, advance: Advance, *, settles: bool
    ) -> None:
        self.root, self._report, self._advance, self._settles = root, report, advance, settles
        self.kind, self.field, self.plural = kind, kind.type_name, plural_of(kind)
        self.top = self._list("")
        above = {os.path.realpath(root)}
        self.classes = {name: list(self._walk(name, above)) for name in self.top.folders}  # Each with all below it.

    @property
    def folders(self) -> list[Subfolder]:
        return [self.top, *(folder for folders in self.classes.values() for folder in folders)]

    @property
    def has_classes(self) -> bool:
        return any(folder.media for folder in self.folders[1:])

    def _list(self, name: str) -> Subfolder:
        try:
            folder = Subfolder(self.root, name, self.kind, settles=self._settles)
        except OSError as error:
            is_broken = isinstance(error, FileNotFoundError) and os.path.islink(error.filename)
            reason = "it is a link that leads nowhere. Mend or remove it" if is_broken else error.strerror
            raise StorageError(f"cannot read {error.filename}: {reason}") from None
        for stray in sorted(folder.strays + folder.others):
            self._report.skip("stray file", os.path.join(folder.path, stray))
        self._advance(len(folder.media))
        return folder

    def _walk(self, name: str, above: set[str]) -> Iterator[Subfolder]:
        path = os.path.join(self.root, name)
        real = os.path.realpath(path)
        if real in above:
            self._report.skip("looping link", path)
            return
        yield (folder := self._list(name))
        for inner in folder.folders:
            yield from self._walk(folder.below_root(inner), above | {real})


def plural_of(kind: type[Media]) -> str:
    """What messages call its files."""
    return "audio files" if kind.type_name == "audio" else f"{kind.type_name}s"


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _captions_of(images: list[str], files: list[str]) -> dict[str, str]:
    """The caption of 0.jpg is 0.txt, or else 0.jpg.txt."""
    texts = {_stem(name): name for name in files if name.lower().endswith(".txt")}
    found = ((image, texts.get(_stem(image)) or texts.get(image)) for image in (images if texts else ()))
    return {image: caption for image, caption in found if caption}


def _digest(names: Iterable[str]) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode("\0".join(sorted(names)))).digest()[:7], "little")
