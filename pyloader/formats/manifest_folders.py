"""The folders that the templates of a manifest may be relative to, and the manifests that lie in a folder."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from pyloader.errors import PyloaderError, UsageError
from pyloader.formats.listing import Entry, Folder, Listing, find
from pyloader.formats.opening import may_be_file, open_source, selection_of
from pyloader.formats.options import OpenOptions
from pyloader.formats.tables import TablesFormat

_MOST_TABLES = 8
_TEXT_TABLES = (".csv", ".tsv", ".jsonl")


def find_source(source: Any, options: OpenOptions) -> Folder | Listing:
    """As `find`, but a URL with the name of a file is a file. A table in memory has no files."""
    if not isinstance(source, str | os.PathLike | list | tuple):
        return Listing("", [])
    found = find(source, options.storage_options)
    if isinstance(found, Folder) and found.store and may_be_file(found):
        return Listing(found.path, [found.entry("")])
    return found


def folders_of(found: Folder | Listing, options: OpenOptions) -> list[Folder | None]:
    """The source's folder, which is None if it has several; then that of the manifest, if a split has put it below."""
    if isinstance(found, Listing) and not found:
        return [Folder("")]
    is_picked = options.split is not None or (isinstance(found, Folder) and bool(found.store and found.store.commit))
    if isinstance(found, Folder):
        own = _only_folder(selection_of(found, options).listing.entries) if is_picked else None
        return [found, own] if own and own.path != found.path else [found]
    own = _only_folder(selection_of(found, options).listing.entries if is_picked else found.entries)
    if not own and found.is_remote:
        raise UsageError("with files, a source at a URL must lie in one folder. Open its parts apart, and use concat")
    return [own]


def _only_folder(entries: Sequence[Entry]) -> Folder | None:
    parent, *others = {entry.path if entry.is_folder else os.path.dirname(entry.path) for entry in entries}
    store = entries[0].store
    return None if others else Folder(parent, store and store.at(parent))


def table_with(column: str, folder: Folder, keys: Collection[str]) -> str | None:
    """The path of a table in a local folder that has this column. One that is named after a key is that row's own."""
    entries = [] if folder.store else folder.list("top").visible
    files = [one for one in entries if not one.is_folder and one.name.rpartition(".")[0] not in keys]
    for path in [one.path for one in files if one.name.endswith(_TEXT_TABLES + TablesFormat.suffixes)][:_MOST_TABLES]:
        with contextlib.suppress(PyloaderError, OSError), warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")
            if path.endswith(_TEXT_TABLES) and column.encode() not in file.readline(1 << 20):
                continue  # Which spares indexing it.
            if column in open_source(path, OpenOptions()).schema.keys():  # noqa: SIM118
                return path
    return None
