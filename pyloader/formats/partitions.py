"""The columns that Hive and Spark keep in the names of folders, as in day=1/part.parquet."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pyloader._util.arrow import pa
from pyloader.schema.arrow import arrow_type
from pyloader.schema.layout import lay_out
from pyloader.schema.types import Optional, Struct, Type, as_type

PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _named(paths: Sequence[Path | str], root: str) -> dict[str, dict[str, str | None]]:
    """For each file, the keys and values that its folders name.

    Those are all folders below the source's, and the partitions straight above that, up to the working folder. Unless
    `root` is the source's folder, the one that the files share is taken for it.
    """
    folders, working = {str(path): Path(path).parent for path in paths}, Path.cwd()
    shared = Path(os.path.commonpath(list(folders.values())))
    top = Path(root) if root and shared.is_relative_to(root) else shared
    while PARTITION.fullmatch(top.name) and top != working:
        top = top.parent
    named = {}
    for path, folder in folders.items():
        found = filter(None, map(PARTITION.fullmatch, folder.parts[len(top.parts) :]))
        pairs = (map(urllib.parse.unquote, match.groups()) for match in found)
        named[path] = {key: None if value == _NULL else value for key, value in pairs}
    return named


def partition_keys(paths: Sequence[Path | str], root: str = "") -> list[str]:
    return list(dict.fromkeys(key for values in _named(paths, root).values() for key in values))


class Partitions:
    """The columns that some files' folders give, after their own: integers if all values are, and else text."""

    def __init__(
        self, paths: Sequence[Path | str], own: Type, notes: list[str], only: Collection[str] = (), root: str = ""
    ) -> None:
        named = _named(paths, root)
        self.values: dict[str, dict[str, Any]] = {name: {} for name in named}  # By path, and then by key.
        self.added: dict[str, Type] = {}
        for key in partition_keys(paths, root):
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
