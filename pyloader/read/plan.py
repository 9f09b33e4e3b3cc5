"""Decides, from the schema alone, what each field becomes in a batch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pyloader import _core
from pyloader._arguments import join_path
from pyloader.errors import SchemaError, UsageError
from pyloader.read.ragged import Ragged
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Type

Assemble = Callable[[list[Any]], Any]  # From the engine's flat list of fields to a part of the batch.


class BatchPlan:
    def __init__(
        self,
        kind: Type,
        *,
        columns: Sequence[str] | None,
        keep_on_host: Sequence[str],
        index_key: str | None,
        mask_key: str | None,
    ) -> None:
        self._root = lay_out(kind, "batches")
        self._columns, self._keep_on_host = columns, keep_on_host
        self._fields: list[tuple[str, _core.Form, list[int] | None, DType | None, bool]] = []
        self._stored: list[str] = []
        self._delivered: list[str] = []
        added = [(index_key, _core.Form.indices, "int64"), (mask_key, _core.Form.mask, "bool")]
        self._added = [(key, form, DTYPES[dtype]) for key, form, dtype in added if key is not None]
        if self._added and (self._root.kind != "struct" or self._root.optional):
            raise UsageError(f"index_key and mask_key add a key to a dict, and these samples are {kind}")

        assemble = self._visit(self._root, "", [], selected=columns is None, on_host=False)
        _check_known("columns", columns or (), self._stored)
        _check_known("keep_on_host", keep_on_host, self._delivered)
        if assemble is None:
            raise UsageError("columns selects no field")
        self.assemble = assemble

    def reading(self, source: _core.Source) -> _core.Reading:
        return _core.Reading(source, _core.CompiledSchema(self._root), self._fields, DTYPES["int64"])

    def _visit(self, node: Node, name: str, path: list[int], *, selected: bool, on_host: bool) -> Assemble | None:
        if path:
            self._stored.append(name)
            selected |= name in (self._columns or ())
            on_host |= name in self._keep_on_host
        if node.kind not in ("struct", "tuple") or node.optional:
            return self._add(name, _form(node), path, None, on_host) if selected else None

        parts = {}
        for number, (key, child) in enumerate(zip(node.keys, node.children, strict=True)):
            if part := self._visit(child, join_path(name, key), [*path, number], selected=selected, on_host=on_host):
                parts[key] = part
        for key, form, dtype in () if path else self._added:
            if key in parts:
                raise UsageError(f"index_key or mask_key is {key!r}, which the batch has already. Choose another name")
            parts[key] = self._add(key, form, None, dtype, key in self._keep_on_host)
        if not parts and not selected:
            return None
        self._delivered.append(name)
        items = tuple(parts.items())
        if node.kind == "tuple":
            return lambda fields: tuple([part(fields) for _, part in items])
        return lambda fields: {key: part(fields) for key, part in items}

    def _add(self, name: str, form: _core.Form, path: list[int] | None, dtype: DType | None, on_host: bool) -> Assemble:
        number = len(self._fields)
        self._fields.append((name, form, path, dtype, on_host))
        self._delivered.append(name)
        return (lambda fields: Ragged(*fields[number])) if form == _core.Form.ragged else operator.itemgetter(number)


def _form(node: Node) -> _core.Form:
    elements = node.children[0] if node.kind in ("list", "rows") else node
    if node.optional or elements.optional or elements.dtype is None or (node.kind, elements.kind) == ("list", "array"):
        return _core.Form.objects
    if elements.dtype.torch is None:
        raise SchemaError(f"this data holds {elements.dtype.name}, which this release of torch lacks. Upgrade torch")
    return _core.Form.dense if elements is node else _core.Form.ragged


def _check_known(option: str, names: Iterable[str], known: list[str]) -> None:
    if unknown := set(names).difference(known):
        choices = ", ".join(name for name in known[:50] if name) or "none"
        raise UsageError(f"{option} names {min(unknown)!r}, which is not a field. The fields are: {choices}")
