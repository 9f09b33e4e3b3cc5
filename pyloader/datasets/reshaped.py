"""A stored dataset's rows with other fields: fewer, under other types, or with the files that the rows name."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from pyloader import _core
from pyloader._util.arrow import pa, pc
from pyloader.datasets.blocks import Blocks
from pyloader.datasets.chunk_cache import ChunkCache, Window
from pyloader.datasets.impl import DatasetImpl, StoredImpl
from pyloader.datasets.retyping import with_keys
from pyloader.datasets.scanning import scan
from pyloader.formats.file_roots import FileRoot
from pyloader.formats.indexed import checks_by_reading
from pyloader.formats.provider import KEY, LONG_ROW_BYTES, ChunkProvider
from pyloader.formats.templates import Template
from pyloader.schema.codecs import NUMPY_ARRAY
from pyloader.schema.layout import lay_out
from pyloader.schema.projection import Indices, find_column, projection
from pyloader.schema.types import Array, Bytes, Encoded, Optional, Schema, Struct, Type, members, required
from pyloader.storage.manifest import digest

_FILE_BYTES = 16 << 10  # What a file is taken to hold, since opening looks at none.


class Values(Protocol):
    """Gives the values that paths stand for, where those are no files."""

    @property
    def row_bytes(self) -> int: ...

    def links(self) -> _core.Links: ...


class PathField(NamedTuple):
    """A field that the engine makes from a template."""

    template: Template
    type: Type
    root: FileRoot | None = None  # Set if it holds the files, and not their paths.
    relative_to: str | None = None  # Set if it holds paths, which are then normalized: the folder that they start in.
    values: Values | None = None  # In place of `root`.

    @property
    def row_bytes(self) -> int:
        return _FILE_BYTES if self.root else self.values.row_bytes if self.values else 0

    def compiled(self, stored: Type) -> _core.PathTemplate:
        links = source.links() if (source := self.root or self.values) else None
        return self.template.compiled(stored, links, normalizes=self.relative_to is not None)


class Reshaped(ChunkProvider):
    """Shows some fields of another provider, and adds those of templates. It copies nothing."""

    def __init__(self, inner: StoredImpl, fields: Mapping[str, Type], made: Mapping[str, PathField]) -> None:
        """`fields` are those that it shows. `made` may also have `__key__` while that is not shown."""
        self.inner, self._made, self.schema = inner, made, Schema(Struct(fields))
        whole = inner.provider
        self.name, self.metadata, self.chunk_rows = whole.name, whole.metadata, whole.chunk_rows
        self.state_advice = whole.state_advice
        linked = sum(one.row_bytes for name, one in made.items() if name in fields)
        self.has_files = linked > 0
        self.traits = replace(whole.traits, row_bytes=whole.traits.row_bytes + linked)

    @functools.cached_property
    def identity(self) -> str:
        """The files' content is no part of it, as for an image folder."""
        keys = self._made.get(KEY)
        return (
            digest([self.inner.identity, posixpath.normpath(keys.template.fill("\0"))])[:32]
            if keys
            else self.inner.identity
        )

    @property
    def stamp(self) -> Any:
        return None if self._made else self.inner.provider.stamp

    def over(self, source: _core.Source) -> _core.Source:
        """Its source, given that of the inner provider."""
        stored = self.inner.schema.root
        if not self._made.keys() & self.schema.keys():
            return _core.mixture([(source, projection(self.schema.root, stored))])
        numbers = {name: number for number, name in enumerate(self.inner.schema)}
        fields: list[int | _core.PathTemplate] = []
        for name in self.schema:
            made = self._made.get(name)
            fields.append(made.compiled(stored) if made else numbers[name])
        return _core.file_fields(source, _core.CompiledSchema(lay_out(stored)), self.compiled(), fields)

    def open(self) -> _core.Source:
        return self.over(self.inner.source)

    def _showing(self, names: Iterable[str]) -> dict[str, Type]:
        return {name: self.schema[name] for name in names}

    def narrowed(self, kind: Type) -> Reshaped:
        fields = self._showing(members(kind) or list(self.schema)[:1])
        made = {name: one for name, one in self._made.items() if name in fields}
        stored = self.inner.schema.root
        needed = {find_column(stored, path, "files").keys[0] for one in made.values() for path in one.template.columns}
        needed |= fields.keys() - made.keys()
        inner = self.inner.narrowed(
            Struct({name: self.inner.schema[name] for name in self.inner.schema if name in needed})
        )
        assert isinstance(inner, StoredImpl)
        return Reshaped(inner, fields, made)

    def with_keys(self) -> Reshaped:
        inner = self.inner if KEY in self._made else with_keys(self.inner)
        assert isinstance(inner, StoredImpl)
        kind = self._made[KEY].type if KEY in self._made else (members(inner.schema.root) or {}).get(KEY)
        return Reshaped(inner, {**self._showing(self.schema), KEY: kind}, self._made) if kind else self

    def with_npy_files(self, name: str) -> Reshaped:
        made = self._made.get(name)
        if not (made and made.root and isinstance(required(made.type), Array)):
            return self
        kind = Optional(Encoded(NUMPY_ARRAY)) if isinstance(made.type, Optional) else Encoded(NUMPY_ARRAY)
        return Reshaped(
            self.inner, self._showing(self.schema) | {name: kind}, {**self._made, name: made._replace(type=kind)}
        )

    def first_files(self, name: str) -> list[str]:
        """The paths that some first rows give a field of one file each. There are none if no template makes it."""
        if name not in self._made:
            return []
        pieces = (paths.drop_null() for _, paths in filled(self.inner, self._made[name].template, Optional(Bytes())))
        return next((list(map(os.fsdecode, paths.to_pylist())) for paths in pieces if len(paths)), [])

    def row_names(self) -> Iterator[pa.Array] | None:
        return self._paths() if KEY in self._made else self.inner.provider.row_names()

    @property
    def folder_of_names(self) -> str | None:
        return self._made[KEY].relative_to if KEY in self._made else None

    @property
    def root_of_lists(self) -> FileRoot | None:
        """That of the first template, if all give lists and the rows have no other names."""
        roots = [field.root for field in self._made.values() if field.root]
        are_lists = roots and all(root.keys.gives_list(self.inner.schema.root) for root in roots)
        return roots[0] if are_lists and self.row_names() is None else None

    def _paths(self) -> Iterator[pa.Array]:
        """A row that names no file is called by its number."""
        for indices, paths in _scanned(self.inner, self._made[KEY]._replace(type=Optional(Bytes()))):
            yield (
                pc.coalesce(paths, pa.array(indices).cast(pa.large_string()).cast(paths.type))
                if paths.null_count
                else paths
            )

    def unselected(self) -> ChunkProvider:
        whole = self.inner.provider.unselected()
        return Reshaped(StoredImpl(whole), self._showing(self.schema), self._made)

    def row_numbers(self) -> Any:
        return self.inner.provider.row_numbers()

    def checks(self) -> list[Callable[[], object]]:
        return checks_by_reading(self) if self.has_files else self.inner.provider.checks()


class ReshapedImpl(StoredImpl):
    """Its provider's inner dataset is its input, which loads the chunks and keeps them."""

    provider: Reshaped

    def __init__(self, provider: Reshaped) -> None:
        super().__init__(provider)
        self.inputs = [provider.inner]

    def open(self, caches: list[ChunkCache]) -> _core.Source:
        return self.provider.over(self.inputs[0].source_in(caches))

    @property
    def blocks(self) -> Blocks:
        """Rows that name files gain little from being read in blocks."""
        inner = self.inputs[0].blocks
        return replace(inner, row_bytes=max(inner.row_bytes, LONG_ROW_BYTES)) if self.provider.has_files else inner

    def windows(self) -> list[Window]:
        return self.inputs[0].windows()

    def narrowed(self, kind: Type) -> DatasetImpl:
        return ReshapedImpl(self.provider.narrowed(kind))


def filled(inner: StoredImpl, template: Template, kind: Type) -> Iterator[tuple[Indices, pa.Array]]:
    """The normalized paths that a template gives, in pieces, with their rows' indices. It reads no other column."""
    return _scanned(inner, PathField(template, kind, relative_to=""))


def _scanned(inner: StoredImpl, field: PathField) -> Iterator[tuple[Indices, pa.Array]]:
    paths = Reshaped(inner, {KEY: field.type}, {KEY: field})
    for indices, samples in scan(ReshapedImpl(paths.narrowed(paths.schema.root)), paths.schema.root):
        yield indices, samples.field(0)
