"""The columns that Hive and Spark keep in the names of folders, as in day=1/part.parquet."""

from __future__ import annotations

import itertools
import re
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pyloader._util.arrow import pa
from pyloader.schema.arrow import arrow_type
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Optional, Struct, Type, as_type

PARTITION = re.compile(r"(\w+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def in_partitions(name: str) -> bool:
    """Whether all folders in this relative path are partitions."""
    return all(map(PARTITION.fullmatch, name.split("/")[:-1]))


def _named(place: Path | str) -> dict[str, str | None]:
    """The keys and values that the folders straight above a file name, up to the working folder."""
    path = Path(place)
    folder = path.parent.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.parent
    found = [*filter(None, itertools.takewhile(bool, map(PARTITION.fullmatch, folder.parts[::-1])))]
    return {match[1]: None if match[2] == _NULL else urllib.parse.unquote(match[2]) for match in found[::-1]}


def partition_keys(paths: Sequence[Path | str]) -> list[str]:
    return list(dict.fromkeys(key for path in paths for key in _named(path)))


class Partitions:
    """The columns that some files' folders give, after their own: integers if all values are, and else text."""

    def __init__(self, paths: Sequence[Path | str], own: Type, notes: list[str], only: Collection[str] = ()) -> None:
        named = {str(path): _named(path) for path in paths}
        self.values: dict[str, dict[str, Any]] = {name: {} for name in named}  # By path, and then by key.
        self.added: dict[str, Type] = {}
        for key in partition_keys(paths):
            if not isinstance(own, Struct):
                notes.append(f"the folders' {key!r} is not stored, since these samples have no named fields")
            elif key not in own.fields and (not only or key in only):
                self._add(key, {name: values.get(key) for name, values in named.items()})
                notes.append(f"the column {key!r} comes from the names of folders")
        self.type = own.replacing(self.added) if isinstance(own, Struct) else own

    def _add(self, key: str, texts: dict[str, str | None]) -> None:
        kind = int if all(text is None or _INTEGER.fullmatch(text) for text in texts.values()) else str
        self.added[key] = Optional(kind) if None in texts.values() else as_type(kind)
        for name, text in texts.items():
            self.values[name][key] = None if text is None else kind(text)

    def extend_table(self, table: pa.Table, path: str, only: Collection[str] | None = None) -> pa.Table:
        """A file's table or record batch, with the columns that its folders give."""
        for key, kind in self.added.items():
            if only is None or key in only:
                value = pa.scalar(self.values[path][key], arrow_type(lay_out(kind)))
                table = table.append_column(key, pa.repeat(value, len(table)))
        return table

    def extend_sample(self, sample: Any, path: Path) -> Any:
        return {**sample, **self.values[str(path)]} if self.added else sample
