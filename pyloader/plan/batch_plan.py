"""Compiles the fields' plans for the engine, and puts a batch together from the engine's outputs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pyloader import _core
from pyloader._core import Form
from pyloader._util.arguments import join_path
from pyloader._util.ragged import Ragged
from pyloader._util.tree import lies_in
from pyloader.datasets.mixing import SOURCE
from pyloader.errors import UsageError
from pyloader.media.recording import content_of
from pyloader.plan.field_plan import FieldPlan, PlacedStep
from pyloader.plan.planner import Planner
from pyloader.plan.request import Request
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.fields import Field
from pyloader.schema.layout import lay_out
from pyloader.schema.media import StoredField
from pyloader.schema.projection import check_known
from pyloader.schema.types import Struct, Type, members

Assemble = Callable[[list[Any]], Any]  # From the engine's outputs to a part of the batch.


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
        self._planner = Planner(kind, request)
        if ((request.index_key, request.mask_key) != (None, None) or request.source_sizes) and not isinstance(
            kind, Struct
        ):
            raise UsageError(f"index_key, mask_key and {SOURCE} add a key to a dict, and these samples are {kind}")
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
        inside, stored = members(kind), StoredField(name if path else BARE_COLUMN, kind, path)
        if (content := content_of(stored)) and name in self._request.decoded_files:
            inside, stored = None, content
        if inside is None:
            return self._add_stored(stored, parent) if selected else None

        group = _Group(name, is_dict=isinstance(kind, Struct))
        for number, (key, member) in enumerate(inside.items()):
            if part := self._visit(member, join_path(name, key), [*path, number], selected, group):
                group.add(key, part)
        request = self._request
        keys = (request.index_key, Form.indices), (request.mask_key, Form.mask), (SOURCE, Form.sources)
        for added, form in keys[: 2 + bool(request.source_sizes)]:
            if added is not None and not path:
                field = Field(added, form, None, self._on_host(added), sources=request.source_sizes)
                group.add(added, operator.itemgetter(self._add(field)))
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
            self._delivered.append(_beside(stored.name, parent, key))
            on_host[key] = self._on_host(self._delivered[-1])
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
        if plan.box:
            name = _beside(stored.name, parent, plan.box[0])
            box = self._add(Field(name, Form.decoded, [], self._on_host(name), decoder=plan.box[1]))
            assert parent
            parent.add(plan.box[0], operator.itemgetter(box))
        if field.form == Form.ragged:
            return lambda outputs: Ragged(outputs[first], outputs[first + 1], outputs[first + 2])
        if field.entries:
            return self._by_row(plan, _after_transfer(replace(plan, as_list=False), parts[0], first + 1, 0))
        return _after_transfer(plan, parts[0], first + len(parts), 0)

    def _by_row(self, plan: FieldPlan, of_all: Assemble) -> Assemble:
        """The engine gives the entries of all rows end to end, as a tensor or a list. This groups them."""
        field, as_list = plan.native, plan.as_list
        assert field.entries
        count = field.entries.count
        offsets = Field(field.name, Form.offsets, field.entries.path, field.on_host, slicing=field.slicing)
        first = 0 if count else self._add(offsets)

        def assemble(outputs: list[Any]) -> Any:
            entries = of_all(outputs)
            if isinstance(entries, list):
                edges = range(0, len(entries) + 1, count) if count else outputs[first + 1].tolist()
                return [entries[start:end] for start, end in itertools.pairwise(edges)]
            rows = entries.unflatten(0, (-1, count)) if count else Ragged(entries, *outputs[first : first + 2])
            return list(rows) if as_list else rows

        return assemble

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


def _beside(name: str, parent: _Group | None, key: str) -> str:
    """The path of a key that a step adds."""
    if parent is None or not parent.is_dict:
        raise UsageError(f"a mask_key, size_key or box_key adds a key beside {name!r}, which is not in a dict")
    return join_path(parent.name, key)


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
