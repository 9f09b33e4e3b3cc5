"""Opens a source with the `files`, `types` and `columns` of `Dataset`, whatever its format."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyloader._util.arrow import pa, pc
from pyloader._util.tree import lies_in
from pyloader.datasets.impl import StoredImpl
from pyloader.datasets.reshaped import PathField, Reshaped, ReshapedImpl, filled
from pyloader.errors import UsageError
from pyloader.formats import keyed_folder
from pyloader.formats.chunk_files import manifest_in
from pyloader.formats.file_roots import FileRoot
from pyloader.formats.foreign_tables import fields_holding
from pyloader.formats.listing import Folder, find
from pyloader.formats.opening import open_source
from pyloader.formats.options import OpenOptions
from pyloader.formats.patterns import has_suffix
from pyloader.formats.provider import KEY
from pyloader.formats.registry import FORMATS
from pyloader.formats.templates import Template, check_file_type, type_of_files
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.media import Media
from pyloader.schema.operations import Place, map_leaves
from pyloader.schema.projection import find_column
from pyloader.schema.types import Bytes, List, Optional, Struct, Text, Type, members, required

_EXTENSION = r"\.(?P<extension>[0-9A-Za-z]+)$"


def open_fields(
    source: Any, options: OpenOptions, templates: Sequence[Template], types: Mapping[str, Type]
) -> StoredImpl:
    own_types = {path: kind for path, kind in types.items() if path not in {one.field for one in templates}}
    options = replace(options, text=[path for path, kind in own_types.items() if kind == Text()])
    made: dict[str, PathField] = {}
    if templates:
        inner, fields, made = _open_manifest(source, options, templates, types)
    else:
        inner = StoredImpl(open_source(source, options))
        fields = members(inner.schema.root) or {}
    stored = inner.schema.root
    if not isinstance(stored, Struct):
        if types or set(options.columns or ()) - {BARE_COLUMN}:
            raise UsageError(f"columns and types need samples that are dicts, not {stored}. Give columns to the Loader")
        return inner

    if options.columns is not None:  # A format may have left the others out.
        own_types = {path: one for path, one in own_types.items() if lies_in(path, fields)}
    kind = _retyped(Struct(fields), own_types)
    offered = {**(members(kind) or {}), **({KEY: made[KEY].type} if KEY in made else {})}
    names = (
        list(fields) if options.columns is None else fields_holding(options.columns, list(offered), inner.provider.name)
    )
    if not names and options.columns is not None:
        raise UsageError("columns selects no field")
    if not made and not types and len(names) == len(fields):
        return inner
    return ReshapedImpl(Reshaped(inner, {name: offered[name] for name in names}, made))


def _retyped(kind: Type, types: Mapping[str, Type]) -> Type:
    """Gives bytes, or media, the media types that the user names. A list's type is that of its items."""
    paths = {find_column(kind, path, "types").keys: path for path in types}

    def retype(place: Place, leaf: Type) -> Type:
        path = paths.get(tuple(key for key in place if isinstance(key, str)))
        if path is None:
            return leaf
        wanted = _of_one_file(types[path])
        unused.discard(path)
        if isinstance(wanted, Media) and isinstance(leaf, Bytes | type(wanted)):
            return wanted.with_upright(leaf.upright if isinstance(leaf, Media) else False)
        if wanted != leaf:
            advice = f'If it holds paths, pass files={{{path!r}: "{{{path}}}"}}' if leaf == Text() else ""
            raise UsageError(
                f"types cannot make {wanted} of {path!r}, which is {leaf}. {advice or 'It says that bytes are images'}"
            )
        return leaf

    unused = set(types)
    changed = map_leaves(kind, retype)
    if unused:
        raise UsageError(f"types names {min(unused)!r}, which holds other fields. Name one of those")
    return changed


def _of_one_file(kind: Type) -> Type:
    """Users may spell out the list or the null around it, which the data decides."""
    kind = required(kind)
    return _of_one_file(kind.item) if isinstance(kind, List) else kind


def _open_manifest(
    source: Any, options: OpenOptions, templates: Sequence[Template], types: Mapping[str, Type]
) -> tuple[StoredImpl, dict[str, Type], dict[str, PathField]]:
    """The dataset whose rows fill the templates, the fields that can be shown, and those that templates make."""
    folder, is_whole_folder = _folder_of(source, options)
    roots = [FileRoot(template, folder, options.storage_options) for template in templates]
    if not (folder and folder.store) and any(root.may_download for root in roots):
        options = replace(options, storage_options=None)  # They are for the files alone.
    named = [column for template in templates for column in template.columns]
    by_key = set(named) == {keyed_folder.COLUMN} and is_whole_folder
    if by_key and folder and not manifest_in(folder):
        options.allow("a folder with {key}", *["storage_options"] * bool(folder.store))
        inner, fields = StoredImpl(keyed_folder.open_keys(folder.path, roots)), {}
        key: Template | None = Template.parse(KEY, f"{{{keyed_folder.COLUMN}}}")
    else:
        added = {KEY, *(template.field for template in templates)}
        columns = options.columns and [*(column for column in options.columns if column not in added), *named]
        provider = open_source(source, replace(options, columns=columns, in_paths=named))
        inner = StoredImpl(provider.with_keys() if KEY in (options.columns or ()) else provider)
        if not isinstance(inner.schema.root, Struct):
            raise UsageError(f"files needs samples with named fields, and those of {inner.provider.name} have none")
        fields = dict(inner.schema.root.fields)
        has_keys = KEY in fields or inner.provider.row_names() is not None
        single = [root.keys for root in roots if not root.keys.gives_list(inner.schema.root)]
        key = single[0] if single and not has_keys else None

    made = {root.paths.field: _file_field(inner, root, types.get(root.paths.field)) for root in roots}
    fields |= {name: one.type for name, one in made.items()}
    if key:
        of_first = made.get(key.field)
        made[KEY] = PathField(key, Optional(Text()) if of_first and isinstance(of_first.type, Optional) else Text())
    return inner, fields, made


def _folder_of(source: Any, options: OpenOptions) -> tuple[Folder | None, bool]:
    """The folder that templates are relative to, if there is just one, and whether it is the source itself."""
    if not isinstance(source, str | os.PathLike | list | tuple):
        return Folder(os.getcwd()), False
    found = find(source, options.storage_options)
    if isinstance(found, Folder):
        suffixes = tuple(suffix for format in FORMATS for suffix in (*format.url_suffixes, *format.weak_suffixes))
        if not (found.store and has_suffix(found.path, suffixes)):
            return found, True
        entries = [found.entry("")]
    elif not found:
        return Folder(os.getcwd()), False  # Opening it says that nothing is there.
    else:
        entries = list(found.entries)
    store, (parent, *others) = entries[0].store, {os.path.dirname(entry.path) for entry in entries}
    if others and store:
        raise UsageError("with files, a source at a URL must lie in one folder. Open its parts apart, and use concat")
    return None if others else Folder(parent, store and store.at(parent)), False


def _file_field(inner: StoredImpl, root: FileRoot, declared: Type | None) -> PathField:
    """Finds the field's type from the paths of all rows, and looks at no file."""
    template = root.paths
    name, is_list = template.field, template.gives_list(inner.schema.root)
    widest = Optional(List(Optional(Bytes())) if is_list else Bytes())
    rows_lack = items_lack = False
    extensions = _extensions(pa.array([os.fsencode(template.end)], pa.large_binary())) - {""}
    is_known = bool(extensions or declared)
    for _, rows in filled(inner, root.keys, widest):
        paths = rows.flatten() if is_list else rows
        rows_lack |= bool(rows.null_count)
        items_lack |= bool(paths.null_count)
        if not is_known:
            extensions |= _extensions(paths.drop_null())
    kind = _of_one_file(declared) if declared else type_of_files(name, extensions)
    check_file_type(name, kind)
    if is_list:
        kind = List(Optional(kind) if items_lack else kind)
    return PathField(template, Optional(kind) if rows_lack else kind, root)


def _extensions(paths: pa.Array) -> set[str]:
    """Those that these paths have, in lower case, with "" for none."""
    found = set()
    for some in (paths[:1], None):  # Most have the first one's, which is quicker to see than to match a pattern.
        bare = pc.replace_substring_regex(paths if some is None else some, r"^(https?://[^?]*)\?.*", r"\1")
        own = [
            one.decode() for one in pc.extract_regex(bare, _EXTENSION).flatten()[0].fill_null(b"").unique().to_pylist()
        ]
        found.update(own)
        if some is not None and any(own):
            paths = paths.filter(pc.invert(pc.ends_with(paths, f".{own[0]}")))
    return {extension.lower() for extension in found}
