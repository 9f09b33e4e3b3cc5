"""The rows of a folder under templates such as "images/{key}.jpg": a table of the keys that its files have."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Sequence

from pyloader._util.arrow import pa
from pyloader.errors import DatasetNotFoundError
from pyloader.formats.arrow import ArrowTables, of_table
from pyloader.formats.file_roots import FileRoot
from pyloader.formats.listing import Folder, is_stray

COLUMN = "key"


def open_keys(name: str, roots: Sequence[FileRoot]) -> ArrowTables:
    """The keys of the first template's files, sorted. Refuses a key for which another template has no file."""
    folders = {root.folder.path: root.folder for root in roots}
    files = {path: _files_in(folder) for path, folder in folders.items()}
    first, *others = roots
    keys = _keys_of(first, files[first.folder.path])
    # Under "{key}.npy" and "{key}_seg.npy", a_seg.npy fits both, and is the second's.
    taken = {root.below.fill(key) for root in others if root.below.fill("") != first.below.fill("") for key in keys}
    keys = sorted(key for key in keys if first.below.fill(key) not in taken)
    if not keys:
        advice = ". A web server lists no files: open a manifest of them" if first.folder.store else ""
        raise DatasetNotFoundError(f"no file fits {first.below.fill('{key}')}{advice}")
    for root in others:
        if missing := sorted(path for path in map(root.below.fill, keys) if path not in files[root.folder.path]):
            raise DatasetNotFoundError(
                f"{missing[0]} does not exist: {len(missing)} of the {len(keys)} files of {first.below.field!r} have "
                f"no {root.below.field!r}. To leave rows out, list the others in a table, and open that with files="
            )
    encoded = list(map(os.fsencode, keys))
    provider = ArrowTables(name, functools.partial(of_table, pa.table({COLUMN: encoded})), None)
    provider.identity = hashlib.sha256(b"\0".join(encoded)).hexdigest()[:32]
    return provider


def _files_in(folder: Folder) -> set[str]:
    """The full paths of all files below it, but for those that systems and editors leave."""
    if not folder.store and not os.path.isdir(folder.path):
        raise DatasetNotFoundError(f"the folder {folder.path} does not exist")
    names = (entry.name for entry in folder.list("all").entries if not entry.is_folder)
    return {os.path.join(folder.path, name) for name in names if not any(map(is_stray, name.split("/")))}


def _keys_of(root: FileRoot, files: set[str]) -> list[str]:
    start, *between = (re.escape(one.before) for one in root.below.placeholders)
    repeats = "".join(f"{text}(?P=key)" for text in between)
    pattern = re.compile(f"{start}(?P<key>.+){repeats}{re.escape(root.below.end)}", re.DOTALL)
    return [found["key"] for found in map(pattern.fullmatch, files) if found]
