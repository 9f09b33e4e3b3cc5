"""What the readers of all formats share."""

from __future__ import annotations

import abc
import collections
import contextlib
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pyloader._util.progress import progress_bar
from pyloader.errors import CorruptDataError, PyloaderError, SchemaError
from pyloader.formats.json_shapes import Shapes
from pyloader.schema.images import open_image
from pyloader.storage.writer import Writer

Sample = tuple[str, Any]  # Where it comes from, and its value.
Advance = Callable[[int], object]


@dataclass(frozen=True)
class Options:
    """Each is a flag of `pyloader convert`."""

    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    decimal: str | None = None
    no_quotes: bool = False
    missing: Collection[str] = ()
    text: Collection[str] = ()
    columns: Collection[str] = ()
    records: str | None = None
    allow_pickle: bool = False
    shuffle: bool = False
    on_error: str | None = None
    merge: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass
class Report:
    """What the user should know of a conversion that succeeded."""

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

    def bad(self, error: PyloaderError, options: Options, *, counts: bool = True) -> None:
        """For a sample that cannot be read or stored. It is left out if this returns."""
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


class Source(abc.ABC):
    """Its constructor reads what it must to know the schema, and refuses what it can before anything is written."""

    takes: ClassVar[tuple[str, ...]] = ()  # The options that apply.
    schema: Any = None  # None to leave it to the writer.
    metadata: dict[str, Any] | None = None

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        self.paths, self.options, self.report = paths, options, report

    @property
    def total_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @abc.abstractmethod
    def write(self, writer: Writer) -> None: ...

    def unpickle(self, data: bytes, what: str) -> Any:
        self.require_pickle(what)
        return pickle.loads(data)

    def require_pickle(self, what: str) -> None:
        if not self.options.allow_pickle:
            raise SchemaError(
                f"{what} is pickled, and reading a pickle runs code. If you trust it, convert it with --allow-pickle"
            )


class SampleSource(Source):
    """A format that is read a sample at a time."""

    shapes: Shapes | None = None
    unit = "B"

    @property
    def total(self) -> int:
        return self.total_bytes

    @abc.abstractmethod
    def samples(self, advance: Advance, *, surveying: bool) -> Iterable[Sample]:
        """When `surveying`, only the values that came from JSON need be real."""

    def survey(self) -> Shapes:
        """Finds the keys that some samples lack, so that they can be filled in."""
        self.shapes = Shapes(self.options.text)
        while True:
            with self.report.bar("scanning", self.total, self.unit) as advance:
                if self.shapes.survey(self.samples(advance, surveying=True)):
                    self.report.notes += self.shapes.notes
                    return self.shapes

    def finished(self, sample: Any) -> Any:
        """For the sample that `samples` has just given."""
        return self.shapes.fill(sample) if self.shapes else sample

    def write(self, writer: Writer) -> None:
        with self.report.bar("writing", self.total, self.unit) as advance:
            for place, sample in self.samples(advance, surveying=False):
                try:
                    writer.write(self.finished(sample))
                except SchemaError as error:
                    self.report.bad(SchemaError(f"{place}: {error}"), self.options)


@contextlib.contextmanager
def decoding(place: object) -> Iterator[None]:
    """Other libraries' decoders raise many kinds of error."""
    try:
        yield
    except (PyloaderError, MemoryError):
        raise
    except Exception as error:
        raise CorruptDataError(f"{place} cannot be read: {str(error) or type(error).__name__}") from None


def stored_image(content: bytes, options: Options) -> Any:
    """Not decoded, so the writer stores the file's own bytes."""
    if options.on_error == "skip":
        open_image(content).load()
    return open_image(content)


def is_stray(name: str) -> bool:
    """Left by an operating system or an editor."""
    return name.startswith(".") or name.endswith("~") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")
