"""Compiles the fields' plans for the engine, and puts a batch together from the engine's outputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader._core import Form
from pyloader._util.arguments import join_path
from pyloader._util.ragged import Ragged
from pyloader._util.tree import lies_in
from pyloader.errors import UsageError
from pyloader.plan.field_plan import FieldPlan, PlacedStep
from pyloader.plan.planner import Planner
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.fields import Field
from pyloader.schema.layout import lay_out
from pyloader.schema.media import StoredField
from pyloader.schema.projection import check_known
from pyloader.schema.types import Struct, Type, members

Assemble = Callable[[list[Any]], Any]  # From the engine's outputs to a part of the batch.


@dataclass(frozen=True)
class Request:
    """What the user wants in a batch."""

    columns: Sequence[str] | None
    keep_on_host: Sequence[str]
    index_key: str | None
    mask_key: str | None
    transforms: Mapping[str, Sequence[Any]]
    max_skipped: int | None  # None if a bad row is an error.
    time_types: Mapping[str, str | None] | None = None  # numpy's dtype for the dates and times that have steps.


class BatchPlan:
    """The engine fills a list of outputs as `compiled` says, `functions` replace some, and `assemble` joins them."""

    def __init__(self, kind: Type, request: Request) -> None:
        self._kind, self._request, self.transforms = kind, request, request.transforms
        self.compiled = _core.Plan(lay_out(kind, "batches"), request.max_skipped)
        self.has_decoders = False
        self._columns = set(request.columns or ())
        self.functions: dict[int, RowFunctions] = {}  # By the number of the output that each takes and replaces.
        self.places: dict[str, list[PlacedStep]] = {}  # For each field that can have steps.
        self._stored: list[str] = []  # The names that `columns` may have.
        self._delivered: list[str] = []  # And those that `keep_on_host` may.
        # Where functions replace an output by a tuple, with its mask and sizes: the members that stay on the host.
        self._members_on_host: dict[int, list[str]] = {}
        self._planner = Planner(kind, request.transforms, request.time_types or {})
        if (request.index_key, request.mask_key) != (None, None) and not isinstance(kind, Struct):
            raise UsageError(f"index_key and mask_key add a key to a dict, and these samples are {kind}")
        assemble = self._visit(kind, "", [], request.columns is None, None)
        check_known("columns", request.columns or (), self._stored)
        check_known("keep_on_host", request.keep_on_host, self._delivered)
        check_known("transforms", request.transforms, self.places)
        if assemble is None:
            raise UsageError("columns selects no field")
        self._planner.check_lined_up()
        self.assemble = assemble
        for form in (Form.indices, Form.keys) if self.functions else ():  # They differ from those dealt for a filler.
            self.compiled.add(Field("", form, None, False))

    @property
    def on_host(self) -> list[str]:
        """The paths that stay on the host, in the list of outputs after the user's functions."""
        whole = [str(number) for number in self.compiled.on_host if number not in self._members_on_host]
        return whole + [path for paths in self._members_on_host.values() for path in paths]

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchPlan, (self._kind, self._request)

    def _visit(self, kind: Type, name: str, path: list[int], selected: bool, parent: _Group | None) -> Assemble | None:
        """Adds the selected fields in this part of a sample. None if there are none."""
        if path:
            self._stored.append(name)
            selected |= name in self._columns
        inside = members(kind)
        if inside is None:
            stored = StoredField(name if path else BARE_COLUMN, kind, path)
            return self._add_stored(stored, parent) if selected else None

        group = _Group(name, is_dict=isinstance(kind, Struct))
        for number, (key, member) in enumerate(inside.items()):
            if part := self._visit(member, join_path(name, key), [*path, number], selected, group):
                group.add(key, part)
        for added, form in ((self._request.index_key, Form.indices), (self._request.mask_key, Form.mask)):
            if added is not None and not path:
                group.add(added, operator.itemgetter(self._add(Field(added, form, None, self._on_host(added)))))
        if not group.parts and not selected:
            return None
        self._delivered.append(name)
        return group.assembler()

    def _on_host(self, name: str) -> bool:
        return lies_in(name, self._request.keep_on_host)

    def _add(self, field: Field) -> int:
        """Returns the number of its first output."""
        self._delivered.append(field.name)
        self.has_decoders |= field.decoder is not None
        return self.compiled.add(field)

    def _add_stored(self, stored: StoredField, parent: _Group | None) -> Assemble:
        plan = self._planner.plan(stored)
        self.places[stored.name] = plan.steps
        field = plan.native
        field.on_host = self._on_host(field.name)
        if plan.views:
            return self._add_views(stored.name, plan)
        on_host: dict[Any, bool] = {}  # For each key that it adds.
        for key in plan.added_keys:
            if parent is None or not parent.is_dict:
                raise UsageError(f"a mask_key or size_key adds a key beside {stored.name!r}, which is not in a dict")
            self._delivered.append(join_path(parent.name, key))
            on_host[key] = self._on_host(join_path(parent.name, key))
        if not plan.python:
            field.mask_on_host = on_host.get(plan.mask_key)
            if field.padding:
                field.padding.sizes_on_host = on_host.get(plan.size_key)
        first = self._add(field)
        parts: list[Assemble] = [operator.itemgetter(first + n) for n in range(1 + len(on_host))]
        if plan.python:
            self.functions[first] = plan.python
        if plan.python and on_host:
            stays = (field.on_host, *on_host.values())
            self._members_on_host[first] = [f"{first}.{n}" for n in range(len(parts)) if stays[n]]
            parts = [functools.partial(_member_of, first, n) for n in range(len(parts))]
        for key, part in zip(on_host, parts[1:], strict=True):
            assert parent
            parent.add(key, part)
        if field.form == Form.ragged:
            return lambda outputs: Ragged(outputs[first], outputs[first + 1], outputs[first + 2])
        return _after_transfer(plan, parts[0], first + len(parts), 0)

    def _add_views(self, name: str, plan: FieldPlan) -> Assemble:
        """The engine has an output for each view, and then one with the rectangles of all."""
        first, parts, rectangles = self._add(plan.native), [], 0
        for number, view in enumerate(plan.views, first):
            if view.added_keys:
                raise UsageError(f"a mask_key or size_key cannot apply to the Views of {name!r}")
            if view.python:
                self.functions[number] = view.python
            parts.append(_after_transfer(view, operator.itemgetter(number), first + len(plan.views), rectangles))
            rectangles += view.device.rectangle_count if view.device else 0
        return lambda outputs: [part(outputs) for part in parts]


def _after_transfer(plan: FieldPlan, output: Assemble, rectangles_at: int, first_rectangle: int) -> Assemble:
    """Adds the device's steps to an output. `rectangles_at` numbers the output that has their rectangles, if any do."""
    device, as_list = plan.device, plan.as_list
    count = device.rectangle_count if device else 0
    own = slice(first_rectangle, first_rectangle + count)

    def finish(outputs: list[Any]) -> Any:
        value = output(outputs)
        if device:
            value = device(value, outputs[rectangles_at][:, own] if count else None)
        return list(value) if as_list else value

    return finish if device or as_list else output


class _Group:
    """A dict or tuple of the batch."""

    def __init__(self, name: str, *, is_dict: bool) -> None:
        self.name, self.is_dict = name, is_dict
        self.parts: dict[str, Assemble] = {}

    def add(self, key: str, part: Assemble) -> None:
        if key in self.parts:
            raise UsageError(f"an index_key or mask_key is {key!r}, which the batch has already. Choose another name")
        self.parts[key] = part

    def assembler(self) -> Assemble:
        items = tuple(self.parts.items())
        if self.is_dict:
            return lambda outputs: {key: part(outputs) for key, part in items}
        return lambda outputs: tuple([part(outputs) for _, part in items])


def _member_of(number: int, member: int, outputs: list[Any]) -> Any:
    return outputs[number][member]
