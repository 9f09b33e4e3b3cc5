"""Opens a source with the `files`, `types` and `columns` of `Dataset`, whatever its format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyloader._util.tree import lies_in
from pyloader.datasets.impl import StoredImpl
from pyloader.datasets.manifests import open_manifest
from pyloader.datasets.reshaped import PathField, Reshaped, ReshapedImpl
from pyloader.datasets.robot_frames import open_frames
from pyloader.errors import UsageError
from pyloader.formats import lerobot
from pyloader.formats.foreign_tables import fields_holding
from pyloader.formats.opening import open_source
from pyloader.formats.options import OpenOptions
from pyloader.formats.provider import KEY
from pyloader.formats.templates import Template, of_one_file
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.media import Media
from pyloader.schema.operations import Place, map_leaves
from pyloader.schema.projection import find_column
from pyloader.schema.types import Bytes, Struct, Text, Type, members


def open_fields(
    source: Any, options: OpenOptions, templates: Sequence[Template], types: Mapping[str, Type]
) -> StoredImpl:
    own_types = {path: kind for path, kind in types.items() if path not in {one.field for one in templates}}
    options = replace(options, text=[path for path, kind in own_types.items() if kind == Text()], typed=list(own_types))
    made: dict[str, PathField] = {}
    if templates:
        inner, fields, made = open_manifest(source, options, templates, types)
    elif folder := lerobot.folder_of(source, options):
        inner, fields, made = open_frames(folder, options)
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
    if not made and not types and len(names) == len(fields) and kind == stored:
        return inner
    return ReshapedImpl(Reshaped(inner, {name: offered[name] for name in names}, made))


def _retyped(kind: Type, types: Mapping[str, Type]) -> Type:
    """Gives bytes, or media, the media types that the user names. A list's type is that of its items."""
    paths = {find_column(kind, path, "types").keys: path for path in types}

    def retype(place: Place, leaf: Type) -> Type:
        path = paths.get(tuple(key for key in place if isinstance(key, str)))
        if path is None:
            return leaf
        wanted = of_one_file(types[path])
        unused.discard(path)
        if isinstance(wanted, Media) and isinstance(leaf, Bytes | type(wanted)):
            return wanted.with_upright(leaf.upright if isinstance(leaf, Media) else False)
        if wanted != leaf:
            advice = f'If it holds paths, pass files={{{path!r}: "{{{path}}}"}}' if leaf == Text() else ""
            raise UsageError(
                f"types cannot make {wanted} of {path!r}, which is {leaf}. {advice or 'It says that bytes are media'}"
            )
        return leaf

    unused = set(types)
    changed = map_leaves(kind, retype)
    if unused:
        raise UsageError(f"types names {min(unused)!r}, which holds other fields. Name one of those")
    return changed
