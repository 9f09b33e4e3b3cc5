"""JSON Lines, and files that are one JSON array of objects."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyloader._util.arrow import pa
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError, SchemaError
from pyloader.formats.base import Advance, Format, Samples
from pyloader.formats.indexed import Indexed
from pyloader.formats.json_shapes import Shape
from pyloader.formats.json_text import DECODER, SPELLING_DECODER, Document, is_one_array, parse_json
from pyloader.formats.listing import Listing
from pyloader.formats.options import OpenOptions
from pyloader.formats.partitions import Partitions
from pyloader.formats.text_files import TextFile, fits, lines_in
from pyloader.formats.text_tables import open_text
from pyloader.schema.arrow import arrow_type, to_batch
from pyloader.schema.layout import lay_out

REMARKS = ("//", "#", "```")  # What a line that is no sample may start with.
MARGIN = "\ufeff\x1a\x1e \t\r\n"  # What may stand around a line's value.
_OBJECT_LINES = r"(?:\{[^\r\n]*\}(?:\r?\n|$))*"
_MINUS_ZERO = r"(?s).*[:,\[]\s*-0\s*[,\]}].*"  # Among floats, Arrow keeps its sign and Python does not.


class JsonLinesFormat(Format):
    name = "jsonl"
    suffixes = url_suffixes = (".jsonl", ".ndjson")
    weak_suffixes = (".json",)
    opens_in_place = True
    takes = ("encoding", "text", "records", "on_error")

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> Indexed:
        return open_text(cls, listing, options)

    def prepare(self) -> None:
        self._files = [TextFile(path, self.options.encoding, self.report) for path in self.paths]
        self._path = self.paths[0]  # Of the latest sample.
        self._block = range(0), ""  # The lines of the latest record batch: their numbers and their text.
        self._decoder = SPELLING_DECODER if self.options.text else DECODER
        self._keys: dict[Path, set[str]] = {path: set() for path in self.paths}
        self._own_type = self.survey().type()
        keyed = [path for path, keys in self._keys.items() if keys]
        if apart := [path for path in keyed if self._keys[path].isdisjoint(self._keys[keyed[0]])]:
            raise SchemaError(f"{keyed[0]} and {apart[0]} have no key in common, so they are not one table. Name one")
        self._partitions = Partitions(self.paths, self._own_type, self.report.notes)
        self.schema = self._partitions.type

    def completed(self, sample: Any) -> Any:
        return self._partitions.extend_sample(super().completed(sample), self._path)

    def singly(self) -> Samples:
        return self._lines(*self._block, surveying=False)

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for file in self._files:
            self._path = file.path
            is_document = self.options.records or is_one_array(file)
            keys, count, value = self._keys[file.path], 0, None
            for place, value in self._items(file, advance) if is_document else self._blocks(file, advance, surveying):
                count += 1
                if surveying and isinstance(value, pa.RecordBatch):  # It tells the survey nothing new.
                    keys.update(name for name in value.column_names if value[name].null_count < len(value))
                    continue
                if surveying and isinstance(value, dict):
                    keys.update(value)
                yield place, value
            if count == 1 and isinstance(value, dict) and not is_document:
                self._check_only_sample(value)

    def _check_only_sample(self, sample: dict[str, Any]) -> None:
        is_lone_document = len(self.paths) == 1 and ".json" in self._path.suffixes
        has_row_numbers = all(isinstance(column, dict) and "0" in column for column in sample.values())
        if (is_lone_document or has_row_numbers) and _is_data_frame(sample):
            raise CorruptDataError(
                f"{self._path} is one object, like a table from pandas' to_json, and would be one sample. Read it "
                'with pandas.read_json, and save it with to_json("rows.jsonl", orient="records", lines=True)'
            )
        for key in [key for key, member in sample.items() if _are_records(member)][:1]:
            self.report.notes.append(
                f"{self._path} is one sample. If its {key!r} holds the samples, pass --records {key}"
            )

    def _items(self, file: TextFile, advance: Advance) -> Samples:
        with file.opened(advance) as text:
            document = Document(text, file.path, self._decoder)
            yield from document.records(self.options.records) if self.options.records else document.array()

    def _blocks(self, file: TextFile, advance: Advance, surveying: bool) -> Samples:
        """A record batch for each block that has the shape seen so far, and the single samples of the others."""
        for numbers, text in file.blocks(advance):
            rows = _parsed_by_arrow(text, len(numbers), self.shapes.root)
            if rows is None:
                yield from self._lines(numbers, text, surveying)
            elif surveying:
                yield str(file.path), pa.RecordBatch.from_struct_array(rows)
            else:
                self._block = numbers, text
                own = pa.RecordBatch.from_struct_array(rows.cast(arrow_type(lay_out(self._own_type))))
                whole = self._partitions.extend_table(own, str(file.path))
                yield str(file.path), to_batch(whole.to_struct_array(), self.schema)

    def _lines(self, numbers: range, text: str, surveying: bool) -> Samples:
        for number, line in enumerate(lines_in(text), numbers.start):
            place, line = f"{self._path}, line {number}", line.strip(MARGIN)
            if line.startswith(REMARKS):
                if not surveying:
                    self.report.skip("comment", place)
            elif line == "{":
                raise CorruptDataError(
                    f"{place}: this is not one whole JSON value. If a key of this object holds the samples, pass "
                    "--records KEY"
                )
            elif line:
                try:
                    value = parse_json(line.removesuffix(","), place, self._decoder)
                except CorruptDataError as error:
                    self.report.bad(error, self.options, counts=not surveying)
                else:
                    yield place, value


def _parsed_by_arrow(text: str, lines: int, shape: Shape) -> pa.StructArray | None:
    """The objects on these lines, if they have this shape and Arrow reads them as Python does."""
    from pyarrow import json as arrow_json

    kind = shape.arrow_type() if lines > 1 else None
    if not isinstance(kind, pa.StructType) or not fits(text, _OBJECT_LINES) or fits(text, _MINUS_ZERO):
        return None
    content = text.encode()
    options = (
        arrow_json.ReadOptions(use_threads=False, block_size=len(content) + 1),
        arrow_json.ParseOptions(explicit_schema=pa.schema(kind), unexpected_field_behavior="error"),
    )
    try:
        with without_forks():
            table = arrow_json.read_json(pa.BufferReader(content), *options)
        table.validate(full=True)  # Half of a surrogate pair gives invalid text.
    except pa.ArrowException:
        return None
    rows = table.to_struct_array().combine_chunks()
    return rows if len(rows) == lines and rows.type == kind and shape.covers(rows) else None


def _is_data_frame(value: dict[str, Any]) -> bool:
    """Whether an object is a table by columns, by its index, or split into names and data."""
    keys = {tuple(member) if isinstance(member, dict) else () for member in value.values()}
    return (len(keys) == 1 and () not in keys) or value.keys() - {"index"} == {"columns", "data"}


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
