"""numpy's .npy files. Each row along the first axis is a sample."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pyloader.errors import SchemaError
from pyloader.formats.conversion import Advance, Options, Report, Sample, SampleSource, decoding


class Arrays(SampleSource):
    """Files whose names differ only in their numbers are shards, and follow one another. Others are fields."""

    takes = ("allow_pickle", "on_error")
    unit = " rows"

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        self._rows = {path: len(self.load(path)) for path in paths}
        self.are_shards = len({re.sub(r"\d+", "0", path.stem) for path in paths}) == 1
        if self.are_shards and len(paths) > 1:
            report.notes.append(f"the {len(paths)} files are joined along their first axis")
        if not self.are_shards and (
            len(set(self._rows.values())) > 1 or len({path.stem for path in paths}) < len(paths)
        ):
            sizes = ", ".join(f"{path.name} has {rows}" for path, rows in list(self._rows.items())[:10])
            raise SchemaError(f"each file becomes a field, so all need names of their own and the same rows: {sizes}")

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

    @property
    def total(self) -> int:
        return sum(self._rows.values()) if self.are_shards else self._rows[self.paths[0]]

    def samples(self, advance: Advance, *, surveying: bool) -> Iterator[Sample]:
        for paths in [[path] for path in self.paths] if self.are_shards else [self.paths]:
            names = [path.stem for path in paths]
            for number, rows in enumerate(zip(*map(self.load, paths), strict=True)):
                with decoding(place := f"{paths[0]}, row {number}"):
                    values = list(map(_plain, rows))
                yield place, values[0] if self.are_shards else dict(zip(names, values, strict=True))
                advance(1)


def _plain(row: Any) -> Any:
    if isinstance(row, np.void) and row.dtype.names:
        return {name: _plain(row[name]) for name in row.dtype.names}
    return row.tolist() if isinstance(row, np.ndarray | np.generic) and row.dtype.kind in "OSU" else row
