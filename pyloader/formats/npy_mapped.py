"""numpy's .npy files, mapped where they lie."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from pyloader._util.arrow import pa
from pyloader.formats import foreign_tables
from pyloader.formats.arrow import Tables
from pyloader.formats.conversion import Options, Report
from pyloader.formats.npy import Arrays
from pyloader.schema.arrow import from_elements
from pyloader.schema.dtypes import find_dtype
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Array, Schema, Struct, Type, as_type


def _reader(paths: list[str]) -> Arrays:
    return Arrays(list(map(Path, paths)), Options(), Report(progress=False))


def _type_of(array: Any) -> Type | None:
    """None unless the rows lie as the engine reads them."""
    if not (find_dtype(array.dtype) and array.dtype.isnative and array.flags.c_contiguous and all(array.shape[1:])):
        return None
    return Array(array.dtype.name, array.shape[1:]) if array.ndim > 1 else as_type(array.dtype.type)


def can_be_mapped(paths: list[str]) -> bool:
    reader = _reader(paths)
    kinds = [_type_of(reader.load(path)) for path in reader.paths]
    return None not in kinds and (not reader.are_shards or all(kind == kinds[0] for kind in kinds))


class ArrayFiles(Tables):
    def __init__(self, name: str, paths: list[str]) -> None:
        self.name, self._paths = name, paths
        self._load()

    def _load(self) -> None:
        self._files, self._links, self.metadata = [(path, os.stat(path)) for path in self._paths], False, {}
        reader, kinds, columns = _reader(self._paths), [], []
        for path in reader.paths:
            if (kind := _type_of(array := reader.load(path))) is None:
                raise foreign_tables.changed(str(path))
            kinds.append(kind)
            columns.append(from_elements(lay_out(kind), len(array), array.reshape(-1).view(np.uint8)))
        if reader.are_shards:
            self.schema, batches = Schema(kinds[0]), list(zip(self._paths, columns, strict=True))
        else:
            names = [path.stem for path in reader.paths]
            self.schema = Schema(Struct(dict(zip(names, kinds, strict=True))))
            batches = [(self.name, pa.StructArray.from_arrays(columns, names))]
        self._hold([(name, batch) for name, batch in batches if len(batch)], None)
