"""The base class of all file formats, and what they share to read samples."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pyloader._util.arrow import pa
from pyloader._util.progress import progress_bar
from pyloader.errors import CorruptDataError, PyloaderError, SchemaError
from pyloader.formats.json_shapes import JsonShapes, Shape
from pyloader.formats.listing import Folder, Listing
from pyloader.formats.options import ConvertOptions, OpenOptions
from pyloader.formats.provider import ChunkProvider
from pyloader.media.image_files import open_image
from pyloader.storage.writer import Writer

Samples = Iterator[tuple[str, Any]]  # For each: where it comes from, as errors say it, and its value.
Advance = Callable[[int], object]  # Moves a progress bar on.


@dataclass
class ConversionReport:
    """Shows the progress of a conversion, and collects what the user should know if it succeeds."""

    progress: bool = True
    title: str = ""  # For all its bars.
    delay: float = 0  # The seconds before a bar shows.
    notes: list[str] = field(default_factory=list)
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)
    _first_skipped: dict[str, str] = field(default_factory=dict)

    def skip(self, what: str, example: object) -> None:
        self.skipped[what] += 1
        self._first_skipped.setdefault(what, str(example))

    def lines(self) -> list[str]:
        counted = [
            f"skipped {count} {what}{'s, the first being' if count > 1 else ':'} {self._first_skipped[what]}"
            for what, count in self.skipped.items()
        ]
        return [*dict.fromkeys(self.notes), *counted]

    def bad(self, error: PyloaderError, options: ConvertOptions, *, counts: bool = True) -> None:
        """Raises the error of a sample that cannot be read or stored, unless such samples are to be skipped."""
        if options.on_error != "skip":
            raise error from None
        if counts:
            self.skip("bad sample", error)

    @contextlib.contextmanager
    def bar(self, title: str, total: int | None, unit: str = "B") -> Iterator[Advance]:
        with progress_bar(
            total, unit, shown=self.progress, desc=self.title or title, unit_scale=True, delay=self.delay
        ) as bar:
            yield bar.update


class Format:
    """A file format. To add one, subclass this in a module of its own, and list it in `registry.FORMATS`.

    The class claims files, and may `open` them in place. An instance reads their `samples`, to convert or index them.
    """

    name: ClassVar[str]  # As `pyloader convert --format` takes it.
    suffixes: ClassVar[tuple[str, ...]] = ()
    weak_suffixes: ClassVar[tuple[str, ...]] = ()
    url_suffixes: ClassVar[tuple[str, ...]] = ()  # Those of the files that it also opens at a URL.
    reads_folders: ClassVar[bool] = False  # Whether it takes whole folders, and never files that the user names.
    companions: ClassVar[tuple[str, ...]] = ()  # Patterns for the files that it reads beside those with its suffixes.
    has_columns: ClassVar[bool] = True  # Whether its files are tables, which take partitions and may name other files.
    opens_in_place: ClassVar[bool] = False
    converts: ClassVar[bool] = True
    takes: ClassVar[tuple[str, ...]] = ()  # The options of a conversion that apply.
    unit: ClassVar[str] = "B"  # Of its progress.
    schema: Any = None  # None leaves it to the writer.
    metadata: dict[str, Any] | None = None
    shape: Shape | None = None

    @classmethod
    def claim_folder(cls, listing: Listing) -> Listing | None:
        """What to read of a local folder that has an index of this format. Its other files are then ignored."""
        return None

    @classmethod
    def open_without_listing(cls, folder: Folder, options: OpenOptions) -> ChunkProvider | None:
        """Opens a folder that it recognises at once. A listing may be long, and a web server has none."""
        return None

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> ChunkProvider:
        """Reads in place what it has claimed, or the files that the user has named."""
        raise NotImplementedError

    def __init__(self, paths: list[Path], options: ConvertOptions, report: ConversionReport) -> None:
        self.paths, self.options, self.report = paths, options, report
        self.prepare()

    def prepare(self) -> None:
        """Reads what it must to know the schema, and refuses what it can before anything is written."""

    @functools.cached_property
    def total(self) -> int:
        """How far `samples` will advance. A format whose `unit` is not bytes sets it in `prepare`."""
        return sum(path.stat().st_size for path in self.paths)

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        """All samples in order, singly or in record batches. When `surveying`, only values from JSON need be real."""
        raise NotImplementedError

    def survey(self) -> Shape:
        """Reads all samples to find the keys that some lack, so that `write` can fill them in."""
        shapes = self.shapes = JsonShapes(self.options.text)
        while True:
            with self.report.bar("scanning", self.total, self.unit) as advance:
                if shapes.survey(self.samples(advance, surveying=True)):
                    self.report.notes += shapes.notes
                    self.shape = shapes.root
                    return self.shape

    def completed(self, sample: Any) -> Any:
        """The sample that `samples` has just given, as it is to be stored."""
        return self.shape.fill(sample) if self.shape else sample

    def singly(self) -> Samples | None:
        """The samples of the record batch that `samples` has just given, for when some do not fit, as in an append."""
        return None

    def write(self, writer: Writer) -> None:
        with self.report.bar("writing", self.total, self.unit) as advance:
            self._write(writer, self.samples(advance, surveying=False))

    def _write(self, writer: Writer, samples: Samples) -> None:
        for place, sample in samples:
            is_batch = isinstance(sample, pa.RecordBatch)
            try:
                if is_batch:
                    writer.write_batch(sample)
                else:
                    writer.write(self.completed(sample))
            except SchemaError as error:
                if not is_batch:
                    self.report.bad(SchemaError(f"{place}: {error}"), self.options)
                elif singles := self.singly():
                    self._write(writer, singles)
                else:
                    raise SchemaError(f"{place}: {error}") from None

    def require_pickle(self, what: str) -> None:
        if not self.options.allow_pickle:
            raise SchemaError(
                f"{what} is pickled, and reading a pickle runs code. If you trust it, convert it with --allow-pickle"
            )


@contextlib.contextmanager
def decoding(place: object) -> Iterator[None]:
    """Turns any error of another library's decoder into a `CorruptDataError` that names the place."""
    try:
        yield
    except (PyloaderError, MemoryError):
        raise
    except Exception as error:
        raise CorruptDataError(f"{place} cannot be read: {str(error) or type(error).__name__}") from None


def stored_image(content: bytes, options: ConvertOptions) -> Any:
    """An image that is not decoded, so that the writer stores the file's own bytes."""
    if options.on_error == "skip":
        open_image(content).load()
    return open_image(content)
