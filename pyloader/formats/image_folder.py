"""A folder of images, with a subfolder for each class. Labels are numbered as torchvision's ImageFolder does."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats.conversion import Advance, Options, Report, Sample, SampleSource, decoding, is_stray, stored_image
from pyloader.formats.suffixes import IMAGE_SUFFIXES, SPLIT


class ImageFolder(SampleSource):
    takes = ("shuffle", "on_error")
    unit = " images"

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        (root,) = paths
        with report.bar("scanning", None, self.unit) as self._advance:
            self._find(root)
        if options.shuffle:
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
            elif not is_stray(entry.name) and entry.name.lower().endswith(IMAGE_SUFFIXES):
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

    @property
    def total(self) -> int:
        return len(self._images)

    def samples(self, advance: Advance, *, surveying: bool) -> Iterator[Sample]:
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
