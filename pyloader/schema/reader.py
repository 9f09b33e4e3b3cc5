"""Reads whole samples in the caller's thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pyloader import _core
from pyloader.schema.fields import Field
from pyloader.schema.layout import Node


class SampleReader:
    def __init__(self, source: _core.Source, node: Node) -> None:
        # One field for each member, so that an error can name it.
        self._node = node
        self._split = node.kind in ("struct", "tuple") and not node.optional and bool(node.children)
        paths = [(key, [number]) for number, key in enumerate(node.keys)] if self._split else [("", [])]
        plan = _core.Plan(node, None)
        for name, path in paths:
            plan.add(Field(name, _core.Form.objects, path, True))
        self._reader = _core.Reader(source, plan, None)

    def read(self, indices: Sequence[int], variants: Sequence[int] = ()) -> list[Any]:
        columns, _ = self._reader.read(indices, variants, len(indices), (), False)
        if not self._split:
            return list(columns[0])
        rows = zip(*columns, strict=True)
        keys = self._node.keys
        return list(rows) if self._node.kind == "tuple" else [dict(zip(keys, row, strict=True)) for row in rows]
