"""Opens the rows that fill the templates of `files`, and finds where each field's files lie and what type they have."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyloader._util.arrow import pa, pc
from pyloader.datasets.impl import StoredImpl
from pyloader.datasets.reshaped import PathField, filled
from pyloader.errors import UsageError
from pyloader.formats import file_roots, keyed_folder, manifest_folders
from pyloader.formats.file_roots import FileRoot
from pyloader.formats.listing import Folder
from pyloader.formats.opening import open_source
from pyloader.formats.options import OpenOptions
from pyloader.formats.provider import KEY
from pyloader.formats.templates import ANY_EXTENSION, Template, check_file_type, of_one_file, type_of_files
from pyloader.schema.types import Bytes, List, Optional, Struct, Text, Type

Opened = tuple[StoredImpl, dict[str, Type], dict[str, PathField]]

_EXTENSION = r"\.(?P<part>[0-9A-Za-z]+)$"
_HOST = r"^(?P<part>[A-Za-z0-9]+://[^/]*)"
_PROBED_FILES = 8


def open_manifest(
    source: Any, options: OpenOptions, templates: Sequence[Template], types: Mapping[str, Type]
) -> Opened:
    """The dataset whose rows fill the templates, the fields that can be shown, and those that templates make."""
    found = manifest_folders.find_source(source, options)
    if isinstance(found, Folder) and keyed_folder.is_keyed(found, templates):
        return _open_keyed(found, options, templates, types)
    for template in templates:
        if template.end.endswith(ANY_EXTENSION):
            raise UsageError(
                f"the template of {template.field!r} must spell its extension: .* is for a folder's {{key}}"
            )
    named = [column for template in templates for column in template.columns]
    added = {KEY, *(template.field for template in templates)}
    columns = options.columns and [*(column for column in options.columns if column not in added), *named]
    of_rows = replace(options, columns=columns, in_paths=named)
    folders = manifest_folders.folders_of(found, of_rows)
    readings = [[FileRoot(template, folder, options.storage_options) for folder in folders] for template in templates]
    if not (folders[0] and folders[0].store) and any(root.takes_urls or root.folder.store for root, *_ in readings):
        of_rows = replace(of_rows, storage_options=None)  # They are for the files alone.
    provider = open_source(source, of_rows)
    inner = StoredImpl(provider.with_keys() if KEY in (options.columns or ()) else provider)
    stored = inner.schema.root
    if not isinstance(stored, Struct):
        raise UsageError(f"files needs samples with named fields, and those of {inner.provider.name} have none")

    roots = [_only_reading(inner, own) for own in readings]
    made = _file_fields(inner, roots, types)
    fields = {**stored.fields, **{name: one.type for name, one in made.items()}}
    first = next((root for root in roots if not root.keys.gives_list(stored)), None)
    if first and KEY not in stored.fields and inner.provider.row_names() is None:
        kind = Optional(Text()) if isinstance(made[first.keys.field].type, Optional) else Text()
        made[KEY] = PathField(first.keys, kind, relative_to=first.keys_folder)
    return inner, fields, made


def _open_keyed(
    folder: Folder, options: OpenOptions, templates: Sequence[Template], types: Mapping[str, Type]
) -> Opened:
    may_download = folder.store or any("://" in template.root for template in templates)
    options.allow("a folder with {key}", "split", *["storage_options"] * bool(may_download))
    optional = [field for field, kind in types.items() if isinstance(kind, Optional)]
    keyed = keyed_folder.KeyedFolder(folder, templates, options, optional)
    table = options.columns is None and manifest_folders.table_with(keyed_folder.COLUMN, keyed.folder, keyed.files[0])
    if table:
        raise UsageError(
            f"{table} has a column named key. For its rows, open that file with the same files=. For the folder's "
            f"files without it, name their fields, as in columns={[template.field for template in templates]}"
        )
    inner = StoredImpl(keyed.open())
    made = _file_fields(inner, keyed.roots, types)
    fields = {name: one.type for name, one in made.items()}
    return inner, fields, {**made, KEY: PathField(Template.parse(KEY, f"{{{keyed_folder.COLUMN}}}"), Text())}


def _widest(inner: StoredImpl, template: Template) -> Type:
    return Optional(List(Optional(Bytes())) if template.gives_list(inner.schema.root) else Bytes())


def _only_reading(inner: StoredImpl, readings: Sequence[FileRoot]) -> FileRoot:
    """Of the folders that a template may be relative to, the one that has the files of the first rows."""
    first, last = readings[0], readings[-1]
    if first.folder.path == last.folder.path:
        return first
    template, names = first.below.with_root(""), list[str]()
    for _, rows in filled(inner, template, _widest(inner, template)):
        paths = rows.flatten() if rows.type.num_fields else rows
        if names := list(map(os.fsdecode, paths.drop_null()[:_PROBED_FILES].to_pylist())):
            break
    if all(name.startswith("/") or "://" in name for name in names):
        return first
    fitting = [root for root in readings if any(map(root.has, names))]
    if len(fitting) != 1:
        raise UsageError(
            f"the files of {template.field!r}, such as {names[0]}, are in {'both' if fitting else 'neither'} of "
            f"{first.folder.path} and {last.folder.path}. Name the manifest's own files as the source: a template "
            "is then relative to their folder alone"
        )
    return fitting[0]


def _file_fields(inner: StoredImpl, roots: Sequence[FileRoot], types: Mapping[str, Type]) -> dict[str, PathField]:
    origins: set[str] = set()
    made = {root.paths.field: _file_field(inner, root, types.get(root.paths.field), origins) for root in roots}
    file_roots.trust(roots, origins)
    return made


def _file_field(inner: StoredImpl, root: FileRoot, declared: Type | None, origins: set[str]) -> PathField:
    """Finds the field's type from the paths of all rows, and looks at no file. Adds where credentials would go."""
    template = root.paths
    name, is_list = template.field, template.gives_list(inner.schema.root)
    rows_lack = items_lack = False
    extensions = _extensions(pa.array([os.fsencode(root.below.end)], pa.large_binary())) - {""}
    is_known = bool(extensions or declared)
    for _, rows in filled(inner, root.keys, _widest(inner, template)):
        paths = rows.flatten() if is_list else rows
        rows_lack |= bool(rows.null_count)
        items_lack |= bool(paths.null_count)
        if not is_known:
            extensions |= _extensions(paths.drop_null())
        if root.takes_urls and root.has_credentials:
            origins.update(map(file_roots.origin_of, _parts(paths, _HOST) - {""}))
    kind = of_one_file(declared) if declared else type_of_files(name, extensions)
    check_file_type(name, kind)
    if is_list:
        kind = List(Optional(kind) if items_lack else kind)
    return PathField(template, Optional(kind) if rows_lack else kind, root)


def _parts(paths: pa.Array, pattern: str) -> set[str]:
    """What the pattern's group finds in these paths, with "" for nothing."""
    return set(map(os.fsdecode, pc.extract_regex(paths, pattern).flatten()[0].fill_null(b"").unique().to_pylist()))


def _extensions(paths: pa.Array) -> set[str]:
    """Those that these paths have, in lower case, with "" for none."""
    found = _parts(paths[:1], _EXTENSION)
    if any(found):  # Most have the first one's, which is quicker to see than to match a pattern.
        paths = paths.filter(pc.invert(pc.ends_with(paths, f".{min(found)}")))
    return {extension.lower() for extension in found | _parts(paths, _EXTENSION)}
