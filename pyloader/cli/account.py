"""For `pyloader inspect`: which files of a source are read, and why the others are not."""

from __future__ import annotations

import argparse
import os
from typing import Any

from pyloader.formats import keyed_folder
from pyloader.formats.base import Format
from pyloader.formats.chunk_files import NativeFormat
from pyloader.formats.listing import Folder, find
from pyloader.formats.opening import selection_of
from pyloader.formats.options import OpenOptions
from pyloader.formats.selection import Selection
from pyloader.formats.templates import Template

_MOST_NAMES = 5


class _Templates(Format):
    """Stands for a folder that is read by templates with {key}."""

    name = "files"


def account_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The format of a source that has been opened, the number of files that are read, and what is left out."""
    found = find(arguments.dataset, arguments.storage_options)
    templates = [Template.parse(field, text) for field, text in arguments.files]
    if isinstance(found, Folder) and keyed_folder.is_keyed(found, templates):
        options = OpenOptions(split=arguments.split, storage_options=arguments.storage_options)
        selection = _by_templates(found, templates, options)
    else:
        named = [column for template in templates for column in template.columns]
        options = OpenOptions(
            split=arguments.split,
            partitioning=arguments.partitioning,
            classes=arguments.classes,
            in_paths=named,
            typed=list(dict(arguments.types)),
        )
        selection = selection_of(found, options)
    left_out: dict[str, dict[str, Any]] = {}
    is_unlisted = selection.format is NativeFormat and selection.listing.folder and selection.listing.folder.store
    if isinstance(found, Folder) and selection.listing.folder and not is_unlisted:  # A store may allow only reading.
        for entry, reason in selection.left_out(found):
            names = left_out.setdefault(reason, {"count": 0, "first": []})
            names["count"] += 1
            if names["count"] <= _MOST_NAMES:
                names["first"].append(entry.name + "/" * entry.is_folder)
    files = None if selection.listing.entries[0].is_folder else len(selection.listing)
    return {"format": selection.format.name, "files": files, "left_out": left_out}


def _by_templates(folder: Folder, templates: list[Template], options: OpenOptions) -> Selection:
    keyed = keyed_folder.KeyedFolder(folder, templates, options, [template.field for template in templates])
    read = {os.path.realpath(files[key]) for files in keyed.files for key in keyed.keys if key in files}
    below = folder.list("all")
    fitting = [entry for entry in below.entries if os.path.realpath(entry.path) in read]
    return Selection(_Templates, below.only(fitting) or below.whole_folder(), "fits no template")


def account_in_words(account: dict[str, Any]) -> str:
    files = account["files"]
    return f"{account['format']}, from {'a folder' if files is None else f'{files:,} file' + 's' * (files > 1)}"
