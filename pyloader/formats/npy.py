"""numpy's .npy files. Each row along the first axis is a sample."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import SchemaError, UsageError
from pyloader.formats import foreign_tables, splits
from pyloader.formats.arrow import ArrowBatches
from pyloader.formats.base import Advance, ConversionReport, Format, Samples, decoding
from pyloader.formats.index import Scan
from pyloader.formats.indexables import CopiedFiles, IndexableFiles
from pyloader.formats.indexed import open_indexed
from pyloader.formats.listing import Listing
from pyloader.formats.options import ConvertOptions, OpenOptions
from pyloader.formats.provider import ChunkProvider
from pyloader.schema.arrow import from_elements
from pyloader.schema.dtypes import find_dtype
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Array, Schema, Struct, Type, as_type

# The shards of each field. Where the samples are bare arrays, the only field's name is None.
Fields = dict[str | None, list[Path]]
_LAST_NUMBER = re.compile(r"\d+([-_]of[-_]\d+)?$")
_SPLIT = re.compile(splits.SPLIT.pattern, re.IGNORECASE)


class NpyFormat(Format):
    """Files whose names differ only in their numbers are shards, and follow one another. Others are fields."""

    name = "npy"
    suffixes = (".npy",)
    opens_in_place = True
    has_columns = False
    takes = ("allow_pickle", "on_error", "merge")
    unit = " rows"

    @classmethod
    def open(cls, listing: Listing, options: OpenOptions) -> ChunkProvider:
        options.allow(".npy files", "merge")
        merge = options.merge or {}
        reader = _reader(listing.paths, merge)
        kinds = [{_mapped_type(reader.load(path)) for path in shards} for shards in reader.fields.values()]
        provider: ChunkProvider
        if all(len(own) == 1 and None not in own for own in kinds):
            provider = MappedArrays(listing.name, listing.paths, merge)
        else:
            # An earlier release's index of these files has a field for each, and no settings.
            provider = open_indexed(
                CopiedFiles(listing, {"merge": merge} if merge or reader.is_grouped else {}, _copy_rows), options
            )
        if reader.is_grouped and not merge:
            one = {reader.paths[0].stem: [reader.paths[0].stem]}
            provider.state_advice = (
                f". If an earlier release saved it, which made a field of each file, pass merge={one}"
            )
        return provider

    def prepare(self) -> None:
        self.fields = _as_merged(self.paths, self.options.merge) if self.options.merge else _by_names(self.paths)
        self.parts = list(zip(*self.fields.values(), strict=False))  # The files that hold the same rows.
        # Whether files follow one another although their names differ in more than numbers.
        self.is_grouped = len(self.parts) > 1 and len({_shape(path.stem) for path in self.paths}) > 1
        self.total = 0
        for part in self.parts:
            rows = {path: len(self.load(path)) for path in part}
            if len(set(rows.values())) > 1:
                sizes = ", ".join(f"{path.name} has {count}" for path, count in list(rows.items())[:10])
                raise SchemaError(
                    f"each of these files becomes a field, so they need the same rows: {sizes}. "
                    "To read only some, name them with a pattern"
                )
            self.total += rows[part[0]]
        if len(self.parts) > 1:
            each = " of each field" * (len(self.fields) > 1)
            self.report.notes.append(f"the {len(self.parts)} files{each} are joined along their first axis")

    def load(self, path: Path) -> Any:
        with decoding(path):
            try:
                array = np.lib.format.open_memmap(path, "r").view(np.ndarray)
            except ValueError as error:
                if "Python objects" not in str(error):
                    raise
                self.require_pickle(str(path))
                array = np.load(path, allow_pickle=True)
        if array.ndim == 0:
            raise SchemaError(f"{path} holds one value, and has no rows")
        return array

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for paths in self.parts:
            for number, rows in enumerate(zip(*map(self.load, paths), strict=True)):
                with decoding(place := f"{paths[0]}, row {number}"):
                    values = list(map(_plain, rows))
                yield place, values[0] if None in self.fields else dict(zip(self.fields, values, strict=True))
                advance(1)


def _shape(stem: str) -> str:
    return re.sub(r"\d+", "0", stem)


def _by_names(paths: list[Path]) -> Fields:
    """Groups files into fields, where their names leave no doubt."""
    stems = {path: path.stem for path in paths}
    shown = {path: tuple(_SPLIT.findall(path.stem)) for path in paths}
    if all(shown.values()) and len(set(shown.values())) > 1:  # Splits that the user joins follow one another too.
        stems = {path: _SPLIT.sub("", path.stem).strip("-_. ") for path in paths}
    shapes = set(map(_shape, stems.values()))
    if len(shapes) == 1:
        return {None: paths}
    numbered = sum("0" in shape for shape in shapes)
    if len(set(stems.values())) == len(paths) and (len(shapes) == len(paths) or numbered == 1):
        return {path.stem: [path] for path in paths}  # Such as x and y, or x1, x2 and y.
    fields: dict[str, dict[object, Path]] = collections.defaultdict(dict)
    for path, stem in stems.items():
        name = _LAST_NUMBER.sub("", stem).rstrip("-_. ")
        fields[name][path.parent, shown[path], tuple(re.findall(r"\d+", stem[len(name) :]))] = path
    first, *others = fields.values()
    is_whole = len(first) * len(fields) == len(paths) and all(own.keys() == first.keys() for own in others)
    if is_whole and len(first) > 1:  # Such as x_0, x_1, y_0 and y_1.
        return {name: [own[shard] for shard in first] for name, own in fields.items()}
    raise UsageError(_unclear(paths))


def _unclear(paths: list[Path]) -> str:
    by_template: dict[str, list[str]] = collections.defaultdict(list)
    for path in paths:
        by_template[re.sub(r"\d+", "{key}", path.name, count=1)].append(path.stem)
    names = {
        template: "_".join(re.findall(r"[^\W_]+", template[:-4].replace("{key}", " "))) or "value"
        for template in list(by_template)[:8]
    }
    templates = {name: template for template, name in names.items() if "{key}" in template}
    merge = {name: by_template[template] for template, name in names.items()}
    folder, readings = os.path.commonpath([path.parent for path in paths]), []
    if templates and len({path.parent for path in paths}) == 1:
        readings.append(f"each file is a part of one sample: Dataset({folder!r}, files={templates})")
    if len({path.stem for path in paths}) == len(paths) and len(set(map(len, merge.values()))) == 1:
        readings.append(f"each file holds rows of a field: pass merge={_shortened(merge)}")
    readings.append("only some of them are the data, as where others lack a field: name those with a pattern")
    doubt = f"the names of {len(paths)} .npy files in {folder} do not tell how they belong together"
    return "\n  ".join([f"{doubt}. Say which is meant:", *readings])


def _shortened(merge: Mapping[str, Sequence[str]]) -> str:
    return repr({name: [*stems[:8], *["..."] * (len(stems) > 8)] for name, stems in merge.items()})


def _as_merged(paths: list[Path], merge: Mapping[str, Sequence[str]]) -> Fields:
    """Groups files as the user says. A file that `merge` does not name is a field of its own."""
    by_stem = {path.stem: path for path in paths}
    field_of = {stem: name for name, stems in merge.items() for stem in stems}
    if len(by_stem) < len(paths):
        raise UsageError("merge goes by the names of .npy files, and some of these have the same name")
    if unknown := [stem for stem in field_of if stem not in by_stem]:
        raise UsageError(f"merge names {unknown[0]!r}, and there is no {unknown[0]}.npy among the files")
    if taken := [name for name in merge if name in by_stem and name not in field_of]:
        raise UsageError(f"merge makes the field {taken[0]!r}, and so does {taken[0]}.npy")
    names = dict.fromkeys(field_of.get(stem, stem) for stem in by_stem)
    fields: Fields = {name: [by_stem[stem] for stem in merge.get(name, [name])] for name in names}
    if len(set(map(len, fields.values()))) > 1:
        counts = ", ".join(f"{name} has {len(shards)}" for name, shards in list(fields.items())[:10])
        raise UsageError(f"merge must give each field the same number of files: {counts}")
    return fields


class MappedArrays(ArrowBatches):
    """Gives the rows of files that the engine can read where they lie."""

    def __init__(self, name: str, paths: list[str], merge: Mapping[str, Sequence[str]]) -> None:
        self.name, self._paths, self._merge, self.metadata = name, paths, merge, {}
        self._load()

    def _load(self) -> None:
        files = []
        reader, kinds, columns = _reader(self._paths, self._merge), {}, {}
        for path in reader.paths:
            files.append(_core.MappedFile(bytes(path)))
            with decoding(path):
                array = np.lib.format.open_memmap(path, "r")  # For its header.
                content = np.frombuffer(memoryview(files[-1]), np.uint8, array.nbytes, array.offset)
            if (kind := _mapped_type(array)) is None:
                raise foreign_tables.changed(str(path))
            kinds[path] = kind
            columns[path] = from_elements(lay_out(kind), len(array), content)
        if None in reader.fields:
            self.schema, batches = Schema(kinds[reader.paths[0]]), [(str(path), columns[path]) for path in reader.paths]
        else:
            names = list(map(str, reader.fields))
            self.schema = Schema(Struct({name: kinds[reader.fields[name][0]] for name in names}))
            batches = [
                (self.name, pa.StructArray.from_arrays([columns[path] for path in part], names))
                for part in reader.parts
            ]
        self._hold([(name, batch) for name, batch in batches if len(batch)], files)


def _reader(paths: list[str], merge: Mapping[str, Sequence[str]]) -> NpyFormat:
    return NpyFormat(list(map(Path, paths)), ConvertOptions(merge=merge), ConversionReport(progress=False))


def _mapped_type(array: Any) -> Type | None:
    """The type of an array's rows, or None unless they lie as the engine reads them."""
    if not (find_dtype(array.dtype) and array.dtype.isnative and array.flags.c_contiguous and all(array.shape[1:])):
        return None
    return Array(array.dtype.name, array.shape[1:]) if array.ndim > 1 else as_type(array.dtype.type)


def _copy_rows(files: IndexableFiles, report: ConversionReport, scratch: Path) -> Scan:
    parts = [files.obtain(number)[1] for number in range(len(files.paths))]
    reader = NpyFormat(list(map(Path, files.paths)), ConvertOptions(merge=files.settings.get("merge", {})), report)
    report.notes = [
        "its rows are not plain numbers of one shape and dtype in C order, so they are copied into the machine's cache"
    ]
    return Scan(reader, [parts[0]._replace(rows=reader.total), *parts[1:]], [], [])


def _plain(row: Any) -> Any:
    if isinstance(row, np.void) and row.dtype.names:
        return {name: _plain(row[name]) for name in row.dtype.names}
    return row.tolist() if isinstance(row, np.ndarray | np.generic) and row.dtype.kind in "OSU" else row
