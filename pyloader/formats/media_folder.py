"""A folder of images, videos or audio, with a subfolder for each class or with none.

Labels are numbered as by torchvision. Captions beside the files, and the columns of a metadata file, are further
fields. A folder with such a file is in Hugging Face's layout, so its images are turned as their EXIF says.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import random
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from PIL.ExifTags import Base as Exif

from pyloader.errors import CorruptDataError, DatasetNotFoundError, FormatVersionError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.base import Advance, ConversionReport, Format, Samples, decoding, stored_image
from pyloader.formats.class_folders import classes_of_splits, is_only_media
from pyloader.formats.index import Index, Indexable, IndexedPath, Scan, cached
from pyloader.formats.indexed import Indexed, open_indexed
from pyloader.formats.listing import Listing
from pyloader.formats.media_checks import check_classes, check_tree, declaring
from pyloader.formats.media_metadata import MediaMetadata, UnfitMetadata, is_hugging_faces, refuse_metadata_above
from pyloader.formats.media_tree import METADATA_NAMES, MediaTree, Subfolder, has_same_files, is_untouched, plural_of
from pyloader.formats.options import ConvertOptions, OpenOptions
from pyloader.formats.provider import KEY
from pyloader.media.audio import Audio
from pyloader.media.image import Image
from pyloader.media.image_files import open_image
from pyloader.media.video import Video
from pyloader.schema.infer import join, settle, type_of
from pyloader.schema.media import Media
from pyloader.schema.types import Struct
from pyloader.storage.remote.store import Store

_OWN_FIELDS = {"label", "txt", KEY}  # Those that need no metadata, besides that of the files.
_ORIENTATION_MARKS = (b"eXIf", b"type exif", b"adobe.xmp")  # Of the chunks of a PNG that may hold one.

_Row = tuple[str, str | None, int | None]  # The paths of a file and its caption below the root, and its label.


class MediaFolderFormat(Format):
    kind: type[Media]  # Its `type_name` is the field of the files.
    companions = ("*.[tT][xX][tT]", *METADATA_NAMES)
    reads_folders = opens_in_place = True
    takes = ("shuffle", "on_error", "classes")
    unit = " files"

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        """A metadata file that does not fit is no obstacle if `columns` asks for nothing from it."""
        options.allow(f"a folder of {plural_of(cls.kind)}", "classes")
        assert listing.folder
        root, field, wanted = listing.folder.path, cls.kind.type_name, set(options.columns or ())
        declared = options.classes is not None
        labels = _checked_classes(options.classes) if declared else classes_of_splits(root, listing.folder.other_splits)
        whole = _IndexedFolder(root, cls, _Reading(labels, declared))
        if not wanted or not wanted <= {field, *_OWN_FIELDS}:
            if listing.folder.other_splits:
                refuse_metadata_above(root, field)
            return open_indexed(whole, options)
        part = _IndexedFolder(root, cls, _Reading(labels, declared, sorted(wanted)))
        try:
            return open_indexed(part if cached(part) else whole, options)
        except UnfitMetadata as error:
            if not declared and wanted.intersection(error.columns) - {field}:
                raise
        return open_indexed(part, options)

    def prepare(self) -> None:
        self._prepare(_Reading(_checked_classes(self.options.classes), self.options.classes is not None))
        if self.options.shuffle:
            random.Random(0).shuffle(self._rows)
        if declared := self._declared_type():
            kinds = (type_of(sample) for _, sample in self.samples(lambda _: None, surveying=True))
            inferred = cast(Struct, settle(functools.reduce(join, kinds)))
            self.schema = inferred.replacing({self.tree.field: declared})

    def _declared_type(self) -> Media | None:
        """The type of the files, unless the writer is to infer it."""
        return self.kind()

    def _prepare(self, reading: _Reading, *, settles: bool = False) -> None:
        with self.report.bar("scanning", None, self.unit) as advance:
            self.tree = tree = MediaTree(str(self.paths[0]), self.kind, self.report, advance, settles=settles)
        if not any(folder.media for folder in tree.folders):
            raise DatasetNotFoundError(f"there are no {tree.plural} in {tree.root}")
        self._has_captions = any(folder.captions for folder in _folders_read(tree))
        taken = {tree.field, KEY, *["txt"] * self._has_captions}
        metadata = None if reading.only else MediaMetadata(tree, taken, self.report)
        _account_for(tree, reading, metadata)
        classes = list(reading.classes or tree.classes) if tree.has_classes else []
        self._rows = _rows_of(tree, classes)
        has_labels = metadata and "label" in metadata.columns
        if not reading.are_declared and (is_only_media(tree.classes, tree.field) or (len(classes) == 1 and has_labels)):
            self._rows, classes = [(image, caption, None) for image, caption, _ in self._rows], []
        self.total = len(self._rows)
        self._described, self._blank = (metadata.rows, metadata.columns) if metadata else ({}, {})
        if metadata and classes and has_labels:
            self._settle_labels(metadata, reading.are_declared)
        self.metadata = {"classes": {"label": classes}} if classes else None

    def _settle_labels(self, metadata: MediaMetadata, are_declared: bool) -> None:
        """Keeps the subfolders' labels, with which the metadata's must agree."""
        del metadata.columns["label"]
        for image, _, label in self._rows:
            stated = metadata.rows.get(image, {}).pop("label", None)
            if not are_declared and stated is not None and str(stated) not in (str(label), image.partition("/")[0]):
                raise UsageError(
                    f"{self.tree.root}: the metadata gives {image} the label {stated!r}, which is not its subfolder's. "
                    f"For the metadata's labels, use {metadata.call()}. For the subfolders', {declaring(self.tree)}"
                )

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        prefix = os.path.join(self.tree.root, "")
        for image, caption, label in self._rows:
            try:
                sample = {self.tree.field: b"" if surveying else self._file(image)}
                if label is not None:
                    sample["label"] = label
                if self._has_captions:
                    sample["txt"] = caption and (caption if surveying else self._caption(caption))
            except CorruptDataError as error:
                self.report.bad(error, self.options)
            else:
                yield prefix + image, sample | self._blank | self._described.get(image, {}) if self._blank else sample
            advance(1)

    def _file(self, name: str) -> Any:
        with decoding(path := self.paths[0] / name):
            return self._stored(_content_of(path))

    def _stored(self, content: bytes) -> Any:
        return content

    def _caption(self, name: str) -> Any:
        with decoding(path := self.paths[0] / name):
            return _content_of(path).decode("utf-8-sig")


class ImageFolderFormat(MediaFolderFormat):
    name, kind, suffixes, unit = "images", Image, Image.suffixes, " images"

    def _declared_type(self) -> Media | None:
        """Only a declared schema can say that images are turned, and only an inferred one knows their size."""
        are_turned = self._described and any(_is_turned(self.paths[0] / image) for image, _, _ in self._rows)
        return Image().with_upright(True) if are_turned else None

    def _stored(self, content: bytes) -> Any:
        return stored_image(content, self.options)


class VideoFolderFormat(MediaFolderFormat):
    name, kind, suffixes = "videos", Video, Video.suffixes


class AudioFolderFormat(MediaFolderFormat):
    name, kind, suffixes = "audio", Audio, Audio.suffixes


MEDIA_FOLDERS = (ImageFolderFormat, VideoFolderFormat, AudioFolderFormat)


class _Reading(NamedTuple):
    """What shapes an index, besides the files."""

    classes: Sequence[str] | None = None  # In the order of their labels, if they are not just the subfolders.
    are_declared: bool = False  # Whether the user has named them, so that they are not doubted.
    only: Sequence[str] = ()  # If any: the fields that are wanted, for which no metadata is read.


def _checked_classes(classes: Collection[str] | None) -> list[str] | None:
    if classes is None:
        return None
    if not isinstance(classes, list | tuple) or not all(isinstance(name, str) for name in classes):
        raise UsageError(f"classes must be a list of the names of subfolders, not {classes!r:.100}")
    for name, count in collections.Counter(classes).items():
        if count > 1:
            raise UsageError(f"classes has {name!r} twice")
    return list(classes)


def _account_for(tree: MediaTree, reading: _Reading, metadata: MediaMetadata | None) -> None:
    if reading.are_declared:
        check_classes(tree, reading.classes or ())
    else:
        check_tree(tree, reading.classes or list(tree.classes), metadata)


def _folders_read(tree: MediaTree) -> list[Subfolder]:
    return tree.folders[1:] if tree.has_classes else [tree.top]


def _rows_of(tree: MediaTree, classes: list[str]) -> list[_Row]:
    """In torchvision's order, however the labels are numbered."""
    labels = {name: label for label, name in enumerate(classes)}
    groups = tree.classes if classes else {"": [tree.top]}
    rows: list[_Row] = []
    for name, folders in groups.items():
        for folder in sorted(folders, key=lambda one: one.name):
            prefix, label = folder.below_root(""), labels.get(name)
            captions = {image: prefix + caption for image, caption in folder.captions.items()}
            rows += [(prefix + image, captions.get(image), label) for image in folder.media]
    return rows


def _content_of(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("it is not a regular file")
    return path.read_bytes()


def _is_turned(path: Path) -> bool:
    with contextlib.suppress(CorruptDataError), decoding(path):  # A bad image is reported when it is stored.
        content = _content_of(path)
        # Pillow decodes a whole PNG to look for its EXIF.
        if not content.startswith(b"\x89PNG") or any(mark in content for mark in _ORIENTATION_MARKS):
            return open_image(content).getexif().get(Exif.Orientation) in range(2, 9)
    return False


class _LinkReader(MediaFolderFormat):
    """Gives a link to each file and caption in place of its content."""

    def __init__(self, root: str, kind: type[Media], reading: _Reading, report: ConversionReport) -> None:
        self.kind, self._reading = kind, reading
        super().__init__([Path(root)], ConvertOptions(), report)

    def prepare(self) -> None:
        self._prepare(self._reading, settles=True)

    def scan(self) -> Scan:
        some = [self.paths[0] / image for image, _, _ in self._rows[:: 1 + self.total // 64]]
        size = sum(map(os.path.getsize, filter(os.path.isfile, some))) * self.total // len(some)
        texts = ["txt"] * self._has_captions
        return Scan(
            self, _parts_of(self.tree), [self.tree.field, *texts], ["image"] * (self.kind is Image), size, texts
        )

    def _file(self, name: str) -> bytes:
        return b"F" + os.fsencode(name)

    _caption = _file


def _parts_of(tree: MediaTree) -> list[IndexedPath]:
    in_classes = tree.has_classes and len(tree.classes) > 1
    return [folder.as_part(in_classes=in_classes) for folder in tree.folders]


class _IndexedFolder(Indexable):
    """A local folder of media. A file or a caption is read as it is when its turn comes."""

    media: type[Media]

    def __init__(self, root: str, format: type[MediaFolderFormat], reading: _Reading) -> None:
        self.name = self.place = root
        self.media = format.kind
        self.beside, self._reading = Store.local(root), reading
        self.contents = [format.name, *reading] if any(reading) else format.name

    def scan(self, report: ConversionReport, scratch: Path) -> Scan:
        with foreign_tables.reading(self.name):
            return _LinkReader(self.place, self.media, self._reading, report).scan()

    def follows_exif(self, index: Index) -> bool:
        watched = (os.path.join(part.name, name) for part in index.parts for name in part.stamp[4])
        return self.media is Image and is_hugging_faces(self.place, watched)

    def restamped(self, index: Index, *, compares: bool = True) -> list[IndexedPath] | None:
        if any(".." in part.name.split("/") or part.name.startswith("/") for part in index.parts):
            return None
        try:
            if len(index.parts[0].stamp) == 3:
                return self._listed_again(index) if compares else None
            return self._compared(index, compares)
        except (OSError, LookupError, TypeError, ValueError):  # A saved index may hold anything.
            return None

    def _compared(self, index: Index, compares: bool) -> list[IndexedPath] | None:
        in_classes, parts = index.parts[0].stamp[5], []
        for part in index.parts:
            if not is_untouched(self.place, part):
                now = compares and Subfolder(self.place, part.name, self.media, settles=True).as_part(
                    in_classes=in_classes
                )
                if not now or not has_same_files(now, part):
                    return None
                part = part._replace(stamp=now.stamp)
            parts.append(part)
        return parts

    def _listed_again(self, index: Index) -> list[IndexedPath] | None:
        """For an index of version 1, whose stamps say nothing of captions, and whose classes were never doubted."""
        tree = MediaTree(self.place, self.media, ConversionReport(), lambda _: None, settles=True)
        parts = _parts_of(tree)
        if [(part.name, part.content) for part in parts] != [(part.name, part.content) for part in index.parts]:
            return None
        if any(folder.captions or folder.metadata for folder in tree.folders):
            raise FormatVersionError("an earlier release has made it, without the captions or the metadata")
        if tree.has_classes and is_only_media(tree.classes, tree.field):
            raise FormatVersionError("an earlier release has made it, with a label for the only subfolder")
        _account_for(tree, self._reading, None)
        return [part._replace(stamp=now.stamp) for part, now in zip(index.parts, parts, strict=True)]
