"""The rows of a folder under templates such as "images/{key}.jpg": a table of its keys, and of their files."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from pyloader._util.arrow import pa
from pyloader.errors import DatasetNotFoundError, UsageError
from pyloader.formats import splits
from pyloader.formats.arrow import ArrowTables, of_table
from pyloader.formats.chunk_files import manifest_in
from pyloader.formats.file_roots import FileRoot
from pyloader.formats.listing import Folder, is_stray
from pyloader.formats.options import OpenOptions
from pyloader.formats.templates import ANY_EXTENSION, Placeholder, Template, media_shown_by

COLUMN = "key"
_EXTENSION = re.compile(r"\.\w+$")
_SPELLINGS = {".jpeg": ".jpg", ".jpe": ".jpg", ".tiff": ".tif"}

Fitting = list[tuple[str, str]]  # Keys, each with the full path of a file.


def is_keyed(folder: Folder, templates: Sequence[Template]) -> bool:
    return {column for one in templates for column in one.columns} == {COLUMN} and not manifest_in(folder)


class KeyedFolder:
    """Pairs the files of a folder. Only the fields in `optional` may lack one for a key of the first template.

    Attributes:
        folder: The source, or its subfolder for the split.
        files: For each template, the full path of each key's file.
    """

    def __init__(
        self, folder: Folder, templates: Sequence[Template], options: OpenOptions, optional: Collection[str]
    ) -> None:
        if any(one.digits for template in templates for one in template.placeholders):
            raise UsageError("a folder's {key} is text, and takes no leading zeros. Write it as {key}")
        own = _folder_of_split(folder, options.split)
        self.folder = folder.subfolder(own) if own else folder
        self.roots = [FileRoot(template, self.folder, options.storage_options) for template in templates]
        listed = {path: _files_in(one) for path, one in {root.folder.path: root.folder for root in self.roots}.items()}
        self._listed = [listed[root.folder.path] for root in self.roots]
        self._fitting = [_fitting(root.below, files) for root, files in zip(self.roots, self._listed, strict=True)]
        first, *others = self.roots
        self._all_keys = {key for key, _ in self._fitting[0]}
        self.files = [self._files_of(number) for number in range(len(templates))]
        if not self.files[0]:
            advice = ". A web server lists no files: open a manifest of them" if first.folder.store else ""
            raise DatasetNotFoundError(f"no file fits {first.below.fill('{key}')}{advice}")
        self._refuse_other_extensions(templates[0])
        self.keys = _of_split(sorted(self.files[0]), None if own else options.split, self.folder.path)
        for root, files in zip(others, self.files[1:], strict=True):
            self._require_files(root.below, files, root.below.field in optional)

    def _files_of(self, number: int) -> dict[str, str]:
        """Under "{key}.npy" and "{key}_seg.npy", a_seg.npy fits both, and belongs to the longer template."""
        template, found = self.roots[number].below, dict[str, str]()
        longer = [
            fitting
            for root, fitting in zip(self.roots, self._fitting, strict=True)
            if len(root.below.fill("")) > len(template.fill(""))
        ]
        taken = {path for fitting in longer for key, path in fitting if key in self._all_keys}
        own = [(key, path) for key, path in self._fitting[number] if path not in taken]
        if template.end.endswith(ANY_EXTENSION):
            own = [(key, path) for key, path in own if media_shown_by(path)] or own
        for key, path in own:
            if found.setdefault(key, path) != path and key in self._all_keys:
                raise UsageError(
                    f"{found[key]} and {path} both fit {template.field!r}. Keep one, or name the extension"
                )
        return found

    def _refuse_other_extensions(self, given: Template) -> None:
        """Refuses a file that the first template misses by its extension alone, if it is plainly a row too."""
        template = self.roots[0].below
        wider = replace(template, end=_EXTENSION.sub(ANY_EXTENSION, template.end))
        if wider == template:
            return
        extension, media = _extension_of(template.end), media_shown_by(template.end)
        rest = sorted(set(self._listed[0]).difference(path for fitting in self._fitting for _, path in fitting))
        for key, path in _fitting(wider, rest):
            has_partner = any(key in files for files in self.files[1:])
            is_alike = _extension_of(path) == extension or (has_partner and media and media_shown_by(path) is media)
            if is_alike and key not in self._all_keys:
                advised = replace(given, end=wider.end).fill("{key}")
                raise UsageError(
                    f"{path} would be left out for its extension alone. To read files of any extension, end the "
                    f"template of {template.field!r} in {ANY_EXTENSION}, as in {advised!r}"
                )

    def _require_files(self, template: Template, files: dict[str, str], is_optional: bool) -> None:
        missing = [key for key in self.keys if key not in files]
        if len(missing) == len(self.keys) or (missing and not is_optional):
            kind = media_shown_by(files.get(min(files, default=""), ""))
            optional = f"types={{{template.field!r}: Optional({f'{kind.__name__}()' if kind else 'str'})}}"
            raise DatasetNotFoundError(
                f"{template.fill(missing[0])} does not exist: {len(missing)} of the {len(self.keys)} files of "
                f"{self.roots[0].below.field!r} have no {template.field!r}. If its extension varies, end the template "
                f"in {ANY_EXTENSION}. If only some rows have one, say so, as in {optional}; or list those in a table, "
                "and open that with files="
            )

    def open(self) -> ArrowTables:
        """The table. From here on, the templates of `roots` are filled from its columns."""
        keys = list(map(os.fsencode, self.keys))
        columns = {COLUMN: pa.array(keys)}
        for number, (root, files) in enumerate(zip(self.roots, self.files, strict=True)):
            start, column = root.below.root, f"file{number}"
            names = [os.fsencode(files[key][len(start) :]) if key in files else None for key in self.keys]
            columns[column] = pa.array(names)
            root.paths = root.keys = Template(root.below.field, (Placeholder(start, column, 0),), "")
        provider = ArrowTables(self.folder.path, functools.partial(of_table, pa.table(columns)), None)
        provider.identity = hashlib.sha256(b"\0".join(keys)).hexdigest()[:32]
        return provider


def _folder_of_split(folder: Folder, split: str | None) -> str | None:
    if split is None:
        return None
    entries = folder.list("all" if folder.store else "top").entries
    names = {entry.name.partition("/")[0] for entry in entries if entry.is_folder or "/" in entry.name}
    return splits.spelled(split, names, folder.path)


def _of_split(keys: list[str], split: str | None, where: str) -> list[str]:
    """The keys that lie below a folder of that split's name. If none is asked for, they may lie below one at most."""

    @functools.cache
    def split_of(folder: str) -> str | None:
        names = folder.split("/")
        return next(
            (one for one in names if one == split or splits.SPLIT.fullmatch(one.lower().rstrip("0123456789"))), None
        )

    shown = [split_of(key.rpartition("/")[0]) for key in keys]
    wanted = splits.one_of(set(shown) - {None}, split, where)
    return keys if split is None else [key for key, own in zip(keys, shown, strict=True) if own == wanted]


def _files_in(folder: Folder) -> list[str]:
    """The full paths of all files below it, but for those that systems and editors leave."""
    if not folder.store and not os.path.isdir(folder.path):
        raise DatasetNotFoundError(f"the folder {folder.path} does not exist")
    names = (entry.name for entry in folder.list("all").entries if not entry.is_folder)
    return [os.path.join(folder.path, name) for name in names if not any(map(is_stray, name.split("/")))]


def _fitting(template: Template, files: list[str]) -> Fitting:
    start, *between = (re.escape(one.before) for one in template.placeholders)
    repeats = "".join(f"{text}(?P=key)" for text in between)
    stem = template.end.removesuffix(ANY_EXTENSION)
    end = re.escape(stem) + r"\.\w+" * (stem != template.end)
    pattern = re.compile(f"{start}(?P<key>.+){repeats}{end}", re.DOTALL)
    return [(found["key"], found[0]) for found in map(pattern.fullmatch, files) if found]


def _extension_of(path: str) -> str:
    """In one case and spelling."""
    extension = "." + path.rpartition(".")[2].lower()
    return _SPELLINGS.get(extension, extension)
